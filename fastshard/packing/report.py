"""What `pack` returns."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter, defaultdict

from fastshard.packing.items import slot_of


@dataclasses.dataclass(frozen=True)
class PackReport:
    """`urls` is what to give `WebDataset`. `fields` counts the samples that have each field, `left_out` holds (name,
    reason), `first` describes the first samples as they were read, and `reused` is the number of shards that an earlier
    run had written.

    If the source has `splits`, each has a report of its own. The counts are then their sums, while `urls`, `first` and
    `python` are those of the training split.
    """

    urls: str
    layout: str
    classes: list[str]
    left_out: list[tuple[str, str]]
    notes: list[str]
    first: list[dict[str, str]]
    shards: list[str] = dataclasses.field(default_factory=list)
    samples: int = 0
    bytes: int = 0
    fields: dict[str, int] = dataclasses.field(default_factory=dict)
    reused: int = 0
    splits: dict[str, PackReport] = dataclasses.field(default_factory=dict)

    @property
    def python(self) -> str:
        """Two lines that read the shards in batches, with the fields that every sample has."""
        if self.splits:
            return next(iter(self.splits.values())).python
        slots = defaultdict(list)
        for field in sorted(self.fields, key=lambda name: (slot_of(name)[1] != "image", name == "cls", name)):
            slots[field if self.fields[field] == self.samples else slot_of(field)].append(field)
        whole = [names for names in slots.values() if sum(self.fields[name] for name in names) == self.samples]
        columns = ", ".join(json.dumps(";".join(names)) for names in whole)
        decoder = '"pil"' if any(slot_of(field)[1] == "image" for field in self.fields) else ""
        line = f"dataset = fastshard.WebDataset({json.dumps(self.urls, ensure_ascii=False)}, shardshuffle=True)"
        line += f".shuffle(1000).decode({decoder})" + f".to_tuple({columns})" * bool(columns)
        kinds = [slot_of(names[0])[1] for names in whole]
        if one_image := kinds.count("image") == 1:  # it is the first column
            line += f".map_tuple(fastshard.ImageTransform(224){', None' * (len(kinds) - 1)})"
        # Other values, such as a photo and its mask, may differ in shape, so their batches are lists of samples.
        stacks = kinds and set(kinds[one_image:]) <= {"cls", "txt"}
        return f"{line}\nloader = fastshard.DataLoader(dataset, batch_size=64{'' if stacks else ', collate_fn=list'})"


def combined(reports: dict[str, PackReport]) -> PackReport:
    """One report from those of the splits, the first of which is for training."""
    parts = list(reports.values())
    if len(parts) == 1:
        return parts[0]
    return dataclasses.replace(
        parts[0],
        left_out=sorted({pair for part in parts for pair in part.left_out}),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        shards=[shard for part in parts for shard in part.shards],
        samples=sum(part.samples for part in parts),
        bytes=sum(part.bytes for part in parts),
        fields=dict(sum((Counter(part.fields) for part in parts), Counter[str]())),
        reused=sum(part.reused for part in parts),
        splits=reports,
    )
