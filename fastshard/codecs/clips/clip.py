"""What the two decoders share: being a handler, and saying where a window lies."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from fastshard.codecs.handlers import ExtensionHandler, handle_extension

if TYPE_CHECKING:
    from torch import Tensor

Start = float | Literal["random", "center"]
Short = Literal["pad", "loop", "keep", "error"]
Segment = tuple[float, float]


class Clip:
    start: Start
    short: Short
    extensions: str | Iterable[str]

    def __post_init__(self) -> None:
        _check_start(self.start)
        if self.short not in ("pad", "loop", "keep", "error"):
            raise ValueError(f"short must be 'pad', 'loop', 'keep' or 'error', not {self.short!r}")

    def __call__(
        self, first: str | bytes, data: bytes | None = None, /, *, start: Start | None = None, within: Any = None
    ) -> Any:
        """Decodes the bytes of a file: `clip(data)`. As a handler it is called as `clip(key, data)`.

        Args:
            start: replaces the decoder's own `start` for this file.
            within: (begin, end) in seconds. Only this part of the file is used, as if it were the whole, so a `start`
                in seconds counts from `begin`. An `end` beyond the file's means the file's.
        """
        if data is not None and isinstance(first, str) and self.handler().decoder_for(first) is None:
            return None
        start = self.start if start is None else _check_start(start)
        return self._decode(as_bytes(first if data is None else data), start, _segment(within))

    def handler(self) -> ExtensionHandler:
        """The same decoder in a form that tells by a field's name whether it applies."""
        return handle_extension(self.extensions, self)

    def _decode(self, data: bytes, start: Start, within: Segment) -> Tensor:
        raise NotImplementedError


def as_bytes(data: object) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"expected the bytes of a file, got {type(data).__name__}")
    return bytes(data)


def placed(start: Start, spare: int) -> int:
    """A number from 0 to `spare`, for a `start` of "random" or "center"."""
    import torch

    if spare <= 0:
        return 0
    # torch's generator is the one that the loader seeds for each task, and that the crops draw from.
    return int(torch.randint(spare + 1, (), device="cpu")) if start == "random" else spare // 2


def past_the_end(start: Start, within: Segment, duration: float) -> ValueError:
    begin, end = within[0] + (0 if isinstance(start, str) else start), min(within[1], duration)
    return ValueError(f"the clip would start at {begin:g} s, but there is nothing after {end:g} s")


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")


def check_positive(name: str, value: Any) -> None:
    if not (_is_real(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a number above 0, not {value!r}")


def _is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _check_start(start: Any) -> Start:
    if not (0 <= start < math.inf if _is_real(start) else start in ("random", "center")):
        raise ValueError(f"start must be 'random', 'center' or seconds from 0 up, not {start!r}")
    return start


def _segment(within: Any) -> Segment:
    if within is None:
        return 0.0, math.inf
    ends = tuple(within) if isinstance(within, Iterable) else ()
    if not (len(ends) == 2 and all(map(_is_real, ends)) and 0 <= ends[0] < ends[1]):
        raise ValueError(f"within must be (begin, end) in seconds with 0 <= begin < end, not {within!r}")
    return float(ends[0]), float(ends[1])
