"""What the two decoders share: being a handler, and saying where a window lies."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from fastshard.codecs.handlers import ExtensionHandler, handle_extension

if TYPE_CHECKING:
    from torch import Tensor

Start = float | Literal["random", "center", "keyframe"]
Short = Literal["pad", "loop", "keep", "error"]
Segment = tuple[float, float]


class Clip:
    """A decoder that can be called on bytes, or as a handler."""

    _named_starts: ClassVar[tuple[str, ...]] = ("random", "center")
    start: Start
    short: Short
    extensions: str | Iterable[str]

    def __post_init__(self) -> None:
        self._checked(self.start)
        if self.short not in ("pad", "loop", "keep", "error"):
            raise ValueError(f"short must be 'pad', 'loop', 'keep' or 'error', not {self.short!r}")

    def __call__(
        self, first: str | bytes, data: bytes | None = None, /, *, start: Start | None = None, within: Any = None
    ) -> Any:
        """Decodes the bytes of a file: `clip(data)`. As a handler it is called as `clip(key, data)`.

        Args:
            start: Replaces the decoder's own `start` for this file.
            within: (begin, end) in seconds. Only this part of the file is used, as if it were the whole, so a `start`
                in seconds counts from `begin`. An `end` beyond the file's means the file's.
        """
        if data is not None and isinstance(first, str) and self.handler().decoder_for(first) is None:
            return None
        start = self.start if start is None else self._checked(start)
        return self._decode(as_bytes(first if data is None else data), start, _segment(within))

    def handler(self) -> ExtensionHandler:
        """The same decoder in a form that tells by a field's name whether it applies."""
        return handle_extension(self.extensions, self)

    def _checked(self, start: Any) -> Start:
        if not (0 <= start < math.inf if _is_real(start) else start in self._named_starts):
            raise ValueError(
                f"start must be {', '.join(map(repr, self._named_starts))} or seconds from 0 up, not {start!r}"
            )
        return start

    def _decode(self, data: bytes, start: Start, within: Segment) -> Tensor:
        raise NotImplementedError


def as_bytes(data: object) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"expected the bytes of a file, got {type(data).__name__}")
    return bytes(data)


def fractions(start: Start, count: int) -> list[float]:
    """How far through its range each of `count` choices lies. Drawn ahead, since a range may have to be corrected."""
    import torch

    if start in ("random", "keyframe"):
        # torch's generator is the one that the loader seeds for each task, and that the crops draw from.
        return torch.rand(count, dtype=torch.float64, device="cpu").tolist()
    return [0.5 - 1e-12 if start == "center" else 0.0] * count  # of two middles, the earlier


def placed(fraction: float, low: int, high: int) -> int:
    """A number from `low` up to but not including `high`, or `low` if there is none."""
    return low + int(fraction * max(0, high - low))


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


def _segment(within: Any) -> Segment:
    if within is None:
        return 0.0, math.inf
    ends = tuple(within) if isinstance(within, Iterable) else ()
    if not (len(ends) == 2 and all(map(_is_real, ends)) and 0 <= ends[0] < ends[1]):
        raise ValueError(f"within must be (begin, end) in seconds with 0 <= begin < end, not {within!r}")
    return float(ends[0]), float(ends[1])
