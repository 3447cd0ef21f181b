"""Tells what the subfolders of a source mean: splits, classes, the parts of samples, or nothing."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.items import Source, slot_of
from fastshard.packing.reading.pairing import PICTURE_FOLDERS, Entry, add_classes, add_paired, add_stems
from fastshard.packing.reading.splits import kind_of, kinds_of, words_of

_PORTION = re.compile(r"(?i).*(?<![a-z])(part|fold|batch|chunk|shard|disk|cd|images?|imgs?|data|folder|set)[\W_]*\d+")
_ROLE = re.compile(
    r"(input|target|mask|label|annotation|segmentation)s?|source|gt|groundtruth|truth|depth|rgb|hr|lr|low|high|clean"
    r"|noisy|blur|sharp|hazy|clear|left|right|before|after|raw|original"
)
_BESIDE_SPLITS = re.compile(r"(?i)^(query|gallery|extra|unlabell?ed|unsup\w*)$|(?<![a-z])pred(ict|ictions?)?$")
_COUNTED = re.compile(r"[A-Za-z]*[\W_]*\d*\)?")
_OPEN = ("auto", "folders", "list")  # these leave the meaning of folders to us
_SPLIT_DEPTH = 4
_FEW_PARTS = 6
_READINGS = {
    "classes": "If the folders are classes",
    "leaves": "If the innermost folders are classes",
    "paired": "If files of the same name are parts of one sample",
    "stems": "For all files, without labels",
}


class Branch(NamedTuple):
    """The files of one split, and the folders that hold none, by their paths without the split's folder."""

    entries: list[Entry]
    empty: list[str]

    def places(self, main: str) -> Counter[str]:
        """How many files of the main kind each folder holds."""
        return Counter(entry.stem.rpartition("/")[0] for entry in self.entries if slot_of(entry.field)[1] == main)


def may_be_classes(names: Collection[str]) -> bool:
    """Not part_1 and part_2, nor 00000 and 01000, nor the first digits of hashes."""
    thousands = all(name.isdecimal() and name.endswith("000") for name in names)
    hashed = len(names) > 16 and all(re.fullmatch("[0-9a-f]{2}", name) for name in names)
    hashed = hashed and not all(map(str.isdecimal, names))
    return not (thousands or hashed or all(map(_PORTION.fullmatch, names)))


def split_folders(root: str, whole: Branch, main: str, source: Source) -> dict[str, Branch]:
    """The branches by split, at the first depth that has splits. What lies in none of them is under ""."""
    choices = source.choices
    if choices.splits is False or (choices.splits is None and choices.layout not in _OPEN):
        return {"": whole}
    places = [place.split("/") for place in whole.places(main) if place]
    for depth in range(_SPLIT_DEPTH):
        if names := _splits_at(root, depth, [place for place in places if len(place) > depth], choices.splits):
            break
    else:
        return {"": whole}
    folders = (folder.split("/") for folder in {entry.stem.rpartition("/")[0] for entry in whole.entries})
    wrapper = os.path.commonpath(["/".join(parts[:depth]) for parts in folders if names & {*parts[depth : depth + 1]}])
    branches: dict[str, Branch] = defaultdict(lambda: Branch([], []))
    for entry in whole.entries:
        split, stem = _without(entry.stem, depth, names, wrapper)
        branches[split].entries.append(entry._replace(stem=stem))
    for folder in whole.empty:
        split, path = _without(folder + "/", depth, names, wrapper)
        branches[split].empty.append(path[:-1])
    return dict(branches)


def _splits_at(root: str, depth: int, places: list[list[str]], certain: bool | None) -> set[str]:
    """`train` is also a vehicle, and `test_tube` a class of ImageNet."""
    names = {place[depth] for place in places}
    splits = set(filter(kind_of, names))
    others = {name for name in names - splits if not _BESIDE_SPLITS.search(name)}
    if len(names) < 2 or not (splits or (certain and not any(map(kinds_of, places)))):
        return set()
    if certain:
        return names
    nested = {place[depth] for place in places if len(place) > depth + 1}
    several = len(kinds_of(splits)) + len(names - splits - others) > 1
    if (several and not others) or (splits & nested and len(others) <= len(splits) and (several or not others)):
        return names
    if len(others) > 2 * len(splits) - several or (len(others) > 1 and len(splits) == 1 and not splits & nested):
        return set()
    raise AmbiguousSourceError(
        f"the folders in {root} may be splits or classes",
        sorted({"/".join(place[: depth + 2]) for place in places}),
        {"If they are splits": {"splits": True}, "If they are not": {"splits": False}},
    )


