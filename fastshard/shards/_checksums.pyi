import numpy as np
from numpy.typing import NDArray

from fastshard.tar._parser import Parser

class SummingParser(Parser):
    def checksums(self) -> NDArray[np.int64]: ...
