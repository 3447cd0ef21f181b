"""Tables in CSV and its relatives. The files that they name reveal the delimiter and the header."""

from __future__ import annotations

import csv
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from fastshard.packing.choices import AmbiguousSourceError, Choices
from fastshard.packing.reading.columns import BOX, is_known, plain
from fastshard.packing.reading.labels import NUMBER
from fastshard.packing.reading.locating import Locator, is_file_name, names_media
from fastshard.packing.reading.tables import PROBED_ROWS, Rows, Text, TextTable

_DELIMITERS = ",;\t| "  # a space last, since it also splits at tabs
_LONGEST_CELL = 2**31 - 1  # a cell may be a whole book
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_LEADING_PATH = re.compile(r"(\D.*?\.\w{3,4}|\S+/.*?\.\w{3,4})\s+(.*)")
# The number of a row's first line, its cells, and its lines as they were written.
Line = tuple[int, list[str], list[str]]


class Delimited(TextTable):
    def __init__(self, text: Text, locator: Locator, choices: Choices) -> None:
        super().__init__(text)
        self._delimiter, self._column = self._find_delimiter(locator, choices.delimiter)
        self._quoted = choices.quoting == "csv" if choices.quoting else self._find_quoting(locator)
        self._first, self._header = self._find_header(locator, choices.header)
        self._ragged = self._has_label_lists()
        self._header = ["file", "labels"] if self._ragged else self._header
        if repeated := [name for name, count in Counter(map(plain, filter(None, self._header))).items() if count > 1]:
            raise ValueError(f"{self.name}: two columns are named {repeated[0]!r}; rename one")

    def rows(self, columns: Sequence[str] | None = None) -> Rows:
        for number, cells, _ in self._split(self._delimiter, self._quoted):
            if number < self._first or (cells == self._header and not cells[0].isdecimal()):  # as after `cat`
                continue
            if self._ragged:
                cells = [cells[0], " ".join(cells[1:]).strip()]
            if any(cells[len(self._header) :]):
                raise ValueError(
                    f"{self.place(number)} has more cells than columns; put quotes around text with {self._delimiter!r}"
                )
            # A column without a name is pandas' row numbers, or empty, unless it holds the files.
            named = enumerate(zip(self._header, cells))
            yield number, {name or "file": cell for place, (name, cell) in named if name or place == self._column}

    def _split(self, delimiter: str, quoted: bool, strict: bool = True) -> Iterator[Line]:
        if delimiter == " ":
            yield from _words(self.text.lines())
            return
        written: list[str] = []
        lines = (written.append(line) or line for line in self.text.lines())  # type: ignore[func-returns-value]
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        csv.field_size_limit(_LONGEST_CELL)  # csv has one limit for the process, and none for a reader
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)
        number = 1
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield number, cells, written.copy()
                number += len(written)
                written.clear()
        except csv.Error as error:
            if strict:
                raise self._bad_quotes(f"line {number} cannot be read ({error})", written) from None

    def _probe(self, delimiter: str) -> list[list[str]]:
        lines = (islice(self._split(delimiter, quoted, False), PROBED_ROWS) for quoted in (True, False))
        return max(([cells for _, cells, _ in rows] for rows in lines), key=lambda rows: len(rows) > 2)

    def _find_delimiter(self, locator: Locator, given: str | None) -> tuple[str, int | None]:
        """The one that reveals most files, and their column. Without files, the one that reveals a header."""
        tables = {delimiter: self._probe(delimiter) for delimiter in given or _DELIMITERS}
        if not any(tables.values()):
            raise ValueError(f"{self.name} is empty")
        for search in False, True:
            files = defaultdict(set)
            for delimiter, table in tables.items():
                for cells in table:
                    for column, cell in enumerate(cells):
                        if locator.candidates(cell, search):
                            files[delimiter, column].add(cell)
            if files:
                # Row numbers, in a column without a name, may equal the ids of files by chance.
                return max(
                    files,
                    key=lambda at: (
                        any(map(is_file_name, files[at])),
                        len(files[at]) / (1 if any(tables[at[0]][0][at[1] : at[1] + 1]) else 3),
                    ),
                )
        known = {
            delimiter: max(sum(map(is_known, cells)) for cells in table[:9]) for delimiter, table in tables.items()
        }
        even = {one: len(table[0]) > 1 and len(set(map(len, table))) == 1 for one, table in tables.items() if table}
        return max(given or _DELIMITERS[:-1], key=lambda one: (known[one], even.get(one, False), one == "\t")), None

    def _find_quoting(self, locator: Locator) -> bool:
        """CSV has quotes by its standard. Lists with tabs or bars come with and without, so their cells must tell."""
        standard = self._delimiter in ",;"
        signs: dict[str, str] = {}
        try:
            for index, (number, cells, written) in enumerate(self._split(self._delimiter, True)):
                self._check_joined(number, written, locator)
                if not standard and ('"' in written[0] or "," in written[0]):
                    for sign in _quote_signs(cells, written, self._delimiter, self._column, not index):
                        signs.setdefault(sign, f"line {number}: {written[0].rstrip()}")
        except AmbiguousSourceError:
            if standard:
                raise
            return False
        if not signs.keys() & {"needed", "around a comma", "needless"} or ("literal" in signs) != ("needed" in signs):
            return "literal" not in signs
        if not signs.keys() & {"literal", "needless", "bare comma"}:  # as a spreadsheet saves text
            return True
        raise AmbiguousSourceError(
            f"the quotation marks in {self.name} may belong to the text, or only enclose it",
            dict.fromkeys(line for sign, line in signs.items() if sign != "bare comma"),
            {"If they belong to it": {"quoting": "none"}, "If they only enclose it": {"quoting": "csv"}},
        )

    def _has_label_lists(self) -> bool:
        """Whether there is no header, and each file is followed by any number of integers."""
        table = [list(filter(None, cells)) for cells in self._probe(self._delimiter)]
        integers = all(cell.isdecimal() for cells in table for cell in cells[1:])
        return self._header[0] == "1" and self._column == 0 and integers and len(set(map(len, table)) - {1}) > 1

    def _check_joined(self, number: int, written: list[str], locator: Locator) -> None:
        """Two stray quotation marks make one cell of the rows between them."""
        if len(written) > 1 and (column := self._column) is not None:
            pieces = [line.split(self._delimiter)[column : column + 1] for line in written]
            names = ["".join(piece).strip(' "\r\n') for piece in pieces]
            if sum(map(locator.may_name, names)) > 1:
                raise self._bad_quotes(f"a quotation mark on line {number} joins lines that each name a file", written)

    def _bad_quotes(self, cause: str, written: list[str]) -> AmbiguousSourceError:
        return AmbiguousSourceError(
            f"{self.name}: {cause}. Double each quotation mark in a text, and put quotes around its cell",
            map(str.rstrip, written),
            {"If all quotation marks belong to the text": {"quoting": "none"}},
        )

    def _find_header(self, locator: Locator, given: bool | None) -> tuple[int, list[str]]:
        """The line of the first row, and the columns' names: those above the first file's name, or else numbers."""
        table = list(islice(self._split(self._delimiter, self._quoted), PROBED_ROWS))
        at = slice(self._column, (self._column or 0) + 1) if self._column is not None else slice(0)
        found = [any(map(locator.may_name, cells[at])) for _, cells, _ in table]
        suffixes = {os.path.splitext(cells[at][0])[1].lower() for (_, cells, _), hit in zip(table, found) if hit} - {""}

        def is_row(index: int) -> bool:
            cells = table[index][1]
            if sum(map(is_known, cells)) > 1:
                return False
            media = any(names_media(cell) and not cell.lower().endswith((".image", ".img")) for cell in cells)
            # A count above the header, as CelebA has, is also the number of a file.
            named = found[index] and (not suffixes or "." in cells[at][0])
            return named or media or "".join(cells[at]).lower().endswith(tuple(suffixes))

        first = next(filter(is_row, range(len(table))), min(len(table), 9))
        # A title or a comment has fewer cells than the data.
        widths = Counter(sum(map(bool, cells)) for _, cells, _ in table[first:] or table)
        least = min(2, widths.most_common(1)[0][0])
        above = [line for line in table[:first] if sum(map(bool, line[1])) >= least and line[1][0][:4] != "sep="]
        if given is None and self._column is None and above and not _may_be_header(above[0][1]):
            given = None if any(sum(map(is_known, line[1])) > 1 for line in above) else False
        if given is False or not (above or given):
            rows = above + table[first:]
            return rows[0][0], _numbered([cells for _, cells, _ in table[first:] or rows])
        # Rows without a file may lie between the header and the first that has one.
        nearest = above[::-1] if self._column is not None else above
        number, header, _ = max(nearest or table[first : first + 1], key=lambda line: sum(map(is_known, line[1])))
        width = len(table[min(first, len(table) - 1)][1])
        if self._delimiter == " " and len(header) < width:
            header = " ".join(header).split()
        if len(header) + 1 == width and self._column == 0 and self._delimiter in " \t":  # as R and CelebA write it
            header = ["", *header]
        comments = [line[0] for line in table[:first] if self._column is not None and line[1][0].startswith("#")]
        return max([number, *comments]) + 1, header