def _without(path: str, depth: int, names: set[str], wrapper: str) -> tuple[str, str]:
    parts = path.split("/")
    if len(parts) <= depth + 1 or parts[depth] not in names:
        return "", path
    return parts.pop(depth), "/".join(parts).removeprefix(wrapper + "/")


def add_branches(root: str, branches: dict[str, Branch], main: str, source: Source) -> None:
    inner = {split: _unwrapped(branch, main) for split, branch in branches.items()}
    tops = {split: {place.partition("/")[0] for place in branch.places(main)} for split, (branch, _) in inner.items()}
    known = {name for names in tops.values() if len(names - {""}) > 1 for name in names} | {*map(str, source.labels)}
    known -= PICTURE_FOLDERS  # these are the parts of samples
    singles = set().union(*tops.values())  # as train/cat and val/dog
    if not known and len(singles) > 1 and not any(not name or kind_of(name) or name in tops for name in singles):
        known = singles - PICTURE_FOLDERS if may_be_classes(singles) else known
    for split, (branch, outside) in inner.items():
        layout = source.choices.layout
        if layout in _OPEN:
            layout = _layout(root, split, branch, main, known, source)
        elif split and tops[split] == {""}:  # test images come without labels
            layout = "stems"
        source.layout = layout if source.layout in ("", "stems") else source.layout
        if layout == "stems":
            add_stems(branches[split].entries, split, source)
            continue
        source.left_out += [(entry.file.path, "in no subfolder") for entry in outside]
        source.left_out += [(entry.file.path, "in no subfolder") for entry in branch.entries if "/" not in entry.stem]
        entries = [entry for entry in branch.entries if "/" in entry.stem]
        if layout == "paired":
            add_paired(root, entries, split, source)
            if len({place.partition("/")[2] for place in branch.places(main)}) > 1:
                source.note("The paired folders have folders inside them, which were not taken for classes.")
        elif layout == "leaves":
            source.class_folders.update(branch.places(main).keys() - {""})
            add_classes(entries, main, lambda stem: stem.rpartition("/")[0], split, source)
        else:
            # An empty folder keeps its number, so that splits which are packed one by one agree.
            used = {entry.stem.partition("/")[0] for entry in entries}
            empty = {folder.partition("/")[0] for folder in branch.empty} - used - {""}
            source.class_folders.update(used | empty)
            add_classes(entries, main, lambda stem: stem.partition("/")[0], split, source)
            if unused := sorted(empty | used - tops[split]):
                source.note(f"These classes have no files, but keep their numbers: {', '.join(unused)}.")


def _unwrapped(branch: Branch, main: str) -> tuple[Branch, list[Entry]]:
    """What lies inside the single folder that an archive unpacks to, and the few files beside it."""
    outside: list[Entry] = []
    while True:
        places = branch.places(main)
        beside = places.pop("", 0)  # such as a picture for the README
        tops = {place.partition("/")[0] for place in places}
        if len(tops) != 1 or 4 * beside > places.total():
            return branch, outside
        prefix = tops.pop() + "/"
        within = [entry for entry in branch.entries if entry.stem.startswith(prefix)]
        others = [entry for entry in branch.entries if not entry.stem.startswith(prefix)]
        paired = 2 * sum("/" in entry.stem for entry in others) > places.total()
        if paired or 2 * places[prefix[:-1]] > places.total():
            return branch, outside
        outside += others
        branch = Branch(
            [entry._replace(stem=entry.stem.removeprefix(prefix)) for entry in within],
            [folder.removeprefix(prefix) for folder in branch.empty if folder.startswith(prefix)],
        )


