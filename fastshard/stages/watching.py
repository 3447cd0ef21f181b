"""Stages that look at samples and pass them on."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any

from fastshard.errors import redacted
from fastshard.ranks.place import rank_and_world, worker_and_count
from fastshard.stages.stage import pipelinefilter


@pipelinefilter
def info(
    data: Iterable[Any],
    fmt: str | None = None,
    n: int = 3,
    every: int = -1,
    width: int = 50,
    stream: IO[str] | None = None,
    name: str = "",
) -> Iterator[Any]:
    """A stage that prints some of the samples, and passes all on.

    Args:
        data: The samples, which the pipeline passes.
        fmt: A format string of the fields, in place of a line for each.
        n: Prints the first so many.
        every: Also prints every so many.
        width: The most characters of a value.
        stream: Where to print; standard error by default.
        name: A heading for each sample.
    """
    for number, sample in enumerate(data, 1):
        if number <= n or (every > 0 and number % every == 0):
            shown = {field: redacted(value) if type(value) is str else value for field, value in sample.items()}
            lines = [f"--- {name}", *(f"{field} {value!r:.{width}}" for field, value in shown.items())]
            print("\n".join(lines) if fmt is None else fmt.format(**shown), file=stream or sys.stderr)
        yield sample


@pipelinefilter
def log_keys(data: Iterable[Any], logfile: str | None = None) -> Iterator[Any]:
    """Appends a line for each sample to `logfile`: its number, worker, rank and key."""
    if not logfile:
        yield from data
        return
    worker, rank = worker_and_count()[0], rank_and_world()[0]
    # One appending write for each line keeps the workers' lines whole.
    with open(logfile, "a", buffering=1, encoding="utf-8", errors="surrogateescape") as log:
        for number, sample in enumerate(data):
            log.write(f"{number}\t{worker}\t{rank}\t{sample.get('__key__')}\n")
            yield sample


def non_empty(src: Iterable[Any]) -> Iterator[Any]:
    """A stage that raises if nothing comes through.

    Args:
        src: The items.
    """
    empty = True
    for item in src:
        empty = False
        yield item
    if empty:
        raise ValueError("the non_empty stage received no samples")
