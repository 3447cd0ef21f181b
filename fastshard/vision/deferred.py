"""A PIL image that puts off decoding, cropping and resizing, and does its costly methods with our kernels.

At any time its pixels are in one place: an immutable `Picture`, or Pillow's own memory. Whatever asks for `im`, as
all of Pillow's code does, moves them there for good, so Pillow may then change them in place. A method that is
given anything unusual leaves it to Pillow, errors included.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageFilter

from fastshard.vision import kernels
from fastshard.vision._pixels import Pixels
from fastshard.vision._recipe import Interpolation
from fastshard.vision.agreement import Agreement
from fastshard.vision.fetch import recorded, watcher
from fastshard.vision.picture import Picture, copy_from_pillow, copy_to_pillow

MODES = ("RGB", "L")
_LONGEST_SIDE = 1 << 15
_WIDEST_BLUR = 1000
_INTERPOLATIONS: dict[Any, Interpolation] = {
    None: Interpolation.BICUBIC,
    **{kind.value: kind for kind in Interpolation},
}
_Transpose = PIL.Image.Transpose
_FLIPS = {
    _Transpose.FLIP_LEFT_RIGHT: (True, False),
    _Transpose.FLIP_TOP_BOTTOM: (False, True),
    _Transpose.ROTATE_180: (True, True),
}
_pillow_new = PIL.Image.Image._new
_copy_info = getattr(PIL.Image.Image, "_copy_info", lambda image: image.info.copy())
_CORE = type(PIL.Image.new("L", (1, 1)).im)
_BLANK = vars(PIL.Image.Image())


class DeferredImage(PIL.Image.Image):
    _picture: Picture | None = None
    _stands_for: type = PIL.Image.Image
    _access: weakref.ref[_PixelAccess] | None = None

    def _held(self) -> Picture | None:
        """The picture, unless the pixels are Pillow's."""
        return self._picture

    @property
    def im(self) -> Any:
        if (picture := self._picture) is not None:
            self._im, self._picture = _hand_over(picture.pixels(), self.mode), None
        return super().im

    @im.setter
    def im(self, im: Any) -> None:
        self._settle_access()
        self._im, self._picture = im, None

    def load(self) -> Any:
        if self._held() is None:
            return super().load()
        access = (self._access and self._access()) or _PixelAccess(self)
        self._access = weakref.ref(access)
        return access

    def _settle_access(self) -> None:
        """Before the pixels are replaced or let go: what `load` returned keeps the old ones, as in Pillow."""
        access, self._access = self._access and self._access(), None
        if access:
            access.settled()

    def close(self) -> None:
        self._settle_access()
        self._picture = None
        super().close()

    def _new(self, im: Any) -> PIL.Image.Image:
        return adopt(_pillow_new(self, im))

    def __eq__(self, other: object) -> bool:
        if getattr(other, "_stands_for", type(other)) is not self._stands_for:
            return False
        ours, theirs = _comparable(self), _comparable(other)
        return ours == theirs

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (self._stands_for,), self.__getstate__()

    # Methods that only take note

    def copy(self) -> PIL.Image.Image:
        return super().copy() if (picture := self._held()) is None else showing(picture, self.mode, self)

    __copy__ = copy

    def crop(self, box: Any = None) -> PIL.Image.Image:
        if type(box) in (tuple, list) and len(box) == 4 and _are_numbers(box, _LONGEST_SIDE * 4):
            left, top, right, bottom = map(int, map(round, box))
            if _is_size((right - left, bottom - top)) and (picture := self._held()) is not None:
                return showing(picture.cropped(left, top, right, bottom), self.mode, self)
        return super().crop(box)

    def transpose(self, method: Any) -> PIL.Image.Image:
        if isinstance(method, int) and method in _FLIPS and (picture := self._held()) is not None:
            return showing(picture.flipped(*_FLIPS[_Transpose(method)]), self.mode, self)
        return super().transpose(method)

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> PIL.Image.Image:
        kind = _INTERPOLATIONS.get(resample) if resample is None or isinstance(resample, int) else None
        is_usual = kind is not None and box is None and reducing_gap is None and _is_size(size)
        # Pillow picks the nearest pixels of an image that it holds faster than they could be copied out.
        if kind is None or not is_usual or not _RESIZES[kind] or (kind is Interpolation.NEAREST and not self._held()):
            return super().resize(size, resample, box, reducing_gap)
        if tuple(size) == self.size or (picture := picture_of(self)) is None:
            return super().resize(size, resample)
        return showing(picture.resized(int(size[0]), int(size[1]), kind), self.mode, self)

    def convert(self, mode: Any = None, *arguments: Any, **options: Any) -> PIL.Image.Image:
        if mode in MODES and not arguments and not options and "transparency" not in self.info:
            picture = self._held()
            if picture is not None and (mode == "RGB" or self.mode == "L"):
                return showing(picture, mode, self)
            if (self.mode, mode) == ("RGB", "L") and _GREY and (pixels := pixels_of(self)):
                return computed("grey", self, kernels.colours.to_grey, pixels, mode=mode)
        return super().convert(mode, *arguments, **options)

    # Methods that run a kernel

    def tobytes(self, *arguments: Any, **options: Any) -> bytes:
        if arguments or options or (picture := self._held()) is None:
            return super().tobytes(*arguments, **options)
        return picture.pixels().to_bytes(self.mode == "L")

    def histogram(self, mask: Any = None, extrema: Any = None) -> list[int]:
        if mask is not None or (picture := self._held()) is None:
            return super().histogram(mask, extrema)
        return run_kernel("histogram", kernels.colours.histogram, picture.pixels(), self.mode == "L")

    def point(self, lut: Any, mode: Any = None) -> PIL.Image.Image:
        if type(lut) is list and mode is None and (picture := self._held()) is not None:
            table = lut * 3 if self.mode == "L" else lut
            if result := computed("look-up table", self, kernels.colours.look_up, picture.pixels(), table):
                return result
        return super().point(lut, mode)

    def filter(self, filter: Any) -> PIL.Image.Image:
        if isinstance(filter, type) and issubclass(filter, ImageFilter.BuiltinFilter):
            filter = filter()
        call = _filter_call(filter)
        if call is None or (pixels := pixels_of(self)) is None:
            return super().filter(filter)
        return computed(call[0], self, call[1], pixels, *call[2:])

    def transform(
        self, size: Any, method: Any, data: Any = None, resample: Any = 0, fill: int = 1, fillcolor: Any = None
    ) -> PIL.Image.Image:
        is_affine = isinstance(method, int) and method == PIL.Image.Transform.AFFINE and type(data) in (tuple, list)
        is_smooth = isinstance(resample, int) and resample in _WARPS
        is_usual = is_affine and is_smooth and len(data) == 6 and _are_numbers(data) and _is_size(size)
        if is_usual and _WARPS[resample] and (pixels := pixels_of(self)):
            level = PIL.Image.new(self.mode, (1, 1), 0 if fillcolor is None else fillcolor).tobytes()
            packed, is_cubic = int.from_bytes((level * 3)[:3], "little"), resample == Interpolation.BICUBIC
            if result := computed("warp", self, kernels.warp.warp, pixels, size[1], size[0], data, is_cubic, packed):
                return result
        return adopt(super().transform(size, method, data, resample, fill, fillcolor))


