"""Runs a torchvision transform with as many of its steps as possible done by the kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import PIL.Image
import torch

from fastshard.torch_private import is_function_mode_enabled
from fastshard.vision._jpeg import open_jpeg
from fastshard.vision.fetch import watcher
from fastshard.vision.run import FLOAT_TENSOR, PIL_IMAGE, UINT8_TENSOR, Container, Form, Run, form_of
from fastshard.vision.snapshot import Snapshot
from fastshard.vision.steps import changes_only_images, extend, flatten, interpreted, takes_several
from fastshard.vision.targets import place_of_image, replaced
from fastshard.vision.transform import ImageTransform

# What webdataset's specs for tensors decode to, as the empty run that stands in for the decoder.
_DECODERS = {
    "torch": Run(UINT8_TENSOR).converted(torch.float32, scale=True),
    "torchrgb": Run(UINT8_TENSOR).converted(torch.float32, scale=True),
    "torchrgb8": Run(UINT8_TENSOR),
}
_RGB_SPECS = (*_DECODERS, "rgb", "rgb8")
_COMMON_FORMS = (PIL_IMAGE, FLOAT_TENSOR, UINT8_TENSOR)
_UNKNOWN: Any = object()
# A Compose that is built for each sample must not fill the memory.
_MOST_COMPOSES = 64
_composes: dict[int, FusedTransform] = {}


class _Stretch(NamedTuple):
    """A run, and the index of the first step that is not in it."""

    run: Run
    stop: int


class FusedTransform:
    """Gives what `transform` gives, with the same draws from torch's global generator.

    Which steps can be fused depends on what reaches them, and a step that runs as written may return anything. So
    runs are found as images arrive, and remembered by their first step and the form of their input, until the
    transform is changed.
    """

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self.transform = transform
        self._read_transform()

    def _read_transform(self) -> None:
        self._snapshot = Snapshot(interpreted(self.transform))
        self._steps = flatten(self.transform)
        self._may_start = [bool(interpreted(step)) for step in self._steps]
        self._spares_targets = list(map(changes_only_images, self._steps))
        self._takes_several = takes_several(self.transform)
        self._from_decoded: dict[tuple[int, Form], _Stretch | None] = {}
        self._among_targets: dict[tuple[int, Form], _Stretch] = {}
        self._from_jpeg: dict[str, _Stretch | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedTransform, (self.transform,)

    def __call__(self, image: Any) -> Any:
        if self._snapshot.is_stale():
            self._read_transform()
        return self._resume(0, image)

    def takes_jpeg(self, spec: str) -> bool:
        """Whether `from_jpeg` can stand in for decoding under this webdataset image spec."""
        return self._jpeg_stretch(spec) is not None

    def from_jpeg(self, data: bytes, spec: str) -> Any:
        """Decodes only what the transform keeps, in place of decoding to a tensor under this spec.

        Returns None, with the generator as it was, for any file that is not a flawless grey or colour JPEG: decode
        that with Pillow and call the transform.
        """
        if self._snapshot.is_stale():
            self._read_transform()
        stretch = self._jpeg_stretch(spec)
        if stretch is None or (source := open_jpeg(data, PIL.Image.MAX_IMAGE_PIXELS)) is None:
            return None
        image = self._attempt(stretch.run.apply, source, 0, stretch.stop)
        return None if image is None else self._resume(stretch.stop, image)

    def _attempt(self, apply: Callable[[Any], Any], image: Any, start: int, stop: int) -> Any:
        if (fetch := watcher()) is None or (event := fetch.event) is None:
            return apply(image)
        result = fetch.record(f"fused: {', '.join(map(_name, self._steps[start:stop]))}", apply, image)
        if result is None:
            event.parts[-1:] = event.parts[-1].parts
        return result

    def _resume(self, index: int, image: Any) -> Any:
        steps, has_called, fetch = self._steps, False, watcher()
        while index < len(steps):
            if self._may_start[index] and (form := form_of(image)) and (stretch := self._decoded_stretch(index, form)):
                run, stop = stretch
                # A step of the user's may have changed a later one.
                if not (has_called and self._snapshot.is_stale()):
                    apply = run.apply_to_image if form.container is Container.PIL else run.apply_to_tensor
                    result = apply(image) if fetch is None else self._attempt(apply, image, index, stop)
                    if result is not None:
                        image, index = result, stop
                        continue
            elif type(image) in (dict, tuple, list) and (converted := self._convert_among(index, image)):
                image, index = converted
                continue
            step, index, has_called = steps[index], index + 1, True
            image = step(image) if fetch is None else fetch.record(_name(step), step, image)
        return image

    def _with_targets(self, inputs: Any) -> Any:
        """For v2's call with an image and its mask or boxes. The image is deferred through the steps that move them."""
        steps, index, fetch = self._steps, 0, watcher()
        while index < len(steps):
            if converted := self._convert_among(index, inputs):
                inputs, index = converted
            else:
                step, index = steps[index], index + 1
                inputs = step(*inputs) if fetch is None else fetch.record(_name(step), step, *inputs)
        return inputs

    def _convert_among(self, index: int, sample: Any) -> tuple[Any, int] | None:
        """Fuses the steps from `index` on that would change only the image in a sample."""
        if not self._spares_targets[index] or (place := place_of_image(sample)) is None:
            return None
        form = form_of(image := sample[place])
        if form is None or form.container is Container.TENSOR or self._snapshot.is_stale():
            return None
        if (stretch := self._among_targets.get((index, form))) is None:
            stop = next((at for at in range(index, len(self._steps)) if not self._spares_targets[at]), None)
            stretch = self._among_targets[index, form] = self._grow(Run.reading(form), index, stop)
        run, stop = stretch
        apply = run.apply_to_image if form.container is Container.PIL else run.apply_to_tensor
        if not run.converts or (image := self._attempt(apply, image, index, stop)) is None:
            return None
        return replaced(sample, place, image), stop

    def _decoded_stretch(self, index: int, form: Form) -> _Stretch | None:
        if (stretch := self._from_decoded.get((index, form), _UNKNOWN)) is _UNKNOWN:
            stretch = self._grow(Run.reading(form), index)
            is_worthwhile = stretch.run.converts or stretch.run.rounding is not None
            stretch = self._from_decoded[index, form] = stretch if is_worthwhile else None
        return stretch

    def _jpeg_stretch(self, spec: str) -> _Stretch | None:
        if spec not in self._from_jpeg:
            stretch = None
            if self._steps and type(self._steps[0]) is ImageTransform and spec in _RGB_SPECS:
                stretch = _Stretch(self._steps[0].run, 1)
            elif spec in _DECODERS:
                stretch = self._grow(_DECODERS[spec], 0)
            self._from_jpeg[spec] = stretch if stretch and stretch.stop else None
        return self._from_jpeg[spec]

    def _grow(self, run: Run, index: int, stop: int | None = None) -> _Stretch:
        while index < (stop or len(self._steps)):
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


