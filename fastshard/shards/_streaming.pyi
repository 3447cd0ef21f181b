from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from fastshard.errors import ShardError
from fastshard.shards.grouping import ReadOptions, not_adjacent as not_adjacent
from fastshard.tar._parser import Parser

class LinkError(ShardError): ...
class ReadError(ShardError): ...

def as_shard_error(url: str, parser: Parser | None = None) -> AbstractContextManager[None]: ...

class SeenKeys:
    def is_split(self, key: object, fields: tuple[str, ...]) -> bool: ...

def member_runs(
    parser: Parser, options: ReadOptions, strays: bool = True
) -> Iterator[tuple[str | None, int, list[tuple[str, str, bytes]]] | ShardError]: ...
def stream_samples(parser: Parser, options: ReadOptions) -> Iterator[dict[str, Any] | ShardError]: ...
