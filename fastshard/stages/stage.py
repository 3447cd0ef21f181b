"""The kinds of pipeline stage."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastshard.stages._loops import mapped
from fastshard.stages.handlers import Handler, Losses, reraise_exception


class PipelineStage:
    """Base class for a stage with state: `run` takes the iterator before it and returns the next."""

    def run(self, source: Any) -> Any:
        """Returns the items for the next stage. It may drop, add, join or reorder them.

        Args:
            source: An iterator of the items of the stage before.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run(self, source)")


def name_of(value: Any) -> str:
    """A one-line name for a stage's argument."""
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(name_of, value))}]"
    text = getattr(value, "__name__", None) or repr(value)
    return text if "\n" not in text and len(text) < 80 else f"{type(value).__name__}(...)"


class Stage(PipelineStage):
    """A stage that says how it may be run, and so keeps what a plain generator gives up: the same batches with any
    number of workers, and resuming by a seek.

    `run` is started afresh for each `window` items, in any process, and must keep nothing from one start to the next.
    A `window` of 1 says that each item is treated on its own, so `run` may get any number. None declares nothing.

    >>> class Twice(Stage):
    ...     window = 1
    ...     def run(self, source):
    ...         return (item for item in source for _ in range(2))
    ...     def count(self, items):
    ...         return 2 * items
    >>> list(Twice()("ab"))
    ['a', 'a', 'b', 'b']
    """

    window: int | None = None

    def count(self, items: int) -> int | None:
        """How many items one start of `run` yields, or None if that depends on them. `len()` asks.

        Args:
            items: How many it is given.
        """
        return None

    def __call__(self, source: Iterable[Any]) -> Iterator[Any]:
        return self.run(source)


class BuiltIn(Stage):
    """One of our own stages, which keep the trace's key in step with what they yield."""

    shown: tuple[Any, ...] = ()
    runs_user_code = False  # which may draw from the global generators

    def for_epoch(self) -> BuiltIn:
        """What runs in its place for one epoch in one process, and may hold files open."""
        return self

    def __repr__(self) -> str:
        name = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in type(self).__name__)
        parts = []
        for value in self.shown:
            if isinstance(value, dict):
                parts += [f"{keyword}={name_of(argument)}" for keyword, argument in value.items()]
            else:
                parts.append(name_of(value))
        return f"{name.lstrip('_')}({', '.join(parts)})"


def is_ours(stage: Any) -> bool:
    """Exact types only, since a subclass may do anything."""
    return isinstance(stage, BuiltIn) and type(stage).__module__.startswith("fastshard.")


def is_declared(stage: Any) -> bool:
    """Whether the stage's `window` and `count` can be believed. What a subclass inherits from ours cannot."""
    return is_ours(stage) or (isinstance(stage, Stage) and not isinstance(stage, BuiltIn))


def window_of(stage: Any) -> int | None:
    window = stage.window if is_declared(stage) else None
    if window is not None and (type(window) is not int or window < 1):
        raise ValueError(f"the window of {name_of(stage)} must be None or a whole number from 1 up, but is {window!r}")
    return window


def runs_user_code(stages: Iterable[Any]) -> bool:
    return any(not is_ours(stage) or stage.runs_user_code for stage in stages)


def check_callable(stage: str, functions: Iterable[Any]) -> None:
    for function in functions:
        if not callable(function):
            raise TypeError(f"{stage}() takes functions, but got {function!r}")


class SampleStage(BuiltIn):
    """Changes each sample on its own; a result of None drops it."""

    handler: Handler = staticmethod(reraise_exception)
    window = 1

    def count(self, items: int) -> int | None:
        return items

    def function(self) -> Callable[[Any], Any]:
        raise NotImplementedError

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return mapped(source, self.function(), Losses(self.handler))


def identity(x: Any) -> Any:
    return x


class FilterFunction:
    """A generator function with all its arguments but the first."""

    def __init__(self, factory: _Curried, args: tuple[Any, ...], kw: dict[str, Any]) -> None:
        self.factory, self.args, self.kw = factory, args, kw

    def __call__(self, data: Iterable[Any]) -> Any:
        return self.factory.f(data, *self.args, **self.kw)

    def __repr__(self) -> str:
        return f"<{name_of(self.factory.f)} {self.args} {self.kw}>"


class _Curried:
    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f)
        self.f = f

    def __call__(self, *args: Any, **kw: Any) -> FilterFunction:
        return FilterFunction(self, args, kw)

    def __reduce__(self) -> Any:
        # Used as a decorator, it has taken the function's name, and the function can be found only through it.
        name = getattr(self.f, "__qualname__", "")
        return name if getattr(sys.modules.get(self.f.__module__), name, None) is self else (_Curried, (self.f,))


def pipelinefilter(f: Callable[..., Any]) -> Callable[..., FilterFunction]:
    """Turns a generator function into a maker of stages: `pipelinefilter(f)(*args)` is a stage.

    Args:
        f: Takes the source, and then the stage's arguments.

    Examples:
        >>> take = pipelinefilter(lambda source, n: (x for _, x in zip(range(n), source)))
        >>> list(take(2)("abc"))
        ['a', 'b']
    """
    return _Curried(f)
