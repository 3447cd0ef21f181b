"""Rewrites a list of stages so that the transforms that are given to them run fused.

A PIL image puts off its own decoding. A tensor cannot, so decoding to one is moved into the transform that takes it.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastshard.errors import DecodingError, add_note
from fastshard.stages._loops import Picker
from fastshard.stages.fields import Decode, MapDict, MapTuple, Rename, ToTuple
from fastshard.stages.handlers import Deferred
from fastshard.stages.shuffles import Shuffle
from fastshard.stages.stage import SampleStage
from fastshard.vision.fusion import FusedTransform, fuse_transform

# A place where a function is applied: the stage's position, and the field name or tuple position.
Site = tuple[int, Any]


class _Undecoded:
    """Stands for an image between `decode` and the transform that will decode it."""

    __slots__ = ("field", "sample", "spec", "stage")

    def __init__(self, stage: Decode, sample: dict[str, Any], field: str, spec: str) -> None:
        self.stage, self.sample, self.field, self.spec = stage, sample, field, spec

    def decoded(self) -> Any:
        try:
            return self.stage.decoder.decode_field(self.sample, self.field)
        except DecodingError as error:
            raise Deferred(error, self.stage.handler) from None


class _DecodeLater(SampleStage):
    def __init__(self, stage: Decode, specs: dict[str, str]) -> None:
        self.stage, self.specs, self.handler = stage, specs, stage.handler

    def __repr__(self) -> str:
        return repr(self.stage)

    def function(self) -> Callable[[Any], Any]:
        stage, specs = self.stage, list(self.specs.items())
        decode = stage.decoder.leaving(self.specs).decode

        def apply(sample: dict[str, Any]) -> dict[str, Any]:
            result = decode(sample)
            for field, spec in specs:
                if type(result.get(field)) is bytes:
                    result[field] = _Undecoded(stage, sample, field, spec)
            return result

        return apply


class _DecodeToTuple(SampleStage):
    """`decode().to_tuple(...)` without the dict between them."""

    def __init__(self, decode: Decode, pick: ToTuple) -> None:
        self.decode, self.pick, self.handler = decode, pick, pick.handler

    def __repr__(self) -> str:
        return f"{self.decode!r}.{self.pick!r}"

    def function(self) -> Callable[[Any], Any]:
        decoder, pick = self.decode.decoder, self.pick.function()

        def in_two_steps(sample: Any) -> Any:
            try:
                decoded = decoder.decode(sample)
            except Exception as error:
                raise Deferred(error, self.decode.handler) from None
            return pick(decoded)

        fields = tuple(names[0] for names in self.pick.fields)
        if len(set(fields)) < len(fields):
            return in_two_steps
        size = len({*fields, "__key__", "__url__"})
        return Picker(fields, tuple(map(decoder.function_for, fields)), size, in_two_steps).pick


def _run_fused(fused: FusedTransform, image: Any) -> Any:
    if type(image) is _Undecoded:
        result = fused.from_jpeg(image.sample[image.field], image.spec)
        if result is not None:
            return result
        image = image.decoded()
    try:
        return fused(image)
    except TypeError as error:
        if isinstance(image, (bytes, np.ndarray)):
            add_note(error, f"The transform was given {type(image).__name__}. Put decode('pil') before it.")
        raise


class Fusion:
    """What can be fused in `stages`."""

    def __init__(self, stages: Sequence[Any]) -> None:
        self._stages = stages
        self._fused: dict[Site, FusedTransform] = {}
        self._deferred: dict[int, dict[str, str]] = {}
        for position, stage in enumerate(stages):
            if type(stage) in (MapDict, MapTuple):
                for place, function in stage.functions.items():
                    if (fused := fuse_transform(function)) is not None:
                        self._fused[position, place] = fused
        for position, stage in enumerate(stages):
            if type(stage) is Decode and self._fused:
                for field in set(self._fields_named_after(position)):
                    spec = stage.decoder.image_spec(field)
                    if spec is not None and self._only_kernels_see(position, field, spec):
                        self._deferred.setdefault(position, {})[field] = spec

    def _fields_named_after(self, position: int) -> Iterator[str]:
        for stage in self._stages[position + 1 :]:
            if type(stage) is ToTuple:
                yield from (field for names in stage.fields for field in names)
            elif type(stage) is Rename:
                yield from stage.replaced
            elif type(stage) is MapDict:
                yield from stage.functions

    def _only_kernels_see(self, start: int, field: str, spec: str) -> bool:
        """Whether `field` reaches a transform that can decode it, and nothing else."""
        places: set[Any] = {field}
        is_used = False
        for position in range(start + 1, len(self._stages)):
            stage = self._stages[position]
            if type(stage) is ToTuple:
                places = {index for index, names in enumerate(stage.fields) if places.intersection(names)}
            elif type(stage) is Rename:
                kept = places - stage.replaced - stage.sources.keys() if stage.keep else set()
                places = kept | {name for name, names in stage.sources.items() if places.intersection(names)}
            elif type(stage) in (MapDict, MapTuple):
                for place in places.intersection(stage.functions):
                    fused = self._fused.get((position, place))
                    if fused is None or not fused.takes_jpeg(spec):
                        return False
                    is_used = True
                places -= stage.functions.keys()
            elif type(stage) is not Shuffle:
                return False
            if not places:
                return is_used
        return False

    def rewritten(self) -> list[Any]:
        """The stages for one run. None stands for one that was merged into the next."""
        stages = list(self._stages)
        for position, specs in self._deferred.items():
            stages[position] = _DecodeLater(stages[position], specs)
        for (position, place), fused in self._fused.items():
            stage = stages[position] = copy.copy(stages[position])
            stage.functions = {**stage.functions, place: functools.partial(_run_fused, fused)}
        for position, (stage, following) in enumerate(itertools.pairwise(stages)):
            if type(stage) is Decode and not stage.runs_user_code and type(following) is ToTuple:
                stages[position : position + 2] = None, _DecodeToTuple(stage, following)
        return stages
