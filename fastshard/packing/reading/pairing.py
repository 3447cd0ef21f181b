"""Groups a folder's files into samples: by class folder, by stem, or across siblings such as images/ and masks/."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.files import File
from fastshard.packing.items import Draft, Source, field_name, slot_of

PICTURE_FOLDERS = {"image", "images", "img", "imgs", "jpegimages"}
# "a.mask", "a.jpg" (of a.jpg.json) and "a_mask" may be parts of the sample "a".
_TAGGED = re.compile(r"(.+)(?:\.([a-z]+)|[_-](mask|seg|segmentation|label|gt|depth))", re.IGNORECASE)


class Entry(NamedTuple):
    stem: str  # the path below the source, without its extension
    field: str
    file: File


Groups = dict[str, list[Entry]]


def main_kind(entries: Iterable[Entry]) -> str:
    kinds = Counter(slot_of(entry.field)[1] for entry in entries)
    return max(kinds, key=lambda kind: kinds[kind] * (4 if kind == "image" else 1), default="")


def add_stems(entries: list[Entry], split: str, source: Source) -> None:
    _add_groups(_joined(_by_stem(entries)), split, source)


def add_paired(root: str, entries: list[Entry], split: str, source: Source) -> None:
    _add_groups(_paired(root, entries), split, source)


def _by_stem(entries: list[Entry]) -> Groups:
    groups: Groups = defaultdict(list)
    for entry in entries:
        groups[entry.stem].append(entry)
    return groups


def add_classes(entries: list[Entry], main: str, class_of: Callable[[str], str], split: str, source: Source) -> None:
    """Each image is a sample, as in ImageFolder, and takes along other kinds of file that share its stem."""
    for stem, group in _by_stem(entries).items():
        mains, others = [], {}
        for entry in group:
            if slot_of(entry.field)[1] == main:
                mains.append(entry)
            elif entry.field in others or entry.field == "cls":
                source.left_out.append((entry.file.path, f"its sample has another {entry.field!r} field"))
            else:
                others[entry.field] = entry.file
        for entry in mains:
            source.drafts.append(Draft(stem, {entry.field: entry.file, **others, "cls": None}, split, class_of(stem)))
        if not mains:
            source.left_out += [(file.path, f"no {main} file, nor named like one") for file in others.values()]


def _joined(groups: Groups) -> Groups:
    """Moves `a.mask.png` into the sample `a`, if most samples have such a file."""
    tagged = {stem: match for stem in groups if (match := _TAGGED.fullmatch(stem)) and match[1] in groups}
    uses = Counter(match[2] or match[3] for match in tagged.values())
    plain = len(groups) - len(tagged)
    for stem, match in tagged.items():
        if 2 * uses[tag := match[2] or match[3]] > plain and match[1] not in tagged:
            groups[match[1]] += [entry._replace(field=field_name(entry.field, tag)) for entry in groups.pop(stem)]
    return groups


def _paired(root: str, entries: list[Entry]) -> Groups:
    roles = defaultdict(set)
    for entry in entries:
        role, _, rest = entry.stem.partition("/")
        roles[rest].add(role)
    plain = {rest: match[1] for rest in roles if (match := _TAGGED.fullmatch(rest)) and match[3]}
    targets = set(plain.values())

    def sample_of(rest: str) -> str:
        """Exact names pair first: `wine-label` is a part of `wine` only if it is no sample of its own."""
        if rest not in plain:
            return rest
        others = roles.get(plain[rest], set())
        pictured = any(role.lower() in PICTURE_FOLDERS for role in roles[rest])
        own = pictured or rest in targets or roles[rest] & others or (len(roles[rest]) > 1 and not others)
        return rest if own else plain[rest]

    groups: Groups = defaultdict(list)
    for stem, field, file in entries:
        role, _, rest = stem.partition("/")
        groups[name := sample_of(rest)].append(Entry(name, field_name(field, role), file))
    if 2 * sum(len({slot_of(entry.field)[0] for entry in group}) > 1 for group in groups.values()) <= len(groups):
        raise AmbiguousSourceError(
            f"the folders in {root} may be parts of samples, as images/ and masks/ are, but few of their file names "
            "match. Pack one of them, or a list of the pairs",
            {entry.stem.partition("/")[0]: entry.file.path for entry in entries}.values(),
            {"If they are classes": {"layout": "classes"}, "For all files, without labels": {"layout": "stems"}},
        )
    return groups


def _add_groups(groups: Groups, split: str, source: Source) -> None:
    """Each group is a sample, provided that it has what most have: a missing caption would end a training run."""
    usual = Counter(slot for group in groups.values() for slot in _slots(group))
    required = {slot for slot, count in usual.items() if 2 * count > len(groups)}
    for stem, group in groups.items():
        own: dict[str, Entry] = {}
        apart = []  # a.png beside a.jpg is another picture, unless most samples have two
        for slot, entry in _slots(group).items():
            if entry.field in own or (slot[2] and slot not in required):
                apart.append([entry])
            else:
                own[entry.field] = entry
        for members in [list(own.values()), *apart]:
            if missing := required - _slots(members).keys():
                role, kind, rank = min(missing)
                reason = f"no {'second ' * bool(rank)}{role or kind} file of the same name, which most samples have"
                source.left_out += [(entry.file.path, reason) for entry in members]
            else:
                source.drafts.append(Draft(stem, {entry.field: entry.file for entry in members}, split))


def _slots(group: list[Entry]) -> dict[tuple[str, str, int], Entry]:
    slots: dict[tuple[str, str, int], Entry] = {}
    for entry in group:
        slot = slot_of(entry.field)
        slots[(*slot, sum(other[:2] == slot for other in slots))] = entry
    return slots
