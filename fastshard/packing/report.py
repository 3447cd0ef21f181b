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
        """A line that reads the shards, with the fields that every sample has."""
        slots = defaultdict(list)
        for field in sorted(self.fields, key=lambda name: (slot_of(name)[1] != "image", name == "cls", name)):
            slots[field if self.fields[field] == self.samples else slot_of(field)].append(field)
        whole = [names for names in slots.values() if sum(self.fields[name] for name in names) == self.samples]
        columns = ", ".join(json.dumps(";".join(names)) for names in whole)
        decoder = '"pil"' if any(slot_of(field)[1] == "image" for field in self.fields) else ""
        line = f"dataset = fastshard.WebDataset({json.dumps(self.urls, ensure_ascii=False)}, shardshuffle=True)"
        return f"{line}.shuffle(1000).decode({decoder})" + f".to_tuple({columns})" * bool(columns)
