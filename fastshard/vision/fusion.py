"""Runs a torchvision transform with as many of its steps as possible done by the kernel."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import PIL.Image
import torch

from fastshard.vision._jpeg import open_jpeg
from fastshard.vision._sources import PillowSource, TensorSource
from fastshard.vision.run import FLOAT_TENSOR, PIL_IMAGE, UINT8_TENSOR, Allocate, Container, Form, Run, form_of
from fastshard.vision.snapshot import Snapshot
from fastshard.vision.steps import ScaledDecoding, extend, flatten, interpreted, may_change_form
from fastshard.vision.transform import ImageTransform

# What webdataset's image specs decode to, as the empty run that stands in for the decoder.
_DECODERS = {
    "pil": Run(PIL_IMAGE),
    "pilrgb": Run(PIL_IMAGE),
    "torch": Run(UINT8_TENSOR).converted(torch.float32, scale=True),
    "torchrgb": Run(UINT8_TENSOR).converted(torch.float32, scale=True),
    "torchrgb8": Run(UINT8_TENSOR),
}
_RGB_SPECS = (*_DECODERS, "rgb", "rgb8")
_COMMON_FORMS = (PIL_IMAGE, FLOAT_TENSOR, UINT8_TENSOR)


class _Stretch(NamedTuple):
    """A run, and the index of the first step that is not in it."""

    run: Run
    stop: int


class FusedTransform:
    """Gives what `transform` gives, with the same draws from torch's global generator.

    Which steps can be fused depends on what reaches them, and a step that runs as written may return anything. So
    runs are found as images arrive, and remembered by their first step and the form of their input, until the
    transform is changed.

    `allocate` is asked, at most once in a call, for the memory of a final tensor that the kernel writes.
    """

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self.transform = transform
        self._read_transform()

    def _read_transform(self) -> None:
        self._snapshot = Snapshot(interpreted(self.transform))
        self._steps = flatten(self.transform)
        self._from_decoded: dict[tuple[int, Form], _Stretch | None] = {}
        self._from_jpeg: dict[str, _Stretch | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedTransform, (self.transform,)

    def __call__(self, image: Any, allocate: Allocate | None = None) -> Any:
        if self._snapshot.is_stale():
            self._read_transform()
        return self._resume(0, image, allocate)

    def takes_jpeg(self, spec: str) -> bool:
        """Whether `from_jpeg` can stand in for decoding under this webdataset image spec."""
        return self._jpeg_stretch(spec) is not None

    def takes_bytes(self) -> bool:
        """Whether the transform as written decodes a file's bytes."""
        return bool(self._steps) and type(self._steps[0]) is ImageTransform

    def from_jpeg(self, data: bytes, spec: str, allocate: Allocate | None = None) -> Any:
        """Decodes only what the transform keeps.

        Returns None, with the generator as it was, for any file that is not a flawless grey or colour JPEG: decode
        that with Pillow and call the transform. `allocate` may have been called by then.
        """
        if self._snapshot.is_stale():
            self._read_transform()
        stretch = self._from_jpeg.get(spec) or self._jpeg_stretch(spec)
        if stretch is None or (source := open_jpeg(data, PIL.Image.MAX_IMAGE_PIXELS)) is None:
            return None
        run, stop = stretch
        info = _read_info(data) if source.has_metadata and run.form.container is Container.PIL else {}
        if info is None:
            return None
        is_all = stop == len(self._steps)
        image = run.apply(source, allocate if is_all else None)
        if image is None:
            return None
        if info:
            image.info = info
        return image if is_all else self._resume(stop, image, allocate)

    def _resume(self, index: int, image: Any, allocate: Allocate | None) -> Any:
        steps, has_called = self._steps, False
        while index < len(steps):
            form = form_of(image)
            stretch = None if form is None else self._decoded_stretch(index, form)
            # A step of the user's may have changed a later one.
            if stretch is not None and not (has_called and self._snapshot.is_stale()):
                result = _apply(stretch.run, image, allocate if stretch.stop == len(steps) else None)
                if result is not None:
                    image, index = result, stretch.stop
                    continue
            step, index, has_called = steps[index], index + 1, True
            image = step(image, allocate) if type(step) is ImageTransform and index == len(steps) else step(image)
        return image

    def _decoded_stretch(self, index: int, form: Form) -> _Stretch | None:
        if (index, form) not in self._from_decoded:
            run, stop = stretch = self._grow(_reading(form), index)
            may_pay = run.beats_torchvision(resizes=run.rounding is not None, saves_a_copy=stop == len(self._steps))
            self._from_decoded[index, form] = stretch if may_pay else None
        return self._from_decoded[index, form]

    def _jpeg_stretch(self, spec: str) -> _Stretch | None:
        if spec not in self._from_jpeg:
            stretch = None
            if self.takes_bytes() and spec in _RGB_SPECS:
                stretch = _Stretch(self._steps[0].run, 1)
            elif spec in _DECODERS:
                stretch = self._grow(_DECODERS[spec], 0)
            self._from_jpeg[spec] = stretch if stretch and stretch.stop else None
        return self._from_jpeg[spec]

    def _grow(self, run: Run, index: int) -> _Stretch:
        while index < len(self._steps):
            try:
                run = extend(run, self._steps[index])
            except ValueError:
                break
            index += 1
        return _Stretch(run, index)

    def _fuses_anything(self) -> bool:
        return (
            any(type(step) is ImageTransform for step in self._steps)
            or any(map(self.takes_jpeg, _DECODERS))
            or any(self._decoded_stretch(index, form) for index in range(len(self._steps)) for form in _COMMON_FORMS)
        )

    def _explain(self, spec: str | None) -> list[str]:
        lines, index, scales = [], 0, False
        form = _DECODERS[spec].form if spec in _DECODERS else PIL_IMAGE
        forms: tuple[Form, ...] = (form,) if spec in _DECODERS else _COMMON_FORMS
        if spec is not None and (stretch := self._jpeg_stretch(spec)):
            lines.append(f"fused: JPEG decoding, {self._names(0, stretch.stop)}")
            index, forms = stretch.stop, (stretch.run.form,)
            scales = stretch.run.scaled_decoding and stretch.run.rounding is not None
        elif spec is not None and spec not in _DECODERS:
            lines.append(f"as written: decoding to {spec!r} (only 'pil', 'torch' and 'torchrgb8' are fused)")
        while index < len(self._steps):
            step = self._steps[index]
            if type(step) is ImageTransform:
                stretch = _Stretch(step.run, index + 1)
            else:
                stretch = next(filter(None, (self._decoded_stretch(index, form) for form in forms)), None)
            if stretch:
                lines.append(f"fused: {self._names(index, stretch.stop)}")
                index, forms = stretch.stop, (stretch.run.form,)
            else:
                lines.append(f"as written: {self._names(index, index + 1)} ({_why_not_fused(step, forms[0])})")
                index += 1
                forms = _forms_after(step, forms)
        if not scales and any(type(step) is ScaledDecoding for step in self._steps):
            lines.append("ScaledDecoding does nothing here: it must be fused with JPEG decoding and a resize")
        return lines

    def _names(self, start: int, stop: int) -> str:
        return ", ".join(getattr(step, "__name__", type(step).__name__) for step in self._steps[start:stop])


