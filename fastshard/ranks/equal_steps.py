"""Makes a rank take as many steps as the longest, and no more."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastshard.ranks.peers import Peers


class Steps(NamedTuple):
    """What counts alone say about an epoch on several ranks."""

    common: int | None  # every rank's steps if no sample is lost; None if a stage's yield depends on the data
    trims: bool  # short batches are dropped, so the larger ranks stop at `common` too
    pads: bool  # samples may be repeated


class EqualSteps:
    """`items`, and then `padding` for as long as another rank has a batch. `done` items came before the first.

    While `lost()` is false the counts hold, and no other rank is asked. `quiet` leaves the rest to the caller.
    """

    def __init__(
        self,
        items: Iterator[Any],
        done: int,
        steps: Steps,
        peers: Peers | None,
        lost: Callable[[], bool],
        padding: Callable[[], Iterator[Any]],
        quiet: bool = False,
    ) -> None:
        self._items, self._done, self._steps = items, done, steps
        self._peers, self._lost, self._start_padding = peers, lost, padding
        self._padding: Iterator[Any] | None = None
        self._failed, self._quiet = False, quiet

    def __iter__(self) -> EqualSteps:
        return self

    def __next__(self) -> Any:
        try:
            if self._steps.trims and self._done == self._steps.common:
                raise StopIteration
            try:
                item = next(self._items)
            except StopIteration:
                # An error that ended the items has ended the epoch, and padding would hide that.
                if self._failed or not self._owes_a_step():
                    raise
                self._items, self._padding = iter(()), self._padding or self._start_padding()
                item = next(self._padding)
        except StopIteration:
            if self._peers is not None:
                self._peers.close(ended=True)
            raise
        except BaseException:
            self._failed = True
            raise
        self._done, self._failed = self._done + 1, False
        if self._peers is not None:
            self._peers.steps = self._done
        return item

    def _owes_a_step(self) -> bool:
        common, _, pads = self._steps
        if not pads or (common is not None and self._done >= common):
            return False
        if common is not None and not self._lost():
            return True
        if self._peers is not None:
            return self._peers.any_has(self._done + 1)
        if self._quiet:
            return False
        warnings.warn(
            "this dataset's length depends on its samples and there is no process group, so the ranks may take "
            "different numbers of steps. Call torch.distributed.init_process_group first, or use with_epoch(n).",
            stacklevel=1,
        )
        return False
