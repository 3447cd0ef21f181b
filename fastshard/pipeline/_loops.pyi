from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastshard.pipeline.handlers import Losses
from fastshard.pipeline.trace import Trace

def mapped(source: Iterable[Any], apply: Callable[[Any], Any], losses: Losses) -> Iterator[Any]: ...
def gather(source: Iterator[Any], samples: list[Any], keys: list[Any], size: int, trace: Trace) -> None: ...

class Picker:
    def __init__(
        self, fields: tuple[str, ...], decoders: tuple[Any, ...], size: int, fallback: Callable[[Any], Any]
    ) -> None: ...
    def pick(self, sample: Any) -> Any: ...
