import PIL.Image
import torch

class Source:
    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...

class PillowSource(Source):
    def __init__(self, image: PIL.Image.Image) -> None: ...

class TensorSource(Source):
    def __init__(self, tensor: torch.Tensor) -> None: ...
