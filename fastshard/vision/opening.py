"""Stand-ins for the functions of `PIL.Image` that make images. Each is given Pillow's own as its first argument."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
from PIL.JpegImagePlugin import JpegImageFile

from fastshard.vision import kernels
from fastshard.vision._markers import plain_header, will_decode
from fastshard.vision._pixels import from_channels
from fastshard.vision.agreement import Agreement
from fastshard.vision.deferred import MODES, DeferredImage, adopt, computed, pixels_of, sharing, showing
from fastshard.vision.picture import Jpeg, Picture

Original = Callable[..., Any]

_PLAIN_HEADER = 1024  # bytes, enough for the usual tables
_MOST_INFOS = 256
# Pillow's `info` and tile for each kind of plain header. Reading one takes a fifth as long as a small decode.
_known: dict[Any, tuple[dict[Any, Any], Any]] = {}


def _recall(data: bytes) -> tuple[tuple[int, int], str, dict[Any, Any], Any] | None:
    """The size, mode, `info` and a tile that Pillow would find, if the header is plain."""
    if (header := plain_header(data)) is None:
        return None
    size, components, kind, comment = header
    if (known := _known.get(key := (kind, components))) is None:
        if len(_known) >= _MOST_INFOS:
            _known.clear()
        file = JpegImageFile(io.BytesIO(data))
        file.info.pop("comment", None)
        known = _known[key] = file.info, file.tile[0]
    info = known[0].copy() if comment is None else {**known[0], "comment": comment}
    return size, "L" if components == 1 else "RGB", info, known[1]


class DeferredJpegFile(DeferredImage, JpegImageFile):
    """Opens as Pillow does. Where Pillow would decode, it reads the file, and keeps it if it is sure to decode."""

    _stands_for = JpegImageFile

    def _open(self) -> None:
        assert self.fp is not None
        start, header = self.fp.tell(), self.fp.read(_PLAIN_HEADER)
        if type(header) is bytes and (found := _recall(header)):
            self._size, self._mode, self.info, tile = found
            self.tile, self._header = [type(tile)(tile[0], (0, 0, *self._size), *tile[2:])], header
        else:
            self.fp.seek(start)
            super()._open()
        self._whole_tile = list(self.tile)

    def __getattr__(self, name: str) -> Any:
        """Has Pillow read a plain header after all, for a program that wants its tables or the like."""
        if name.startswith("_") or (header := self.__dict__.pop("_header", None)) is None:
            raise AttributeError(f"{self._stands_for.__name__!r} object has no attribute {name!r}")
        self.__dict__ = {**vars(JpegImageFile(io.BytesIO(header))), **self.__dict__}
        return getattr(self, name)

    def _held(self) -> Picture | None:
        # `draft` changes the tile.
        if self.tile and self.tile == self._whole_tile and self.mode in MODES and isinstance(self.fp, io.IOBase):
            self._whole_tile = []
            self.fp.seek(0)
            data = self.fp.read()
            if type(data) is bytes and self.decoderconfig in ((), (1, 0)) and will_decode(data):
                if self._exclusive_fp:
                    self.fp.close()
                self._picture, self.tile, self.readonly, self.fp = Picture(Jpeg(data), self.size), [], 0, None
        return self._picture


def open_jpeg_file(original: Original, file: Any, filename: Any = None) -> Any:
    image = DeferredJpegFile(file, filename)
    if "mp" not in image.info:
        return image
    file.seek(0)
    return original(file, filename)  # it may hold several frames


def decode_later(data: bytes) -> PIL.Image.Image | None:
    """A JPEG in RGB, or None unless Pillow would decode it without an error or a warning about its size."""
    if not will_decode(data):
        return None
    if found := _recall(data):
        size, _, info, _ = found
    else:
        try:
            file = JpegImageFile(io.BytesIO(data))
        except Exception:
            return None
        size, info = file.size, file.info
    most = PIL.Image.MAX_IMAGE_PIXELS
    if "mp" in info or (most is not None and size[0] * size[1] > most):
        return None
    image = showing(Picture(Jpeg(data), size), "RGB")
    image.info = info
    return image


def derive(original: Original, parent: PIL.Image.Image, im: Any) -> PIL.Image.Image:
    """For `Image._new`, through which Pillow makes nearly every image."""
    return adopt(original(parent, im))


def from_array(original: Original, obj: Any, mode: Any = None) -> PIL.Image.Image:
    return _over(obj, mode) or original(obj, mode)


def from_buffer(original: Original, *arguments: Any, **options: Any) -> PIL.Image.Image:
    """Takes the call by which torchvision does `fromarray`."""
    if not options and len(arguments) == 7 and type(array := arguments[2]) is np.ndarray and array.flags.c_contiguous:
        mode, size = arguments[:2]
        if size == array.shape[1::-1] and arguments[3:] == ("raw", mode, 0, 1) and (image := _over(array, mode)):
            return image
    return original(*arguments, **options)


def _over(array: Any, mode: Any) -> PIL.Image.Image | None:
    if type(array) is np.ndarray and array.dtype == np.uint8 and array.size:
        if array.shape[2:] == (3,) and mode in (None, "RGB"):
            return showing(Picture.of(from_channels(array)), "RGB")
        if array.ndim == 2 and mode in (None, "L") and array.flags.c_contiguous:
            return sharing(array)
    return None


def blend(original: Original, im1: Any, im2: Any, alpha: Any) -> PIL.Image.Image:
    are_alike = isinstance(im1, PIL.Image.Image) and isinstance(im2, PIL.Image.Image) and im1.mode == im2.mode
    if are_alike and im1.size == im2.size and isinstance(alpha, (int, float)) and abs(alpha) < 1e6 and _BLENDS:
        first, second = pixels_of(im1), pixels_of(im2)
        if first and second:
            return computed("blend", im1, kernels.colours.blend, first, second, alpha)
    return original(im1, im2, alpha)


def _blends(function: Original) -> Callable[[Any], Any]:
    return lambda image: [np.asarray(function(image, image.rotate(180), alpha)) for alpha in (0.3, 0.6, 1.7)]


_BLENDS = Agreement(
    _blends(lambda *arguments: blend(PIL.Image.blend, *arguments)),
    _blends(lambda *arguments: PIL.Image.blend(*arguments)),
)