def _may_be_header(cells: list[str]) -> bool:
    """Without files to go by, a row of data shows by its numbers, sentences and addresses."""
    data = (NUMBER.fullmatch(cell) or len(cell.split()) > 4 or "://" in cell for cell in cells)
    return any(map(is_known, cells)) or not any(data)


def _numbered(table: list[list[str]]) -> list[str]:
    """Names for columns that have none. Four last ones that always make a box are no labels."""
    names = [str(place + 1) for place in range(len(table[0]))]
    ends = [cells[-4:] for cells in table if len(cells) > 4 and all(map(str.isdecimal, cells[-4:]))]
    boxes = [list(map(int, end)) for end in ends]
    boxed = sum(left <= right and top <= bottom and right > 9 for left, top, right, bottom in boxes) > 0.9 * len(table)
    return [*names[:-4], *BOX] if boxed and len(names) > 4 else names


def _quote_signs(cells: list[str], written: list[str], delimiter: str, column: int | None, top: bool) -> Iterator[str]:
    """What a row that can be read with quotes says about them."""
    pieces = [piece.strip() for piece in written[0].split(delimiter)]
    if len(written) > 1 or len(pieces) != len(cells):
        yield "needed"
        return
    for place, piece in enumerate(pieces):
        if not _QUOTED.fullmatch(piece):
            yield from ["literal"] * ('"' in piece) + ["bare comma"] * ("," in piece)
        elif '""' in piece or place == column or (top and is_known(piece)):
            yield "needed"
        else:
            yield "around a comma" if "," in piece else "needless"


def _words(lines: Iterator[str]) -> Iterator[Line]:
    """Splits at spaces, but not those inside a leading path or a trailing phrase."""
    width = 0  # of a header
    for number, line in enumerate(lines, 1):
        if not (words := line.split()):
            continue
        if not width and len(words) > 1 and sum(map(is_known, words)) > len(words) // 2:
            width = len(words)
        else:
            path = None if names_media(words[0]) else _LEADING_PATH.fullmatch(line.strip())
            head, *rest = path.groups() if path and names_media(path[1]) else line.strip().split(None, 1)
            tail = "".join(rest).split()
            if width:
                words = [head, *"".join(rest).split(None, width - 2)]
            else:
                words = [head, *(tail if all(NUMBER.fullmatch(word) or names_media(word) for word in tail) else rest)]
        yield number, words, [line]
