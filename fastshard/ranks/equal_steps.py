"""Makes a rank take as many steps as the longest, and no more."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastshard.ranks.peers import Channel, Peers


class Steps(NamedTuple):
    """What counts alone say about an epoch on several ranks."""

    common: int | None  # every rank's steps if no sample is lost; None if a stage's yield depends on the data
    trims: bool  # short batches are dropped, so the larger ranks stop at `common` too
    pads: bool  # samples may be repeated


UNCOUNTED = Steps(None, trims=False, pads=True)
_AS_THEY_COME = Steps(None, trims=False, pads=False)


class EqualSteps:
    """`items`, and then `padding` for as long as another rank has a batch. `done` items came before the first.

    While `lost()` is false the counts hold, and no other rank is asked. Without `steps` nothing is padded. The ranks
    talk on `channel` only if they may have to, and then the owner must `close` this. `quiet` leaves what would need
    a channel to the caller.
    """

    def __init__(
        self,
        items: Iterator[Any],
        steps: Steps | None,
        padding: Callable[[], Iterator[Any]],
        channel: Channel | None,
        *,
        done: int = 0,
        lost: Callable[[], bool] = lambda: True,
        quiet: bool = False,
    ) -> None:
        self._items, self._done, self._steps = items, done, steps or _AS_THEY_COME
        self._lost, self._start_padding = lost, padding
        self._peers = None
        if channel is not None:
            may_ask = self._steps.pads and (self._steps.common is None or channel.may_stray)
            self._peers = Peers(channel, done) if may_ask or channel.post_place else None
        self._padding: Iterator[Any] | None = None
        self._failed, self._quiet = False, quiet

    def __iter__(self) -> Iterator[Any]:
        return self._items if self._steps is _AS_THEY_COME and self._peers is None else self

    def close(self, ended: bool = False) -> None:
        """Says that this rank has left the epoch or, with `ended`, that it has no more batches."""
        if self._peers is not None:
            self._peers.close(ended)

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
            self.close(ended=True)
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
