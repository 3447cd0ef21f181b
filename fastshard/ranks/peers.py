"""Tells the other ranks how far this one has come, from a thread, and asks them when it has run out."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from fastshard.ranks.board import POLL_SECONDS, Board
from fastshard.ranks.rank_check import SLACK

TICK_SECONDS = 0.02
MOST_SECONDS_BETWEEN_PLACES = 2.0  # of training that a resume from another rank's state may have to load again
# How long a rank that has run out waits for one that does not move. One that has not begun is likely not coming.
PATIENCE_WITH_ABSENT, PATIENCE_WITH_BEGUN = 10.0, 300.0


class Channel(NamedTuple):
    """Where the ranks talk about one epoch of one dataset, which all of them know by `name` and `epoch`."""

    board: Board
    name: str
    epoch: str
    may_stray: bool = True  # whether a rank may take other steps than counts foresee
    post_place: Callable[[], None] | None = None  # called now and then while the epoch runs
    patience: float = PATIENCE_WITH_BEGUN


class Peers:
    """One run of a channel's epoch. The owner counts its batches in `steps`.

    A rank has one note for a dataset. It says which attempt at the epoch this is, and how the rank's last run ended.
    """

    def __init__(self, channel: Channel, steps: int) -> None:
        board, epoch = channel.board, channel.epoch
        self.steps, self._first_steps, self._patience = steps, steps, channel.patience
        self._board, self._name, self._post_place = board, f"steps/{channel.name}", channel.post_place
        (last,) = board.read(self._name, [board.rank])
        self._before = last and ({**last, "before": None} if last["ended"] else last["before"])
        again = self._before and self._before["epoch"] == epoch
        self._run = {"epoch": epoch, "attempt": self._before["attempt"] + 1 if again else 0}
        self._most = 0
        self._running = [rank for rank in range(board.world) if rank != board.rank]
        self._stop = threading.Event()
        self._post(steps, ended=False)
        self._thread = threading.Thread(target=self._keep_posting, name="fastshard-peers", daemon=True)
        self._thread.start()

    def _post(self, steps: int, ended: bool) -> None:
        self._board.post(self._name, {**self._run, "steps": steps, "ended": ended, "before": self._before})

    def _keep_posting(self) -> None:
        started = due = time.monotonic()
        posted = self.steps
        while not self._stop.wait(TICK_SECONDS):
            if posted != self.steps:
                self._post(posted := self.steps, ended=False)
            if self._post_place is not None and (now := time.monotonic()) >= due:
                due = now + min(MOST_SECONDS_BETWEEN_PLACES, (now - started) / 100)
                self._post_place()

    def close(self, ended: bool) -> None:
        """Says that this rank has no more batches or, without `ended`, that it has left the epoch."""
        if self._stop.is_set():
            return
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
        if ended and self._post_place is not None:  # first, as a rank that sees the end may save its state at once
            self._post_place()
        self._post(self.steps if ended else 0, ended)

    def _of_this_run(self, note: Any, lenient: bool) -> Any:
        """What a rank's note says of this run. `lenient` also takes the end of an earlier attempt."""
        runs = [run for run in (note, note and note["before"]) if run and run["epoch"] == self._run["epoch"]]
        same = [run for run in runs if run["attempt"] == self._run["attempt"]]
        return next(iter(same or [run for run in runs[:1] if lenient or not run["ended"]]), None)

    def any_has(self, step: int) -> bool:
        """Whether another rank has so many batches. It waits until one has, or all have ended."""
        self.close(ended=True)
        previous, moved = None, time.monotonic()
        while self._most < step and self._running and not self._board.gone:
            posts = self._board.read(self._name, self._running)
            if posts != previous:
                previous, moved = posts, time.monotonic()
            waited = time.monotonic() - moved
            notes = [self._of_this_run(post, waited > PATIENCE_WITH_ABSENT) for post in posts]
            self._most = max(self._most, *(note["steps"] if note else 0 for note in notes))
            running = {rank: note for rank, note in zip(self._running, notes) if not (note and note["ended"])}
            begun = any(note and note["steps"] > min(SLACK, step - 2) for note in running.values())
            self._running = list(running)
            # Without a batch, this rank has made no collective call that would have waited for a late one.
            is_coming = begun or self.steps == self._first_steps
            if running and waited > (self._patience if is_coming else PATIENCE_WITH_ABSENT):
                warnings.warn(
                    f"rank {self._running[0]} is not reading this dataset, so rank {self._board.rank} cannot keep step "
                    "with it. For a dataset that only some ranks read, pass split=False.",
                    stacklevel=2,
                )
                self._running = []
            elif running and self._most < step:
                time.sleep(POLL_SECONDS)
        return self._most >= step
