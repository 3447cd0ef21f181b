from collections.abc import Sequence
from enum import IntEnum

class Arithmetic(IntEnum):
    FIXED_22_BITS = 0
    FIXED_16_BITS = 1
    FLOAT = 2
    FLOAT_ROUNDED = 3

class PassOrder(IntEnum):
    HORIZONTAL_FIRST = 0
    VERTICAL_IF_VERY_TALL = 1
    VERTICAL_IF_SHRINKING_MORE = 2

class Interpolation(IntEnum):
    NEAREST = 0
    LANCZOS = 1
    BILINEAR = 2
    BICUBIC = 3

class Encoding(IntEnum):
    UINT8 = 0
    FLOAT32 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    RGBX = 4

class Recipe:
    @property
    def scaled_decoding(self) -> bool: ...
    def __init__(
        self,
        arithmetic: Arithmetic,
        order: PassOrder,
        interpolation: Interpolation,
        gain: Sequence[float],
        bias: Sequence[float],
        encoding: Encoding,
        scaled_decoding: bool,
        grey: bool,
    ) -> None: ...
