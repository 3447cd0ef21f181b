"""`DataLoader(shuffle_buffer=n)`: mixes all workers' samples in this process, and collates them here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from fastshard.engine.executors import name_sample
from fastshard.engine.messages import Delivery
from fastshard.errors import WorkerError
from fastshard.loader.progress import unpack_keys
from fastshard.loader.work import Work
from fastshard.stages.batches import Batched
from fastshard.stages.shuffles import shuffle_items
from fastshard.stages.trace import Enclosure, Fetching, Trace, count_samples

_MAX_HELD_ERRORS = 100


def _samples(source: Iterator[Delivery], batching: bool, trace: Trace, errors: list[Exception]) -> Iterator[Any]:
    # Raised through the reservoir, an error would take all that it holds along.
    while len(errors) < _MAX_HELD_ERRORS:
        try:
            item, keys, *_ = next(source)
        except StopIteration:
            return
        except WorkerError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        keys = unpack_keys(keys)
        for sample, trace.key in zip(item, keys) if batching else [(item, keys[0] if len(keys) == 1 else keys)]:
            yield sample
    raise errors[0]


class ShuffleBuffer:
    """`source` delivers uncollated samples. The batch numbered `halved` becomes two."""

    def __init__(self, source: Iterator[Delivery], size: int, seed: int, work: Work, halved: int | None) -> None:
        self._fetching, self._errors = Fetching(trace := Trace(Enclosure(work.fuse))), list[Exception]()
        items = shuffle_items(_samples(source, work.batching, trace, self._errors), size, size, seed=seed)
        if work.batch_size is not None:
            items = Batched(work.batch_size, None, not work.drop_last).bound(halved=halved).run(items)
        self._items = map(work.collator(), items)

    def __iter__(self) -> ShuffleBuffer:
        return self

    def __next__(self) -> Delivery:
        trace = self._fetching.trace
        if not self._errors:
            with self._fetching, contextlib.suppress(StopIteration):
                try:
                    item = next(self._items)
                except Exception as error:
                    name_sample(error, trace)
                    raise
                return Delivery(item, trace.key if type(trace.key) is list else [trace.key], count_samples(trace.key))
        raise self._errors.pop(0) if self._errors else StopIteration