def fuse_transform(transform: Any) -> FusedTransform | None:
    """Returns a faster equivalent of a transform, or None if no part of it can be fused."""
    if not _has_usual_defaults():
        return None
    fused = FusedTransform(transform)
    return fused if fused._fuses_anything() else None


def explain_transform(transform: Any, spec: str | None) -> list[str]:
    """One line for each fused run and each step that runs as written, for images decoded under `spec`."""
    if not _has_usual_defaults():
        return ["as written: every step (fusing needs torch's default dtype to be float32, and its device the CPU)"]
    return FusedTransform(transform)._explain(spec)


def _has_usual_defaults() -> bool:
    # Other defaults change what ToTensor gives and how torchvision draws.
    return torch.get_default_dtype() is torch.float32 and torch.get_default_device().type == "cpu"


def _reading(form: Form) -> Run:
    return Run(form, reads_floats=form.dtype is torch.float32)


def _apply(run: Run, image: Any, allocate: Allocate | None) -> Any:
    if isinstance(image, torch.Tensor):
        # `data` is a plain tensor, whose attributes are read without a subclass's dispatch.
        return run.apply(TensorSource(image.data), allocate, only_if_faster=True)
    result = run.apply(PillowSource(image), allocate, only_if_faster=True)
    if isinstance(result, PIL.Image.Image):
        result.info = image.info.copy()
    return result


def _read_info(data: bytes) -> dict[Any, Any] | None:
    """The metadata that Pillow would pass on to later steps, or None if it objects to the file."""
    try:
        return PIL.Image.open(io.BytesIO(data), formats=["JPEG"]).info
    except Exception:
        return None


def _forms_after(step: Any, forms: tuple[Form, ...]) -> tuple[Form, ...]:
    """What a step that runs as written probably returns, likeliest first."""
    try:
        return (extend(_reading(forms[0]), step).form, *forms[1:])
    except ValueError:
        return (forms[0], *_COMMON_FORMS) if may_change_form(step) else forms


def _why_not_fused(step: Any, form: Form) -> str:
    try:
        extend(_reading(form), step)
    except ValueError as reason:
        return str(reason)
    return "on its own, fusing it would be no faster"
