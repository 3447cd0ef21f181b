"""A sample that a map-style dataset cannot give, and that only a loader can leave out."""

from __future__ import annotations

from typing import Any

from fastshard.errors import add_note
from fastshard.stages.handlers import Handler

_NOTE = (
    "A ShardDataset has one sample at each position, so skipping this one needs fastshard.DataLoader to draw the "
    "positions. In a mix, or under another loader, use WebDataset."
)


class Lost:
    """Stands in the place of a sample. Without a `handler`, a `map` returned None for it."""

    def __init__(self, error: Exception, handler: Handler | None) -> None:
        self.error, self.handler = error, handler

    def carried(self) -> Exception:
        """The error, which takes the handler with it through any wrapper."""
        vars(self.error)["_lost"] = _Carried(self.handler)
        add_note(self.error, _NOTE)
        return self.error


class _Carried:
    def __init__(self, handler: Handler | None) -> None:
        self.handler = handler

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a handler need not be picklable, and is of no use in another process


def lost_in(error: Exception) -> Lost | None:
    """Undoes `Lost.carried`."""
    if (carried := vars(error).pop("_lost", None)) is None:
        return None
    vars(error)["__notes__"].remove(_NOTE)
    return Lost(error, carried.handler)