class _PixelAccess:
    """What `load` returns. Most callers ignore it, so the pixels move to Pillow only when it is used."""

    def __init__(self, image: DeferredImage) -> None:
        self._image = image
        self._access: Any = None

    def settled(self) -> Any:
        if self._access is None:
            self._access = self._image.im.pixel_access(self._image.readonly)
        return self._access

    def __getitem__(self, position: Any) -> Any:
        return (self._access or self.settled())[position]

    def __setitem__(self, position: Any, colour: Any) -> None:
        (self._access or self.settled())[position] = colour


def showing(picture: Picture, mode: str, parent: PIL.Image.Image | None = None) -> DeferredImage:
    """A new image, with its parent's metadata."""
    image = DeferredImage.__new__(DeferredImage)
    info = {} if parent is None or not parent.info else _copy_info(parent)
    image.__dict__ = {**_BLANK, "_picture": picture, "_mode": mode, "_size": picture.size, "info": info}
    return image


def sharing(array: Any) -> DeferredImage:
    """A grey image over a contiguous array's memory, which shows later changes to the array as Pillow's would."""
    image, size = DeferredImage.__new__(DeferredImage), array.shape[::-1]
    im = PIL.Image.core.map_buffer(array, size, "raw", 0, ("L", 0, 1))
    image.__dict__ = {**_BLANK, "_im": im, "_mode": "L", "_size": size, "info": {}}
    image.readonly = 1
    return image


def adopt(image: PIL.Image.Image) -> PIL.Image.Image:
    """Takes over a new plain image that nothing else refers to, if it has a mode that the kernels know."""
    if type(image) is not PIL.Image.Image or image.mode not in MODES:
        return image
    ours = DeferredImage.__new__(DeferredImage)
    ours.__dict__ = image.__dict__
    return ours


def is_loaded(image: PIL.Image.Image) -> bool:
    """Whether reading the image can neither fail nor change its state, as it could for a file or a closed image."""
    if isinstance(image, DeferredImage) and image._picture is not None:
        return True
    return not getattr(image, "tile", None) and type(image._im) is _CORE


