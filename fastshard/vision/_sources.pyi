import torch

from fastshard.vision._pixels import Pixels

class Source:
    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...

class PixelSource(Source):
    def __init__(self, pixels: Pixels) -> None: ...

class TensorSource(Source):
    def __init__(self, tensor: torch.Tensor) -> None: ...
