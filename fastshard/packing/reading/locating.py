"""Finds the files that a list's cells mean: paths from another folder, bare names, and ids without an extension."""

from __future__ import annotations

import contextlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.items import is_media
from fastshard.packing.reading.splits import kind_of, kinds_of
from fastshard.packing.tree import Tree, is_litter

_ARRAYS = (".npy", ".npz", ".pt", ".dcm", ".nii", ".ply", ".obj")  # what an id may mean besides media
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_CAPTION_NUMBER = re.compile(r"(?<=\.\w{3})#\d+$")  # Flickr's 123.jpg#0
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w{0,10}", re.DOTALL)


def is_file_name(cell: Any) -> bool:
    return bool(_FILE_NAME.fullmatch(_spelled(cell)))


def names_media(cell: Any) -> bool:
    return is_media(name := _spelled(cell)) or name.endswith(_ARRAYS)


def holds_annotations(folder: str) -> bool:
    """The pictures in such a folder may be masks, named as the photos beside it are."""
    return bool(re.fullmatch(r"(?i)(annotation|anno|label)s?", os.path.basename(folder)))


class Index:
    """The files below `folder` by name, and by id. They are listed when first needed."""

    def __init__(self, tree: Tree, folder: str, depth: int = 8) -> None:
        self.tree, self.folder, self._depth = tree, folder, depth

    @cached_property
    def paths(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        level, seen = [self.folder], set()
        for _ in range(self._depth):
            level, folders = [], level
            for folder in folders:
                with contextlib.suppress(OSError):
                    children = self.tree.children(folder) if (real := os.path.realpath(folder)) not in seen else []
                    seen.add(real)
                    for name, is_folder in children:
                        if is_litter(name):
                            continue
                        if is_folder:
                            level.append(f"{folder}/{name}")
                            continue
                        for key in _keys(name):
                            paths[key].append(f"{folder}/{name}")
        return dict(paths)


class Locator:
    """Looks in `root` first, and then anywhere in `index`. `split` is the one that the list's own name says."""

    def __init__(self, root: str, index: Index, split: str = "") -> None:
        self.root, self.index, self._kind = root, index, kind_of(split)
        self._siblings: dict[str, Index] = {}

    def direct(self, cell: Any) -> str | None:
        """Windows and macOS spell names in their own ways."""
        if isinstance(cell, str):
            plain = _spelled(cell)
            for name in dict.fromkeys([cell, plain, unicodedata.normalize("NFD", plain)]):
                if self.index.tree.is_file(path := os.path.join(self.root, name)):
                    return path
        return None

    def candidates(self, cell: Any, search: bool = True) -> list[str]:
        if path := self.direct(cell):
            return [path]
        if not search or not (name := _spelled(cell)):
            return []
        folder, _, base = name.removeprefix("./").rpartition("/")
        paths = self.index.paths.get(base.lower()) or self.index.paths.get(_number(base), [])
        if folder:
            # An absolute path is that of the machine on which the list was made.
            ends = [folder.lstrip("/"), *folder.split("/")[-1:] * bool(_ABSOLUTE.match(name))]
            fitting = ([one for one in paths if _spelled(os.path.dirname(one)).endswith("/" + end)] for end in ends)
            paths = next(filter(None, fitting), [])
            # The list may begin with the dataset's own folder, which was unpacked under another name.
            top, _, below = name.removeprefix("./").partition("/")
            renamed = not paths and not kind_of(top) and not self.index.tree.is_folder(os.path.join(self.root, top))
            if renamed and (path := self.direct(below)):
                return [path]
        return [path for path in paths if base in _spelled(os.path.basename(path))] or paths

    def may_name(self, cell: str) -> bool:
        """Whether a cell names a file, even a missing one. It searches only if an earlier cell had to."""
        return names_media(cell) or bool(self.candidates(cell, "paths" in vars(self.index)))

    def resolve(self, column: str, rows: Sequence[dict[str, Any]]) -> list[str | None]:
        """Each row's file. A missing one is never replaced by its namesake in another folder."""
        direct = [self.direct(row.get(column)) for row in rows]
        if 2 * sum(map(bool, direct)) > len(rows):
            return [path or self._in_another_case(row.get(column)) for path, row in zip(direct, rows)]
        found = [self._likeliest(self.candidates(row.get(column)), row, column) for row in rows]
        places = [[_place(path, row.get(column)) for path in paths] for paths, row in zip(found, rows)]
        if all(len(paths) < 2 for paths in found):
            return [paths[0] if paths else None for paths in found]
        counts = Counter(place for row in places for place in row)
        complete = [place for place, count in counts.items() if count == sum(map(bool, found))]
        if len(complete) == 1:
            return [paths[row.index(complete[0])] if paths else None for paths, row in zip(found, places)]
        row, paths = next((row, paths) for row, paths in zip(rows, found) if len(paths) > 1)
        folders = sorted({folder for folder, _ in complete or counts})
        if len(folders) == 1:
            raise ValueError(f"{row[column]!r} may be {' or '.join(paths)}; add the extensions to the list")
        raise AmbiguousSourceError(
            f"{row[column]!r} in column {column!r} fits several files",
            paths,
            {f"If the files are those in {folder}": {"root": folder} for folder in folders[:8]},
        )

    def _in_another_case(self, cell: Any) -> str | None:
        """On Windows, a.JPG names a.jpg."""
        folder, name = os.path.split(self.expected(cell))
        if folder not in self._siblings:
            self._siblings[folder] = Index(self.index.tree, folder, 1)
        paths = self._siblings[folder].paths.get(name.lower(), []) if names_media(name) else []
        return paths[0] if len(paths) == 1 else None

    def _likeliest(self, paths: list[str], row: dict[str, Any], column: str) -> list[str]:
        """Prefers the folders that the row's other cells or the list's name speak of."""
        folders = {path: os.path.dirname(path).removeprefix(self.index.folder).split("/") for path in paths}
        if self._kind == "train":
            paths = [path for path in paths if kinds_of(folders[path]) != {"test"}]
        if len(paths) < 2:
            return paths
        cells = {str(cell) for name, cell in row.items() if name != column} - {""}
        kinds = {self._kind} if self._kind else kinds_of(cell for cell in cells if " " not in cell)

        def rank(path: str) -> tuple[bool, ...]:
            named = len(cells.intersection(folders[path]))
            own = path.startswith(self.root + "/") and not holds_annotations(self.root)
            return own, bool(kinds & kinds_of(folders[path])), named > 0, named > 1

        best = max(map(rank, paths))
        return [path for path in paths if rank(path) == best]

    def expected(self, cell: Any) -> str:
        """Where a missing file was looked for."""
        return os.path.join(self.root, _spelled(cell))


def _spelled(cell: Any) -> str:
    if isinstance(cell, dict):  # as the Hugging Face Hub refers to a file
        cell = cell.get("path")
    if type(cell) is int:
        return str(cell)
    if not isinstance(cell, str):
        return ""
    return _CAPTION_NUMBER.sub("", unicodedata.normalize("NFC", cell.strip().replace("\\", "/")))


def _keys(name: str) -> set[str]:
    name = unicodedata.normalize("NFC", name).lower()
    if not names_media(name):
        return {name}
    stem = name.rpartition(".")[0]
    return {name, stem, _number(stem)}


def _number(name: str) -> str:
    """A spreadsheet drops an id's leading zeros, and COCO's file names add some. No file's name has a slash."""
    return "/" + name.lstrip("0") if name.isdecimal() else name


def _place(path: str, cell: Any) -> tuple[str, str]:
    """The folder from which `cell` leads to `path`, and the extension that it lacks."""
    name = _spelled(cell).removeprefix("./")
    folder = path.rsplit("/", 2 if _ABSOLUTE.match(name) else name.count("/") + 1)[0]
    return folder, "" if names_media(name) else os.path.splitext(path)[1].lower()
