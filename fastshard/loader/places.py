"""One rank's place in a planned epoch, as plain data. Ranks post theirs, so that any rank's state serves them all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from fastshard.loader.progress import Position, Run
from fastshard.plan.cursor import Mark, cursor_from, earliest_cut
from fastshard.plan.notes import Notes
from fastshard.plan.order import Epoch
from fastshard.plan.plan import Plan
from fastshard.ranks.board import Board, group_board

_POSTED_MARKS = 3  # a rank that is ahead of the one that saves needs an older one


class Place(NamedTuple):
    """The marks that a rank knew, each with its epoch's number."""

    marks: list[tuple[int, Mark]]
    notes: Notes
    lost: bool

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Place:
        marks = [(epoch, Mark(batches, cursor_from(cursor), skip)) for epoch, batches, cursor, skip in data["marks"]]
        return cls(marks, Notes.from_data(data["notes"]), data["lost"])

    def marks_in(self, epoch: int) -> list[Mark]:
        return sorted((mark for number, mark in self.marks if number == epoch), key=lambda mark: mark.batches)

    def as_guess(self, epoch: int) -> Place:
        """What another rank can take from this place: the weights, and roughly where the epoch began."""
        starts = [Mark(0, earliest_cut(mark.cursor).scaled(1)) for mark in self.marks_in(epoch) if not mark.batches]
        return Place([(epoch, mark) for mark in starts], Notes(weights=self.notes.weights), self.lost)


def place_of(run: Run, position: Position, older: tuple[Mark, ...] = ()) -> dict[str, Any]:
    marks = [
        (run.epoch.number, mark) for mark in (run.begins, *older, *run.kept, position.earlier, position.mark) if mark
    ]
    if (carry := run.carry()) is not None and carry.begins is not None:
        marks.append((run.epoch.number + 1, carry.begins))
    return {
        "marks": [[epoch, *mark] for epoch, mark in dict.fromkeys(marks)],
        "notes": run.notes.as_data(),
        "lost": run.lost,
        "stints": len(run.epoch.stints),
    }


class PlacePoster:
    """Posts a run's place when it has moved. A thread calls it, and so does the iterator at the epoch's end."""

    def __init__(self, board: Board, callsign: str, rank: int, run: Run) -> None:
        self._board, self._name, self._run, self._rank = board, f"place/{callsign}", run, rank
        self._posted: tuple[Mark, ...] = ()
        self._at: Any = None
        self._reached: Any = None

    def __call__(self, ended: bool = False) -> None:
        position, reached = self._run.position, self._run.chunking and self._run.chunking.reached
        if position is not self._at or reached is not self._reached or ended:
            self._at, self._reached = position, reached
            self._board.post(
                self._name, [self._rank, self._run.epoch.seed, place_of(self._run, position, self._posted)]
            )
            self._posted = (*self._posted, *filter(None, [position.mark]))[-_POSTED_MARKS:]


def posts_of_others(topic: str, name: str, owner: int) -> list[Any]:
    """What the other ranks have posted about the loader that this rank knows by `name` and `owner`."""
    board = group_board()
    if board is None or (callsign := board.known_callsign(name, owner)) is None:
        return []
    others = [rank for rank in range(board.world) if rank != board.rank]
    return list(filter(None, board.read(f"{topic}/{callsign}", others)))


def posted_places(plan: Plan, owner: int, epoch: Epoch) -> dict[str, Any]:
    """The other ranks' places in this epoch, by rank."""
    return {
        str(rank): place
        for rank, seed, place in (posts_of_others("place", plan.name, owner) if plan.may_vary else ())
        if seed == epoch.seed
        and any(mark[0] == epoch.number for mark in place["marks"])
        and (place["stints"] == len(epoch.stints) or place["marks"][0][0] != epoch.number)
    }
