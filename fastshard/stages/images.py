"""Rewrites a list of stages so that known image transforms run in the kernel, straight from the JPEG bytes."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastshard.errors import DecodingError, add_note
from fastshard.pool.collate import Rows
from fastshard.stages._loops import Picker
from fastshard.stages.batches import Batched
from fastshard.stages.fields import Decode, Map, MapDict, MapTuple, Rename, ToTuple
from fastshard.stages.handlers import Deferred
from fastshard.stages.shuffles import Shuffle
from fastshard.stages.stage import SampleStage, name_of
from fastshard.vision.fusion import FusedTransform, explain_transform, fuse_transform

# A place where a function is applied: the stage's position, and the field name or tuple position.
Site = tuple[int, Any]
_FOLLOWED = (Rename, ToTuple, MapDict, MapTuple)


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


def _run_fused(fused: FusedTransform, allocate: Any, image: Any) -> Any:
    if type(image) is _Undecoded:
        result = fused.from_jpeg(image.sample[image.field], image.spec, allocate)
        if result is not None:
            return result
        image = image.decoded()
    try:
        return fused(image, allocate)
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
        self._specs: dict[Site, str] = {}
        for position, stage in enumerate(stages):
            if type(stage) in (MapDict, MapTuple):
                for place, function in stage.functions.items():
                    if (fused := fuse_transform(function)) is not None:
                        self._fused[position, place] = fused
        for position, stage in enumerate(stages):
            if type(stage) is Decode and self._fused:
                for field in set(self._fields_named_after(position)):
                    spec = stage.decoder.image_spec(field)
                    if spec is not None and (sites := self._consumers(position, field, spec)):
                        self._deferred.setdefault(position, {})[field] = spec
                        self._specs.update(dict.fromkeys(sites, spec))

    def _fields_named_after(self, position: int) -> Iterator[str]:
        for stage in self._stages[position + 1 :]:
            if type(stage) is ToTuple:
                yield from (field for names in stage.fields for field in names)
            elif type(stage) is Rename:
                yield from stage.replaced
            elif type(stage) is MapDict:
                yield from stage.functions

    def _consumers(self, start: int, field: str, spec: str) -> list[Site]:
        """The fused transforms that `field` reaches, or none if anything else could see it."""
        places: set[Any] = {field}
        sites = []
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
                        return []
                    sites.append((position, place))
                places -= stage.functions.keys()
            elif type(stage) is not Shuffle:
                return []
            if not places:
                return sites
        return []

    def _batcher_after(self, position: int) -> int | None:
        for later in range(position + 1, len(self._stages)):
            stage = self._stages[later]
            if type(stage) not in _FOLLOWED:
                return later if type(stage) is Batched and stage.stacks else None
        return None

    def rewritten(self) -> list[Any]:
        """The stages for one run. None stands for one that was merged into the next."""
        stages = list(self._stages)
        for position, specs in self._deferred.items():
            stages[position] = _DecodeLater(stages[position], specs)
        for (position, place), fused in self._fused.items():
            allocate = None
            if (batcher := self._batcher_after(position)) is not None:
                if stages[batcher].rows is None:
                    stages[batcher] = stages[batcher].bound(rows=Rows(stages[batcher].batchsize))
                allocate = functools.partial(stages[batcher].rows.allocate, (position, place))
            stage = stages[position] = copy.copy(stages[position])
            stage.functions = {**stage.functions, place: functools.partial(_run_fused, fused, allocate)}
        for position, (stage, following) in enumerate(itertools.pairwise(stages)):
            if type(stage) is Decode and not stage.runs_user_code and type(following) is ToTuple:
                stages[position : position + 2] = None, _DecodeToTuple(stage, following)
        return stages

    def _is_given_bytes(self, site: Site) -> bool:
        """Whether the transform decodes for itself, because it can and no earlier stage decodes its image."""
        if not self._fused[site].takes_bytes():
            return False
        names = {site[1]}
        for stage in reversed(self._stages[: site[0]]):
            if type(stage) is ToTuple:
                names = {name for index, sources in enumerate(stage.fields) if index in names for name in sources}
            elif type(stage) is Rename:
                names = {source for name in names for source in stage.sources.get(name, [name])}
            elif type(stage) is Decode and any(stage.decoder.image_spec(str(name)) for name in names):
                return False
        return True

    def notes(self, position: int) -> list[str]:
        """Lines for `explain` about one stage."""
        stage = self._stages[position]
        if position in self._deferred:
            return [f"leaves {', '.join(sorted(self._deferred[position]))} to the image kernel"]
        if type(stage) is Map and any(type(earlier) is Decode for earlier in self._stages[:position]):
            return [
                f"not fused: {name_of(stage.f)} is opaque. If it transforms an image, give the transform itself to "
                "map_dict(jpg=transform) or to_tuple(...).map_tuple(transform), before this stage."
            ]
        lines = []
        if type(stage) in (MapDict, MapTuple):
            for place, function in stage.functions.items():
                site = position, place
                lines += [f"[{place!r}] {line}" for line in explain_transform(function, self._specs.get(site))]
                if site in self._fused and not self._fused[site].takes_jpeg("pil"):
                    lines.append(f"[{place!r}] to decode only the crop, start with a crop or resize that can be fused")
                elif site in self._fused and site not in self._specs and not self._is_given_bytes(site):
                    lines.append(
                        f"[{place!r}] the image is decoded whole first. To decode only the crop, put nothing but "
                        "rename, to_tuple, map_dict and map_tuple between decode('pil') and this transform."
                    )
        return lines
