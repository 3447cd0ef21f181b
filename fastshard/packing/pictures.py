"""Checks that a sample's images are images, and shrinks or recompresses them on request."""

from __future__ import annotations

import io
import re
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageFile, ImageOps

from fastshard.codecs.images import loses_depth, open_image
from fastshard.packing.items import slot_of

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
# Other image extensions, such as img and rgb, are also used for what Pillow cannot read.
_CHECKED = ("jpg", "jpeg", "png", "webp", "bmp", "gif")
_MASK_ROLE = re.compile(r"mask|seg|label|annot|depth|trimap|^gt|^ann")
_BLENDABLE = ("L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "F")
_DEFAULT_QUALITY = 90
_DEEP = "Not recoded, because Pillow would cut 16-bit colour to 8 bits"
_UNTURNED = "Not turned upright, because the sizes do not show which way the mask was drawn"


class Recoding(NamedTuple):
    max_side: int | None = None
    quality: int | None = None

    def weight(self, field: str, size: int) -> int:
        """Roughly what a field of `size` bytes will take, for balancing the shards."""
        if self.max_side is None or slot_of(field)[1] != "image":
            return size
        return min(size, self.max_side**2 // (4 if field.endswith(("jpg", "jpeg", "webp")) else 1))

    def apply(self, sample: dict[str, Any], check: bool) -> str | None:
        """Changes `sample` in place. Returns what the user should know about it."""
        if self.max_side is None and self.quality is None:
            for field, data in sample.items():
                if check and field.endswith(_CHECKED) and slot_of(field)[1] == "image" and not _signed(data):
                    _opened(field, data)
            return None
        images = {field: _opened(field, data) for field, data in sample.items() if slot_of(field)[1] == "image"}
        if any(map(loses_depth, images.values())):
            for image in images.values():  # the others stay too, so that they still fit
                image.load()
            return _DEEP
        arrays = any(_MASK_ROLE.search(field) and field.endswith(("npy", "npz")) for field in sample)
        turn = _should_turn(list(images.values()), arrays)
        beside_photo = any(image.format in ("JPEG", "MPO") for image in images.values())
        for field, image in images.items():
            role = slot_of(field)[0]
            mask = bool(_MASK_ROLE.search(role)) or (beside_photo and image.format == "PNG")
            sample[field] = self._recoded(image, mask, bool(turn)) or sample[field]
        return _UNTURNED if turn is None else None

    def _recoded(self, image: Image.Image, mask: bool, turn: bool) -> bytes | None:
        """The image in the same format, so alpha and depth survive; None if its bytes can stay."""
        format = "JPEG" if image.format == "MPO" else image.format
        scale = min(1.0, self.max_side / max(image.size)) if self.max_side else 1.0
        lossy = format == "JPEG" or (format in ("WEBP", "AVIF") and not mask)
        if format != "JPEG" and getattr(image, "is_animated", False):
            return None
        if scale == 1 and _orientation(image) == 1 and not (lossy and self.quality):
            image.load()  # so that damage is found in small images as in large ones
            return None
        width, height = (max(1, round(side * scale)) for side in image.size)
        options: dict[str, Any] = {"quality": self.quality or _DEFAULT_QUALITY} if lossy else {"lossless": True}
        if profile := image.info.get("icc_profile"):
            options["icc_profile"] = profile
        # JPEG can decode at a half, a quarter or an eighth of the size.
        draft = image.draft(None, (2 * width, 2 * height))
        if "transparency" in image.info and image.mode in ("L", "RGB") and not mask:
            image = image.convert(image.mode + "A")
        # Blending would invent class numbers and depths.
        blend = image.mode in _BLENDABLE and not mask
        resample = Image.Resampling.LANCZOS if blend else Image.Resampling.NEAREST
        image = image.resize((width, height), resample, draft[1] if draft else None)
        stream = io.BytesIO()
        (ImageOps.exif_transpose(image) if turn else image).save(stream, format, **options)
        return stream.getvalue()


def _should_turn(images: list[ImageFile.ImageFile], array_mask: bool) -> bool | None:
    """A mask that fits the photo only as it is stored was drawn without regard to its orientation.

    None if it fits both ways, as after half a turn.
    """
    orientations = set(map(_orientation, images))
    if array_mask and orientations - {1}:
        return None
    if len(orientations) < 2:
        return True
    stored, upright = [image.size for image in images], list(map(_upright_size, images))
    for fit in _same_size, _same_shape:
        if fit(stored):
            return None if fit(upright) else False
        if fit(upright):
            break
    return True


def _same_size(sizes: list[tuple[int, int]]) -> bool:
    return len(set(sizes)) == 1


def _same_shape(sizes: list[tuple[int, int]]) -> bool:
    """As of a mask at a lower resolution, whose sides were rounded."""
    ratios = [width / height for width, height in sizes]
    return max(ratios) < 1.05 * min(ratios)


def _signed(data: bytes) -> bool:
    return data.startswith(_SIGNATURES)


def _opened(field: str, data: bytes) -> ImageFile.ImageFile:
    try:
        return open_image(data)
    except Image.UnidentifiedImageError:
        raise ValueError(f"its {field!r} is not an image") from None


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    return image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size
