"""What the folders of a list's files say about their labels, as in `apple_pie/1005649`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable

from fastshard.packing.items import Draft, Label, Source
from fastshard.packing.reading.layouts import may_be_classes
from fastshard.packing.reading.pairing import PICTURE_FOLDERS
from fastshard.packing.reading.splits import kind_of


def folder_names(paths: Iterable[str]) -> list[str]:
    """The class that each file's folder would be: its name or, where classes lie at several depths, its path."""
    folders = [os.path.dirname(os.path.normpath(path)) for path in paths]
    places = {folder: folder.split("/") for folder in set(folders)}
    for folder, parts in places.items():
        *above, name = parts[:-1] if parts[-1].lower() in PICTURE_FOLDERS else parts
        places[folder] = [*(part for part in above if not kind_of(part)), name]
    distinct = set(map(tuple, places.values()))
    # As apartment/outdoor and bazaar/outdoor beside abbey.
    nested = len({parts[-1] for parts in distinct}) < len(distinct) and len(set(map(len, distinct))) > 1
    start = len(os.path.commonprefix([parts[:-1] for parts in distinct])) if nested else -1  # noqa: RUF071
    return ["/".join(places[folder][start:]) for folder in folders]


def are_classes(names: Collection[str]) -> bool:
    return len(names) > 1 and may_be_classes(names) and not all(map(kind_of, names))


def one_to_one(pairs: Collection[tuple[str, Label | None]]) -> bool:
    return len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs})


def label_by_folders(waiting: list[int], source: Source) -> None:
    """Labels the drafts at `waiting`, whose lists had neither labels nor captions, as the other lists would."""
    if not waiting:
        return
    drafts = source.drafts
    names = folder_names(map(_path, drafts))
    pairs = {(name, draft.label) for name, draft in zip(names, drafts) if draft.label}
    listed = dict(pairs) if len(pairs) > 1 and one_to_one(pairs) else {}
    by_split = defaultdict(list)
    for index in waiting:
        by_split[drafts[index].split].append(index)
    for indices in by_split.values():
        own = {names[index] for index in indices}
        if not own <= listed.keys():
            agree = not own.isdisjoint(source.labels) if source.labels else are_classes(own)
            if not (agree or own <= source.class_folders):
                continue
            source.class_folders.update(own)
        source.note("The labels come from the files' folders. To do without, pass --label-column ''.")
        for index in indices:
            draft, name = drafts[index], names[index]
            fields = {**draft.fields, "list.cls" if "cls" in draft.fields else "cls": None}
            drafts[index] = draft._replace(fields=fields, label=listed.get(name, name))


def _path(draft: Draft) -> str:
    return next(iter(draft.fields.values())).path
