import numpy as np
from numpy.typing import NDArray

def gather(fd: int, ranges: NDArray[np.int64], target: NDArray[np.uint8]) -> None: ...
