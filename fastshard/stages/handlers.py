"""What to do about a bad sample or shard. A handler raises, returns True to go on, or returns False to stop."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from fastshard.errors import nothing_gets_through
from fastshard.stages.trace import Trace, current_trace

Handler = Callable[[Exception], bool]
T = TypeVar("T")

# An endless source has nothing to give once this many passes and losses have gone by without a good sample.
HOPELESS_PASSES = 3
HOPELESS_LOSSES = 10_000
# Drawing with replacement takes several times as many shards to meet them all.
DRAWS_PER_PASS = 6


def reraise_exception(exn: Exception) -> NoReturn:
    """The default handler, which raises.

    Args:
        exn: The error. A handler of your own takes it too, and raises, or returns True to go on or False to stop.
    """
    raise exn


def ignore_and_continue(exn: Exception) -> bool:
    """A handler that skips the sample, or the rest of a damaged shard.

    Args:
        exn: The error.
    """
    return True


def warn_and_continue(exn: Exception) -> bool:
    """A handler that warns, and skips the sample or the rest of a damaged shard.

    Args:
        exn: The error.
    """
    warnings.warn(f"{type(exn).__name__}: {exn}", stacklevel=2)
    return True


def ignore_and_stop(exn: Exception) -> bool:
    """A handler that ends the epoch; where each worker runs the whole pipeline, only that worker's pass.

    Args:
        exn: The error.
    """
    return False


def warn_and_stop(exn: Exception) -> bool:
    """A handler that warns, and then does as `ignore_and_stop`.

    Args:
        exn: The error.
    """
    return not warn_and_continue(exn)


class Deferred(Exception):
    """An error that belongs to an earlier stage, whose work was put off, and so to that stage's handler."""

    def __init__(self, error: Exception, handler: Handler) -> None:
        self.error = error
        self.handler = handler


class Losses:
    """Applies one stage's handler and counts what it skips. The stage sets `passed` once a sample gets through."""

    __slots__ = ("_count", "_handler", "passed", "skipped", "stopped", "trace")

    def __init__(self, handler: Handler = reraise_exception) -> None:
        self.passed = self.stopped = False
        self.trace = current_trace()
        self._handler = handler
        self._count = self.skipped = 0

    def survive(self, error: Exception) -> bool:
        """Whether the stage goes on after `error`."""
        handler = self._handler
        if isinstance(error, Deferred):
            handler, error = error.handler, error.error
            error.__suppress_context__ = True
        go_on = handler(error)
        self.skipped += 1
        self.trace.skipped += 1
        if go_on:
            self.drop(error)
        else:
            self.stopped = self.trace.stopped = True
            self.trace.lost += 1
        return bool(go_on)

    def surviving(self, results: Iterator[T | Exception], upstream: bool = False) -> Iterator[T]:
        """The good results. The handler gets the errors among them, and one that is raised unless `upstream`."""
        while not self.stopped:
            try:
                result = next(results)
            except StopIteration:
                return
            except Exception as error:
                if upstream:
                    raise
                self.survive(error)
                return
            if isinstance(result, Exception):
                self.survive(result)
            else:
                self.passed = True
                yield result

    def drop(self, cause: Exception | None = None) -> None:
        trace = self.trace
        trace.lost += 1
        trace.filtered += cause is None
        if not self.passed:
            trace.last_error = cause
            self._count += 1
            if self._count == HOPELESS_LOSSES:
                trace.blocker = self


def refuse_if_blocked(trace: Trace) -> None:
    """For an endless source that has been through its data several times."""
    if trace.blocker is not None and not trace.blocker.passed:
        trace.blocker = None
        raise nothing_gets_through(trace.last_error) from trace.last_error
