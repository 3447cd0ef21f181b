"""How often each dataset of a mix has been gone through."""

from __future__ import annotations

from dataclasses import dataclass

from fastshard.plan.chunking import Chunking
from fastshard.plan.cursor import Cut
from fastshard.plan.mix_order import MixOrder
from fastshard.plan.notes import Notes


@dataclass
class MixProgress:
    """It is worked out only when someone asks."""

    chunking: Chunking
    notes: Notes

    def passes(self) -> list[float | None]:
        chunking, cut = self.chunking, self.chunking.reached
        order, lane, epoch = chunking.order, chunking.lane, chunking.epoch
        assert isinstance(order, MixOrder)
        if epoch.stints and (share := chunking.plan.share(epoch, lane)) is not None:
            # Positions count only what the earlier ranks left of this epoch.
            cut = Cut((epoch.number + 1) * (chunking.extent or 0) - share.samples + cut.position)
        read = order.samples_read(lane, cut, self.notes)
        return [None if (size := self._pass_size(order, at)) is None else n / (size or 1) for at, n in enumerate(read)]

    def _pass_size(self, order: MixOrder, index: int) -> int | None:
        part, lane = order.source.parts[index], self.chunking.lane
        if (source := part.source) is None:
            return len(part.run_of(lane))
        if not (source.is_counted or source.is_quick_to_count()):
            return None
        size = order.part_order(index).pass_size(lane)
        return size // lane.world if source.resampled else size
