"""The stage that keeps the samples with given keys."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fastshard.shards.keylists import read_keys
from fastshard.stages._loops import selected
from fastshard.stages.filters import Select
from fastshard.stages.handlers import Losses


class Subset(Select):
    """Keeps the samples with these keys, as the shards name them.

    Before any batching or generator it becomes part of the plan: the other samples are not read, and `len()`, the split
    over ranks and a `mix` count only those that are kept. Elsewhere it is a `select`.

    Args:
        keys: Strings in any iterable, array or column; a table; a `.txt` file with one on each line; or Parquet files,
            as a path, a pattern, a folder or, with `column`, a list. Keys that no sample has are ignored.
        column: The column of a table or of the files, if they have several.
        storage_options: Credentials and settings for remote Parquet files.

    Examples:
        >>> list(fastshard.FluidWrapper([{"__key__": "a"}, {"__key__": "b"}]).subset(["b", "c"]))
        [{'__key__': 'b'}]
    """

    runs_user_code = False

    def __init__(
        self, keys: Any, column: str | None = None, *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self.keys = read_keys(keys, column, storage_options)
        self.shown = (self.keys,)
        # Pairs of a source and what the plan made of it, which remembers its counts. They go when the keys go.
        self.folded: list[tuple[Any, Any]] = []

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        losses, holds = Losses(), self.keys.index.holds_key
        trace = losses.trace

        def is_kept(item: Any) -> bool:
            if not isinstance(key := trace.key, str):
                raise TypeError(
                    f"subset() needs each sample's key, but this {type(item).__name__} has none. Put it after the "
                    "shards are read, and before any batching or stage that loses the '__key__'."
                )
            return holds(key)

        return selected(source, is_kept, losses)
