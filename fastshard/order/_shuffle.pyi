from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")

ORDINAL_BITS: int

def mix_seed(*parts: int) -> int: ...
def shuffled(source: Iterable[_T], capacity: int, seed: int, initial: int) -> Iterator[_T]: ...

class Generator:
    def __init__(self, seed: int) -> None: ...
    def below(self, bound: int) -> int: ...

class Plan:
    def __init__(self, counts: Iterable[int], interleave: int, capacity: int, seed: int) -> None: ...
    def fill(self, out: NDArray[np.int64]) -> int: ...
