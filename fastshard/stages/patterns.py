"""Stages that choose fields by shell-style patterns."""

from __future__ import annotations

import functools
import io
import posixpath
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from typing import IO, Any

from fastshard.codecs import default_decoder
from fastshard.stages.fields import FieldSpec, Function, alternatives, describe_sample, missing_field
from fastshard.stages.stage import SampleStage


@functools.lru_cache(4096)
def _matches(field: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(field, pattern) or fnmatch(f".{field}", pattern) for pattern in patterns)


def _base(field: str) -> str:
    return posixpath.basename(field).lower()


class ExtractKeys(SampleStage):
    """Picks fields by shell patterns into a tuple: `extract_keys("*.jpg;*.png", "cls")`.

    Args:
        *patterns: One for each position, or alternatives joined by `;`.
        duplicate_is_error: False takes the first of several fields that match.
        ignore_missing: Leaves out a position for which none matches.
    """

    def __init__(self, *patterns: FieldSpec, duplicate_is_error: bool = True, ignore_missing: bool = False) -> None:
        self.patterns = [alternatives(pattern) for pattern in patterns]
        self.duplicate_is_error, self.ignore_missing, self.shown = duplicate_is_error, ignore_missing, patterns

    def function(self) -> Function:
        def apply(sample: dict[str, Any]) -> tuple[Any, ...]:
            values = []
            for patterns in self.patterns:
                found = [field for field in sample if _matches(field, patterns)]
                if not found and not self.ignore_missing:
                    raise ValueError(missing_field(sample, patterns))
                if len(found) > 1 and self.duplicate_is_error:
                    raise ValueError(
                        f"{';'.join(patterns)!r} must match one field of {describe_sample(sample)}, "
                        f"but matches {len(found)} of {list(sample)}"
                    )
                values += [sample[field] for field in found[:1]]
            return tuple(values)

        return apply


class RenameKeys(SampleStage):
    """Renames fields by shell patterns: `rename_keys(image="*.jpg")`. The last matching pattern wins.

    Args:
        *args: Pairs of a new name and a pattern.
        keep_unselected: Keeps the fields that match no pattern.
        must_match: Raises if a pattern matches no field.
        duplicate_is_error: False takes the first of several fields that would get one name.
        **kw: The pattern for each new name.
    """

    def __init__(
        self,
        *args: tuple[str, str],
        keep_unselected: bool = False,
        must_match: bool = True,
        duplicate_is_error: bool = True,
        **kw: str,
    ) -> None:
        self.renamings = [*args, *kw.items()][::-1]
        self.keep_unselected, self.must_match, self.duplicate_is_error = keep_unselected, must_match, duplicate_is_error
        self.shown = (*args, kw)

    def function(self) -> Function:
        patterns = {pattern for _, pattern in self.renamings}

        @functools.lru_cache(4096)
        def renaming(field: str) -> tuple[str, str] | None:
            return next((entry for entry in self.renamings if fnmatch(_base(field), entry[1])), None)

        def apply(sample: dict[str, Any]) -> dict[str, Any]:
            result: dict[str, Any] = {}
            unmatched = set(patterns)
            for field, value in sample.items():
                if (entry := renaming(field)) is not None:
                    unmatched.discard(entry[1])
                    if entry[0] in result and self.duplicate_is_error:
                        raise ValueError(f"{entry[1]!r} matches several of {list(sample)} in {describe_sample(sample)}")
                    result.setdefault(entry[0], value)
                elif self.keep_unselected:
                    result[field] = value
            if unmatched and self.must_match:
                raise ValueError(missing_field(sample, sorted(unmatched)))
            return result

        return apply


def _decode_as(extension: str, stream: IO[bytes]) -> Any:
    return default_decoder.decode1(extension, stream.read())


StreamDecoders = Sequence[tuple[str, Callable[[Any], Any] | bool]]
_DEFAULTS: StreamDecoders = [(f"*.{name}", functools.partial(_decode_as, name)) for name in ("bin", "txt", "pyd")]


class Xdecode(SampleStage):
    """Decodes with functions of a stream, chosen by shell patterns: `xdecode(png=imread)`.

    Args:
        *args: Pairs of a pattern and a function, or False to keep the bytes. The last that matches wins.
        must_decode: Raises for a field that nothing matches.
        defaults: The pairs to fall back on: by default for `bin`, `txt` and `pyd`.
        **kw: The function for each extension.
    """

    runs_user_code = True

    def __init__(self, *args: Any, must_decode: bool = True, defaults: StreamDecoders = _DEFAULTS, **kw: Any) -> None:
        self.decoders = [*defaults, *args, *((f"*.{extension}", decoder) for extension, decoder in kw.items())][::-1]
        self.must_decode, self.shown = must_decode, (*args, kw)

    def function(self) -> Function:
        @functools.lru_cache(4096)
        def decoder_for(field: str) -> Any:
            if field.startswith("__"):
                return False
            return next((decoder for pattern, decoder in self.decoders if _matches(_base(field), (pattern,))), None)

        def apply(sample: dict[str, Any]) -> dict[str, Any]:
            result = sample.copy()
            for field, data in sample.items():
                if decoder := decoder_for(field):
                    result[field] = decoder(io.BytesIO(data) if isinstance(data, bytes) else data)
                elif decoder is None and self.must_decode:
                    raise ValueError(
                        f"no decoder for {field!r} of {describe_sample(sample)}; or pass must_decode=False"
                    )
            return result

        return apply