def _name(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def fuse_transform(transform: Any) -> FusedTransform | None:
    """Returns a faster equivalent of a transform, or None if no part of it can be fused."""
    if not _has_usual_defaults():
        return None
    fused = FusedTransform(transform)
    return fused if fused._fuses_anything() else None


def call_compose(original: Callable[..., Any], compose: Any, *inputs: Any, **named: Any) -> Any:
    """Stands in for torchvision's `Compose`, whose own method is `original`."""
    fused = _composes.get(id(compose))
    if fused is None:
        if len(_composes) >= _MOST_COMPOSES:
            _composes.clear()
        fused = _composes[id(compose)] = FusedTransform(compose)
    elif fused._snapshot.is_stale():
        fused._read_transform()
    # A subclass, or a Compose with a hook, is its own only step.
    if named or not inputs or not fused._steps or fused._steps[0] is compose or not _has_usual_defaults():
        return original(compose, *inputs, **named)
    if len(inputs) == 1:
        return fused._resume(0, inputs[0])
    return fused._with_targets(inputs) if fused._takes_several else original(compose, *inputs)


def _has_usual_defaults() -> bool:
    # Other defaults change what ToTensor gives and how torchvision draws.
    # A default device is a function mode, and asking for those is far quicker.
    is_cpu = not is_function_mode_enabled() or torch.get_default_device().type == "cpu"
    return is_cpu and torch.get_default_dtype() is torch.float32
