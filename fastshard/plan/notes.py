"""What reading has revealed about an order. Saved with a position, it makes the seek back exact and cheap."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

OPEN = 1 << 31  # the length of a stream that has not ended


@dataclass
class PassNotes:
    """One pass of one lane, by the position in it of each segment of a shard."""

    start: int
    lengths: list[int] = field(default_factory=list)
    failed: dict[int, int] = field(default_factory=dict)  # the lengths of those that a handler cut short
    entries: list[int] = field(default_factory=list)  # the samples at which the first ones are entered
    revision: int = 0  # 0 until this process has walked in it

    def note_length(self, position: int, length: int) -> None:
        self.revision += 1
        if position <= len(self.lengths):
            self.lengths[position : position + 1] = [length]


@dataclass
class Notes:
    """`passes` is by track, which names a lane of one list of shards, and then by number.

    `weights` are a mix's, each with the position over all ranks from which it holds.
    """

    passes: dict[str, dict[int, PassNotes]] = field(default_factory=dict)
    weights: list[tuple[int, tuple[float, ...]]] = field(default_factory=list)

    def pass_at(self, track: str, position: int) -> int | None:
        """The latest noted pass that starts no later."""
        noted = dict(self.passes.get(track, {}))
        return max((number for number, notes in noted.items() if notes.start <= position), default=None)

    def forget(self, track: str, position: int) -> None:
        if (current := self.pass_at(track, position)) is not None:
            for number in [number for number in list(self.passes[track]) if number < current]:
                self.passes[track].pop(number, None)

    def as_data(self) -> dict[str, Any]:
        # Each container is copied first, since a thread or a signal handler may call this while the plan moves on.
        passes = [
            [track, number, notes.start, _runs(notes.lengths[:]), list(notes.failed.copy().items()), notes.entries]
            for track, noted in self.passes.copy().items()
            for number, notes in noted.copy().items()
        ]
        return {"passes": passes, "weights": self.weights[:]}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Notes:
        notes = cls(weights=[(position, tuple(weights)) for position, weights in data["weights"]])
        for track, number, start, runs, failed, entries in data["passes"]:
            lengths = [length for length, times in zip(runs[::2], runs[1::2]) for _ in range(times)]
            notes.passes.setdefault(track, {})[number] = PassNotes(start, lengths, dict(failed), list(entries))
        return notes


def _runs(lengths: list[int]) -> list[int]:
    """Each length, followed by how often it comes in a row."""
    return [number for length, run in itertools.groupby(lengths) for number in (length, len(list(run)))]
