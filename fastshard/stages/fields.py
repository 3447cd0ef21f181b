"""Stages that decode, pick, rename and change the fields of each sample."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastshard.codecs import Decoder
from fastshard.errors import add_note, redacted
from fastshard.stages._loops import first_present, keeping_key
from fastshard.stages.handlers import Handler, reraise_exception
from fastshard.stages.stage import SampleStage, check_callable

Function = Callable[[Any], Any]
FieldSpec = str | Sequence[str]


def alternatives(spec: FieldSpec) -> tuple[str, ...]:
    return tuple(spec.split(";") if isinstance(spec, str) else spec)


def describe_sample(sample: Mapping[str, Any]) -> str:
    where = f" in {redacted(sample['__url__'])}" if "__url__" in sample else ""
    return f"sample {sample['__key__']!r}{where}" if "__key__" in sample else "a sample"


def missing_field(sample: Mapping[str, Any], names: Sequence[str]) -> str:
    present = [field for field in sample if not str(field).startswith("__")]
    message = f"{describe_sample(sample)} has no field {' or '.join(map(repr, names))}; its fields are {present}."
    for field in map(str, present):
        if field.endswith(tuple(f".{str(name).lstrip('.')}" for name in names)):
            return (
                f"{message} A key ends at the first dot of the file name, so the rest became part of {field!r}. "
                "Replace the other dots with WebDataset's rename_files."
            )
    return f"{message} Name one of those, or drop such samples with select()."


def getfirst(a: Mapping[str, Any], keys: FieldSpec, default: Any = None, missing_is_error: bool = True) -> Any:
    """The value of the first of several fields that a sample has.

    Args:
        a: The sample.
        keys: The fields, as a list or joined by `;`.
        default: The result if it has none of them and `missing_is_error` is false.
        missing_is_error: Raises if it has none of them.

    Examples:
        >>> getfirst({"png": 1}, "jpg;png")
        1
    """
    if isinstance(keys, str):
        keys = keys.split(";")
    for key in keys:
        if key in a:
            return a[key]
    if missing_is_error:
        raise ValueError(missing_field(a, keys))
    return default


def transform_with(sample: Sequence[Any], transformers: Sequence[Function | None] | None) -> Sequence[Any]:
    """`map_tuple` for one sample, giving a list.

    Args:
        sample: A tuple or a list.
        transformers: A function for each position; None leaves one as it is.
    """
    return list(MapTuple(*transformers).function()(sample)) if transformers else sample


def _require(sample: Any, kinds: type | tuple[type, ...], stage: str, wanted: str) -> None:
    if not isinstance(sample, kinds):
        place = "after" if wanted == "tuple" else "before"
        raise TypeError(f"{stage}() takes {wanted} samples, but got {type(sample).__name__}; put it {place} to_tuple()")


class Decode(SampleStage):
    """Decodes fields by extension. Images stay bytes unless an image spec says what to make of them.

    Args:
        *args: Image specs such as `"pil"` or `"torchrgb"`, and decoders such as `handle_extension` makes.
        handler: Decides about a sample that cannot be decoded.
        **kw: Those of `Decoder`.

    Examples:
        >>> list(fastshard.FluidWrapper([{"cls": b"7", "json": b"[1]"}]).decode())
        [{'cls': 7, 'json': [1]}]
    """

    def __init__(self, *args: Any, handler: Handler = reraise_exception, **kw: Any) -> None:
        self.decoder = Decoder(args, **kw)
        self.handler = handler
        self.runs_user_code = bool(kw.get("pre") or kw.get("post")) or not all(isinstance(arg, str) for arg in args)
        self.shown = args

    def function(self) -> Function:
        return self.decoder.decode


class Map(SampleStage):
    """Applies a function to each sample.

    Args:
        f: Takes a sample and returns one, or None to drop it. A dict keeps its `__key__`.
        handler: Decides about a sample for which `f` raises.

    Examples:
        >>> list(fastshard.FluidWrapper([1, 2]).map(str))
        ['1', '2']
    """

    runs_user_code = True

    def __init__(self, f: Function, handler: Handler = reraise_exception) -> None:
        check_callable("map", [f])
        self.f, self.handler, self.shown = f, handler, (f,)

    def function(self) -> Function:
        return keeping_key(self._transform if type(self.f).__module__.startswith("torchvision.") else self.f)

    def _transform(self, sample: Any) -> Any:
        try:
            return self.f(sample)
        except TypeError as error:
            if isinstance(sample, (tuple, dict)):
                add_note(error, "map() passes the whole sample. For one field use map_tuple() or map_dict().")
            raise


class MapDict(SampleStage):
    """Applies a function to each named field.

    Args:
        handler: Decides about a sample that lacks a field, or for which a function raises.
        **kw: The function for each field.

    Examples:
        >>> list(fastshard.FluidWrapper([{"txt": "a", "cls": 1}]).map_dict(txt=str.upper))
        [{'txt': 'A', 'cls': 1}]
    """

    runs_user_code = True

    def __init__(self, handler: Handler = reraise_exception, **kw: Function) -> None:
        check_callable("map_dict", list(kw.values()))
        self.functions: dict[Any, Function] = kw
        self.handler, self.shown = handler, (kw,)

    def function(self) -> Function:
        functions = list(self.functions.items())

        def apply(sample: dict[str, Any]) -> dict[str, Any]:
            if type(sample) is not dict:
                _require(sample, dict, "map_dict", "dict")
            sample = sample.copy()  # the original may be cached
            for field, function in functions:
                if field not in sample:
                    raise KeyError(missing_field(sample, [field]))
                sample[field] = function(sample[field])
            return sample

        return apply


class MapTuple(SampleStage):
    """Applies one function to each position of a tuple.

    Args:
        *args: The functions, in order. None leaves a position as it is.
        handler: Decides about a sample for which a function raises.

    Examples:
        >>> list(fastshard.FluidWrapper([("a", 1)]).map_tuple(str.upper, None))
        [('A', 1)]
    """

    runs_user_code = True

    def __init__(self, *args: Function | None, handler: Handler = reraise_exception) -> None:
        self.functions: dict[Any, Function] = {index: f for index, f in enumerate(args) if f is not None}
        check_callable("map_tuple", list(self.functions.values()))
        self.handler, self.shown = handler, args

    def function(self) -> Function:
        functions = list(self.functions.items())

        def apply(sample: Sequence[Any]) -> tuple[Any, ...]:
            if type(sample) is not tuple:
                _require(sample, (tuple, list), "map_tuple", "tuple")
            values = list(sample)
            for index, function in functions:
                if index < len(values):
                    values[index] = function(values[index])
            return tuple(values)

        return apply


class ToTuple(SampleStage):
    """Picks fields into a tuple.

    Args:
        *args: The fields, also as one string with spaces. Of alternatives joined by `;`, the first present is taken.
        handler: Decides about a sample that lacks a field.
        missing_is_error: False gives None for a missing field.
        none_is_error: Whether a value of None raises; by default as `missing_is_error`.

    Examples:
        >>> list(fastshard.FluidWrapper([{"png": "image", "cls": 1}]).to_tuple("jpg;png", "cls"))
        [('image', 1)]
    """

    def __init__(
        self,
        *args: FieldSpec,
        handler: Handler = reraise_exception,
        missing_is_error: bool = True,
        none_is_error: bool | None = None,
    ) -> None:
        specs = args[0].split() if len(args) == 1 and isinstance(args[0], str) else args
        self.fields = [alternatives(spec) for spec in specs]
        self.missing_is_error = missing_is_error
        self.none_is_error = missing_is_error if none_is_error is None else none_is_error
        self.handler, self.shown = handler, args

    def _pick(self, sample: Mapping[str, Any]) -> tuple[Any, ...]:
        _require(sample, Mapping, "to_tuple", "dict")
        values = tuple([getfirst(sample, names, None, self.missing_is_error) for names in self.fields])
        for names, value in zip(self.fields, values):
            if value is None and self.none_is_error:
                raise ValueError(
                    f"field {';'.join(names)!r} of {describe_sample(sample)} is None; pass none_is_error=False"
                )
        return values

    def function(self) -> Function:
        return first_present(self.fields, self._pick)


class Rename(SampleStage):
    """Renames fields.

    Args:
        handler: Decides about a sample that lacks a field.
        keep: False drops the other fields.
        **kw: The old name for each new one, or alternatives joined by `;`.

    Examples:
        >>> list(fastshard.FluidWrapper([{"png": 0, "cls": 1}]).rename(image="jpg;png"))
        [{'cls': 1, 'image': 0}]
    """

    def __init__(self, handler: Handler = reraise_exception, keep: bool = True, **kw: FieldSpec) -> None:
        self.sources = {name: alternatives(spec) for name, spec in kw.items()}
        self.replaced = {field for names in self.sources.values() for field in names}
        self.keep, self.handler, self.shown = keep, handler, (kw,)

    def function(self) -> Function:
        sources, replaced, keep = list(self.sources.items()), self.replaced, self.keep

        def apply(sample: dict[str, Any]) -> dict[str, Any]:
            result = {field: value for field, value in sample.items() if field not in replaced} if keep else {}
            for name, names in sources:
                result[name] = getfirst(sample, names)
            return result

        return apply


class Associate(SampleStage):
    """Adds fields that are looked up by each sample's key.

    Args:
        associator: A mapping or a function from a key to a dict of fields. A key that a mapping lacks adds none.
        **kw: Unused, as in webdataset.

    Examples:
        >>> list(fastshard.FluidWrapper([{"__key__": "a"}]).associate({"a": {"cls": 1}}))
        [{'__key__': 'a', 'cls': 1}]
    """

    def __init__(self, associator: Mapping[str, Any] | Callable[[str], Any], **kw: Any) -> None:
        self.associator = associator
        self.runs_user_code = callable(associator)

    def function(self) -> Function:
        table = self.associator
        lookup = table if callable(table) else lambda key: table.get(key, {})

        def apply(sample: dict[str, Any]) -> dict[str, Any]:
            sample.update(lookup(sample["__key__"]))
            return sample

        return apply
