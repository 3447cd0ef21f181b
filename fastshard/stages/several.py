"""Stages that treat each sample on its own, but are quicker when they get several at once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from fastshard.stages._loops import gathered, mapped, with_key_of, with_keys
from fastshard.stages.handlers import Handler, Losses, reraise_exception
from fastshard.stages.stage import SampleStage, check_callable, identity, name_of


class WrongResults(TypeError):
    """A function does not give one result for each sample. No sample is at fault, so no handler hears of it."""


class SeveralAtOnce(SampleStage):
    """If `apply` raises, it gets the same samples singly, so that the handler hears of the one at fault."""

    size = 256
    # It gets each of the results, and may raise for that sample alone.
    unwrap: Callable[[Any], Any] = staticmethod(identity)

    def apply(self, samples: list[Any]) -> list[Any]:
        """A result for each sample, or None to drop it. It must leave the samples fit for a second try."""
        raise NotImplementedError

    def function(self) -> Callable[[Any], Any]:
        return lambda sample: self.unwrap(self.apply([sample])[0])

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        losses, source = Losses(self.handler), iter(source)
        trace = losses.trace
        while not losses.stopped:
            samples, keys = gathered(source, trace, self.size)
            if not samples:
                return
            try:
                results, failure = self.apply(samples), None
            except WrongResults:
                raise
            except Exception as error:
                results, failure = samples, error
            skipped = losses.skipped
            yield from mapped(with_keys(results, keys, trace), self.function() if failure else self.unwrap, losses)
            if failure is not None and losses.skipped == skipped:
                trace.key = keys
                raise failure


class MapBatched(SeveralAtOnce):
    """Applies `f` to lists of samples, as fast tokenizers like them, and yields the results one by one.

    A result must depend on its own sample alone. If `f` raises, it is given those samples again singly, to find the
    one at fault, so it may assign to a sample's fields but should not change their values in place.

    Args:
        f: Takes a list of samples and returns as many results, or a dict of such lists, as tokenizers do. A result
            that is a dict keeps its `__key__`, and None drops a sample.
        size: The most samples in a list. Under a loader a list ends with its batch.
        handler: Decides about a sample for which `f` raises.

    Examples:
        >>> list(fastshard.FluidWrapper(["a", "b"]).map_batched(lambda texts: [text.upper() for text in texts]))
        ['A', 'B']
    """

    runs_user_code = True

    def __init__(
        self, f: Callable[[list[Any]], Sequence[Any]], size: int = 256, handler: Handler = reraise_exception
    ) -> None:
        check_callable("map_batched", [f])
        if operator.index(size) < 1:
            raise ValueError(f"map_batched() needs a size of at least 1, but got {size}")
        self.f, self.size, self.handler, self.shown = f, size, handler, (f,)

    def apply(self, samples: list[Any]) -> list[Any]:
        returned: Any = self.f([sample.copy() if type(sample) is dict else sample for sample in samples])
        if isinstance(returned, Mapping):  # columns, as a tokenizer returns them
            if any(not isinstance(column, Sized) or len(column) != len(samples) for column in returned.values()):
                raise WrongResults(f"each field that {name_of(self.f)} returns must have a value for each sample")
            returned = [dict(zip(returned, row)) for row in zip(*returned.values())]
        if isinstance(returned, (str, bytes)) or not isinstance(returned, Iterable):
            raise WrongResults(
                f"map_batched() needs a result for each sample, but {name_of(self.f)} returned {returned!r:.80}"
            )
        if len(results := list(returned)) != len(samples):
            raise WrongResults(
                f"map_batched() gave {name_of(self.f)} {len(samples)} samples and got {len(results)} results. "
                "Return None in the place of a sample to drop it."
            )
        return list(map(with_key_of, samples, results))
