"""Images, through Pillow."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastshard.vision.fetch import active_fetch, recorded

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# spec: (container, element type, colour mode)
imagespecs: dict[str, tuple[str, str | None, str | None]] = {
    "native": ("numpy", None, None),
    "pil": ("pil", None, "rgb"),
    "torch": ("torch", "float", "rgb"),
    **{
        spec: (container, element, mode)
        for mode in ("l", "rgb", "rgba")
        for spec, container, element in (
            (f"pil{mode}", "pil", None),
            (mode, "numpy", "float"),
            (f"{mode}8", "numpy", "uint8"),
            (f"torch{mode}", "torch", "float"),
            (f"torch{mode}8", "torch", "uint8"),
        )
    },
}

IMAGE_EXTENSIONS = (  # noqa: SIM905
    "apng avif blp bmp bw cur dcx dds dib fit fits flc fli ftc ftu gbr gif icb icns ico im image img j2c j2k jfif jp2 "
    "jpc jpe jpeg jpf jpg jpx msp pbm pcd pcx pgm png pnm ppm psd pxr ras rgb rgba sgi tga tif tiff vda vst webp "
    "xbm xpm"
).split()

# Pillow picks a format by content. It runs Ghostscript on EPS, and opens what an IPTC file wraps as any format.
_UNSAFE_FORMATS = ("EPS", "IPTC")

_FORMAT_ALIASES = {"JPG": "JPEG", "IMG": "JPEG", "IMAGE": "JPEG", "PBM": "PPM", "PGM": "PPM", "TIF": "TIFF"}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 100}, "WEBP": {"lossless": True, "exact": True}}
# Given another mode, Pillow either fails or silently drops depth, alpha or palette indices.
_STORABLE_MODES = {
    "JPEG": ("1", "L", "RGB", "RGBX", "CMYK", "YCbCr"),
    "PNG": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"),
    "PPM": ("1", "L", "RGB", "I;16"),
    "WEBP": ("1", "L", "LA", "RGB", "RGBX", "RGBA"),
}
# Float pixels may stray this far outside [0, 1] by rounding.
_FLOAT_SLACK = 1e-3


def image_loads(spec: str, data: bytes) -> Any:
    container, element, mode = imagespecs[spec]
    if mode is None:
        return _native_pixels(data)
    if (fetch := active_fetch.get()) is not None:
        fetch.idle = 0
    if fetch is None or mode != "rgb" or type(data) is not bytes or (image := _deferring_decoder()(data)) is None:
        image = _decoded(data, mode.upper())
    if container == "pil":
        return image

    import numpy as np

    pixels = np.asarray(image)
    if container == "torch" and pixels.ndim == 3:
        pixels = pixels.transpose(2, 0, 1)
    pixels = pixels.astype(np.float32 if element == "float" else np.uint8, order="C")
    if element == "float":
        pixels /= 255
    if container == "numpy":
        return pixels

    import torch

    return torch.from_numpy(pixels)


@functools.cache  # an import statement costs time at each call
def _deferring_decoder() -> Callable[[bytes], Image | None]:
    from fastshard.vision.opening import decode_later

    return decode_later


@recorded("Pillow: decode the file")
def _decoded(data: bytes, mode: str) -> Image:
    from fastshard.vision.depth import converted, is_signed_byte

    file = _loaded(open_image(data), data)
    # _new gives an Image over the same pixels, where convert() would copy them.
    return file._new(file.im) if file.mode == mode and not is_signed_byte(file) else converted(file, mode)


def _loaded(file: ImageFile, data: bytes) -> Image:
    from fastshard.codecs.png import load_png

    if file.format == "PNG" and (image := load_png(file, data)) is not None:
        return image
    file.load()
    return file


def imageencoder(image: Any, format: str = "PNG") -> bytes:
    """Returns a PIL image, or an array shaped (height, width) or (height, width, channels), as an image file."""
    import PIL.Image

    if not isinstance(image, PIL.Image.Image):
        image = _from_array(image)
    format = _FORMAT_ALIASES.get(format.upper(), format.upper())
    if image.mode == "I" and format in ("PNG", "PPM") and _fits_16_bits(image):
        image = image.convert("I;16")
    if format in _STORABLE_MODES and image.mode not in _STORABLE_MODES[format]:
        raise ValueError(f"{format} cannot hold an image of mode {image.mode}; convert() it, or store it as 'tiff'")
    stream = io.BytesIO()
    image.save(stream, format, **_SAVE_OPTIONS.get(format, {}))
    return stream.getvalue()


def open_image(data: bytes) -> ImageFile:
    import PIL.Image

    # Trying the common formats first spares most programs the import of all of Pillow's plugins.
    try:
        return PIL.Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
    except PIL.UnidentifiedImageError:
        PIL.Image.init()
    try:
        return PIL.Image.open(io.BytesIO(data), formats=[name for name in PIL.Image.ID if name not in _UNSAFE_FORMATS])
    except PIL.UnidentifiedImageError:
        raise PIL.UnidentifiedImageError(f"not a supported image: {len(data):,} bytes starting {data[:16]!r}") from None


def _native_pixels(data: bytes) -> NDArray[Any]:
    from fastshard.vision.depth import stored_values

    if loses_depth(file := open_image(data)):
        raise ValueError(
            "Pillow would cut this 16-bit colour image to 8 bits; decode it with handle_extension() and another library"
        )
    pixels = stored_values(_loaded(file, data))
    return pixels.astype(pixels.dtype.newbyteorder("="))


def loses_depth(file: ImageFile) -> bool:
    """Whether Pillow would cut a file that it has not loaded yet from 16 bits to 8."""
    return file.mode in ("RGB", "RGBA", "CMYK") and any(_is_deep(tile[0], tile[3]) for tile in file.tile)


def _is_deep(decoder: str, arguments: Any) -> bool:
    if decoder.startswith("ppm"):
        return arguments[-1] > 255
    return any(layout in str(arguments) for layout in (";16B", ";16L", ";16N"))


def _fits_16_bits(image: Any) -> bool:
    low, high = image.getextrema()
    return low >= 0 and high < 1 << 16


def _from_array(pixels: Any) -> Image:
    import numpy as np
    import PIL.Image

    if not isinstance(pixels, np.ndarray):
        raise TypeError(
            f"expected a PIL image or a numpy array, got {type(pixels).__name__}; "
            "for a channels-first tensor, pass tensor.permute(1, 2, 0).numpy()"
        )
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.ndim not in (2, 3) or pixels.shape[2:] > (4,) or not pixels.size:
        raise ValueError(f"expected the shape (height, width) or (height, width, 1 to 4), got {pixels.shape}")
    if pixels.dtype.kind == "f":
        low, high = pixels.min(), pixels.max()
        if np.isnan(low):
            raise ValueError("the image has NaN pixels; replace them with numpy.nan_to_num(), or store it as 'npy'")
        if low <= -_FLOAT_SLACK or high >= 1 + _FLOAT_SLACK:
            raise ValueError(f"float pixels must lie in [0, 1], got [{low}, {high}]; scale them, or store as 'npy'")
        pixels = (pixels.clip(0, 1) * 255).astype(np.uint8)
    # Pillow takes int8 and uint32 too, but reinterprets their sign.
    if pixels.dtype.name not in (("uint8", "bool", "uint16", "int16", "int32") if pixels.ndim == 2 else ("uint8",)):
        raise TypeError(f"no image holds {pixels.dtype} shaped {pixels.shape}; convert to uint8, or store it as 'npy'")
    return PIL.Image.fromarray(pixels)
