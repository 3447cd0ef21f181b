"""Keeps ranks in step when batches are made, or made again, in the training process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from fastshard.loader.local import Next
from fastshard.loader.protocol import Delivery
from fastshard.order.shares import Share
from fastshard.pipeline.batching import Unbatched, Unlisted
from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.flow import Select
from fastshard.pipeline.program import Program
from fastshard.pipeline.steps import Evened, batchers, common_steps, items_after, keeps_partial, unpredictable
from fastshard.pipeline.trace import Trace


def steps_after(program: Program, epoch: Epoch, later: list[Any]) -> tuple[Share, int] | None:
    """The rank's share, and the steps that all ranks take once `later` stages have run on the loader's items."""
    share = program.even_share(epoch)
    if share is None or not program.pads or unpredictable(later, len(program.batch_sizes())) is not None:
        return None
    if any(isinstance(stage, Select) for stage in later):
        raise ValueError("on several ranks, select() after the loader would give unequal steps; put it in the dataset")
    undoes = any(isinstance(stage, (Unbatched, Unlisted)) for stage in later)
    if not program.continuous and not undoes:
        return None  # the workers' items are equal in number already, and not known here
    if not program.continuous:
        share = Share(*[size * (program.passes or 1) for size in share])
    if undoes and program.may_drop:
        # The loader may fill its last batch with repeats, and none of that batch's samples may be cut off.
        size = program.chunking().size
        share = share._replace(most=-(-share.most // size) * size)
    return share, common_steps(share, [*program.all_stages, *later])


def evened_after(
    source: Next,
    program: Program,
    epoch: Epoch,
    later: list[Any],
    local_from: int,
    passes: int,
    trace: Trace,
    count: Callable[[int], None],
) -> Next:
    """Keeps ranks in step where the stages from `local_from` on run in this process, under `trace`.

    It halves the last batch if that is enough, and otherwise repeats it.
    """
    if (even := steps_after(program, epoch, later)) is None:
        return source
    (share, steps), stages = even, [*program.all_stages, *later]
    latest: list[Delivery] = []

    def items() -> Iterator[Delivery]:
        for stage in batchers(stages[local_from:])[:1]:
            takes_samples = items_after(share.samples, stages[: stages.index(stage)]) == share.samples
            # Without batching before it, the loader has made up for the missing sample already.
            is_short = share.most - share.samples == 1 and bool(program.batch_sizes())
            if takes_samples and is_short and keeps_partial(stages) and share.halves_last(stage.batchsize):
                trace.halve_in = share.samples // stage.batchsize
        for delivery in iter(source, None):
            latest[:] = [delivery]
            yield delivery

    def padding() -> Iterator[Delivery]:
        while latest:
            count(latest[0][2])
            yield latest[0]

    # Only repeats that the loader added, or what dropping short batches leaves, can be surplus here.
    return Evened(items(), steps * passes, padding, trims=True).__next__