def picture_of(image: PIL.Image.Image) -> Picture | None:
    """The present value of any PIL image, or None if it is empty or of a mode that the kernels do not know."""
    if isinstance(image, DeferredImage) and (picture := image._held()) is not None:
        return picture
    if image.mode not in MODES:
        return None
    if not is_loaded(image):
        _load(image)
    # A few formats learn their true size or mode only when they load.
    return Picture.of(copy_from_pillow(image)) if image.mode in MODES and all(image.size) else None


def pixels_of(image: PIL.Image.Image) -> Pixels | None:
    return None if (picture := picture_of(image)) is None else picture.pixels()


def run_kernel(name: str, kernel: Callable[..., Any], *arguments: Any) -> Any:
    return kernel(*arguments) if (fetch := watcher()) is None else fetch.record(f"kernel: {name}", kernel, *arguments)


def computed(name: str, parent: PIL.Image.Image, kernel: Callable[..., Any], *arguments: Any, mode: str = "") -> Any:
    """The image that a kernel makes, or None if it declines."""
    pixels = run_kernel(name, kernel, *arguments)
    return None if pixels is None else showing(Picture.of(pixels), mode or parent.mode, parent)


def agreement(call: Callable[[Any], Any]) -> Agreement:
    """Whether `call` gives the same for a deferred image as for a plain one."""
    return Agreement(lambda image: call(showing(Picture.of(copy_from_pillow(image)), "RGB")), call)


@recorded("Pillow: decode the file")
def _load(image: PIL.Image.Image) -> None:
    image.load()


_hand_over = recorded("Pillow takes the pixels, for a call that has no kernel")(copy_to_pillow)


def _comparable(image: Any) -> tuple[Any, ...]:
    return image.mode, image.size, image.info, image.getpalette(), image.tobytes()


def _are_numbers(values: Any, limit: float = math.inf) -> bool:
    return all(isinstance(value, (int, float, np.integer)) and -limit < value < limit for value in values)


def _is_size(size: Any) -> bool:
    if type(size) not in (tuple, list) or len(size) != 2:
        return False
    width, height = size
    if not (isinstance(width, (int, np.integer)) and isinstance(height, (int, np.integer))):
        return False
    most = PIL.Image.MAX_IMAGE_PIXELS or math.inf
    return 0 < int(width) <= _LONGEST_SIDE and 0 < int(height) <= _LONGEST_SIDE and int(width) * int(height) <= most


def _filter_call(filter: Any) -> tuple[Any, ...] | None:
    """The name, the kernel and the arguments that do what a filter's own method would."""
    method = getattr(getattr(filter, "filter", None), "__func__", None)
    if callable(filter):
        return None
    if method is ImageFilter.BuiltinFilter.filter:
        size, divisor, offset, weights = filter.filterargs
        is_usual = size == (3, 3) and len(weights) == 9 and _are_numbers([divisor, offset, *weights], 1e3)
        if is_usual and abs(divisor) > 0.01 and _CONVOLVES:
            return "3 x 3 filter", kernels.filters.convolve_3x3, list(weights), divisor, offset
    elif method in (ImageFilter.GaussianBlur.filter, ImageFilter.BoxBlur.filter):
        radii = filter.radius if type(filter.radius) is tuple else (filter.radius,) * 2
        is_usual = len(radii) == 2 and all(isinstance(r, (int, float)) and 0 <= r < _WIDEST_BLUR for r in radii)
        if is_usual and method is ImageFilter.BoxBlur.filter and _BLURS:
            return "box blur", kernels.filters.box_blur, *radii, 1
        if is_usual and _BLURS:
            return "Gaussian blur", kernels.filters.box_blur, *map(kernels.filters.box_radius, radii), 3
    return None


def _resizes(kind: Interpolation) -> Agreement:
    return agreement(lambda image: image.resize((37, 96), kind.value))


def _warps(kind: Interpolation) -> Agreement:
    def warp(image: Any) -> Any:
        # A matrix of tenths gives many whole results, which a Pillow with fused multiply-add truncates otherwise.
        tenths = image.transform(image.size, PIL.Image.Transform.AFFINE, (0.7, 0.1, 0.3, 0.2, 0.9, 0.1), kind.value)
        return [np.asarray(result) for result in (tenths, image.rotate(17, kind.value, fillcolor=(1, 2, 3)))]

    return agreement(warp)


_RESIZES = {kind: _resizes(kind) for kind in Interpolation}
_WARPS = {kind.value: _warps(kind) for kind in (Interpolation.BILINEAR, Interpolation.BICUBIC)}
_GREY = agreement(lambda image: image.convert("L"))
_CONVOLVES = agreement(lambda image: image.filter(ImageFilter.SMOOTH).filter(ImageFilter.EMBOSS))
_BLURS = agreement(lambda image: image.filter(ImageFilter.GaussianBlur(1.7)))
