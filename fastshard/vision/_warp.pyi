from collections.abc import Sequence

from fastshard.vision._pixels import Pixels

def warp(image: Pixels, height: int, width: int, matrix: Sequence[float], cubic: bool, fill: int) -> Pixels | None: ...
