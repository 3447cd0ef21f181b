"""What `pack` returns."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass

from fastshard.packing.items import slot_of


@dataclass(frozen=True)
class PackReport:
    """`urls` is what to give `WebDataset`. `fields` counts the samples that have each field, `left_out` holds (name,
    reason), and `reused` is the number of shards that an earlier run had written."""

    urls: str
    layout: str
    shards: list[str]
    samples: int
    bytes: int
    fields: dict[str, int]
    classes: list[str]
    left_out: list[tuple[str, str]]
    notes: list[str]
    reused: int

    @property
    def python(self) -> str:
        """Two lines that read the shards in batches, with the fields that every sample has."""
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