def _layout(root: str, split: str, branch: Branch, main: str, known: set[str], source: Source) -> str:
    """`known` has the classes of all splits that have several."""
    inside: dict[str, set[str]] = defaultdict(set)
    kinds = set()
    loose = 0
    for stem, field, _ in branch.entries:
        top, slash, rest = stem.partition("/")
        if slash:
            inside[top].add(rest)
            kinds.add((top, slot_of(field)[1]))
        else:
            loose += field not in ("fsidx", "fspts", "json", "parquet", "md")
    places = branch.places(main)
    tops = {place.partition("/")[0] for place in places} - {""}
    fields = Counter(entry.field for entry in branch.entries)
    if loose > sum(map(len, inside.values())) or not tops or 2 * fields["cls"] > places.total():
        return "stems"

    def ask(question: str, *layouts: str) -> AmbiguousSourceError:
        also = {"splits": True} if split else {}
        readings = {_READINGS[layout]: {"layout": layout, **also} for layout in (*layouts, "stems")}
        return AmbiguousSourceError(f"the folders in {root} {question}", _examples(branch.entries), readings)

    if split and len(kinds_of(tops)) > 1 and all(map(kind_of, tops)):  # as a second copy of the dataset
        entry = next(entry for entry in branch.entries if entry.stem.partition("/")[0] in tops)
        inner = entry.file.path.rsplit("/", entry.stem.count("/") + 1)[0]
        question = f"{inner} lies among the splits, but has splits of its own"
        raise AmbiguousSourceError(question, _examples(branch.entries), {"For those alone": {"src": inner}})
    repeated = len(inside) > 1 and 2 * len(set.intersection(*inside.values())) > max(map(len, inside.values()))
    if repeated and len({kind for _, kind in kinds}) == len(kinds) == len(inside):  # as audio/ and transcripts/
        return "paired"
    large = [name for name, stems in inside.items() if name in tops or 4 * len(stems) > places.total()]
    if len(large) > 1 and {name.lower() for name in tops} & PICTURE_FOLDERS:
        return "paired"
    if len(tops) == 1:
        [top] = tops
        if repeated:
            return "paired"
        if top in known:
            return "classes"
        if len(places) > 1 and not split:  # as photos in class folders, beside their annotations
            readings = {f"If the folders in {top} are classes": {"src": f"{root}/{top}"}}
            raise AmbiguousSourceError(
                f"the folders in {root} may have classes inside them",
                _examples(branch.entries),
                readings | {_READINGS["stems"]: {"layout": "stems"}},
            )
        if known:
            source.note(f"The samples of {split} have no labels, since {top} is no class of the other splits.")
        return "stems"
    if not may_be_classes(tops) or (
        all(map(str.isdecimal, tops)) and min(fields["txt"], fields["json"]) >= places.total()
    ):
        raise ask("may be classes, or only portions of the files", "classes")
    if len(inside) < _FEW_PARTS and _may_be_parts(inside, repeated):
        raise ask("repeat each other's file names", "paired", "classes")
    branching = Counter(place.partition("/")[0] for place in places if "/" in place)
    deep = [top for top, count in branching.items() if count > 1 and top not in places]
    if 2 * sum(count for place, count in places.items() if place.partition("/")[0] in deep) > places.total():
        raise ask("hold further folders, and either level may be the classes", "classes", "leaves")
    if repeated:
        source.note("The folders repeat each other's file names. If they are no classes, use --layout paired.")
    return "classes"


def _may_be_parts(inside: dict[str, set[str]], repeated: bool) -> bool:
    """Classes repeat each other's file names too, if each counts its files anew."""
    if inside.keys() <= {"A", "B"} or any(_ROLE.fullmatch(word) for name in inside for word in words_of(name)):
        numbers = [{"".join(re.findall(r"\d+", stem)[:1]) for stem in stems} for stems in inside.values()]
        # As 0001.png and 0001x2.png do.
        return repeated or 2 * len(set.intersection(*numbers) - {""}) > max(map(len, inside.values()))
    return repeated and not all(_COUNTED.fullmatch(stem) for stems in inside.values() for stem in stems)


def _examples(entries: Iterable[Entry]) -> Iterator[str]:
    """A file from each of the first folders."""
    firsts: dict[str, str] = {}
    for entry in entries:
        firsts.setdefault(entry.stem.rpartition("/")[0], entry.file.path)
    return iter(firsts.values())
