"""A map-style dataset over tar shards."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from torch.utils.data import Dataset

from fastshard.datasets.lost import Lost
from fastshard.errors import add_note, redacted
from fastshard.shards._samples import SampleReader
from fastshard.shards.attempts import Attempt, read_by_range, read_each
from fastshard.shards.catalog import Integers, build_catalog
from fastshard.shards.fetch import OpenShards
from fastshard.shards.fingerprint import fingerprint_as_read
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.no_match import no_match
from fastshard.shards.scan import REMOTE, STAMP
from fastshard.shards.threads import REMOTE_THREADS, in_threads
from fastshard.stages.fields import describe_sample
from fastshard.stages.fluent import FluidInterface
from fastshard.stages.handlers import Deferred, Handler, reraise_exception
from fastshard.stages.images import Fusion
from fastshard.stages.several import WrongResults
from fastshard.stages.stage import SampleStage, name_of
from fastshard.stages.subsets import Subset
from fastshard.stages.trace import Trace, current_trace, must_fuse_itself
from fastshard.storage.store import Store
from fastshard.storage.urls import Urls, expand_urls
from fastshard.vision.overrides import Fusing

Self = TypeVar("Self", bound="ShardDataset")
Index = SupportsIndex | str
Steps = list[tuple[SampleStage, Callable[[Any], Any]]]
_ONE_EACH = "a ShardDataset has exactly one sample at each position"


class _PerThread(threading.local):
    """What a thread keeps between batches. A copy starts empty."""

    def __init__(self) -> None:
        self.fusing = Fusing()
        self.steps: dict[bool, Steps] = {}
        self.reading: tuple[OpenShards, SampleReader] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _PerThread, ()


class ShardDataset(Dataset[Any], FluidInterface):
    """The samples of uncompressed shards, local or indexed, by position or by key, for any sampler.

    Positions follow the order of an unshuffled `WebDataset`. It takes the stages that turn one sample into one sample,
    and `subset`. Only our `DataLoader` can leave out a sample, for a handler or for a `map` that returns None.

    Args:
        urls: The shards, named as for `WebDataset`.
        handler: Decides about a missing or damaged shard when the dataset is built, and later about a sample that
            cannot be read. The default raises.
        select_files: Takes a member's name, after `rename_files`, and says whether to read it.
        rename_files: Takes a member's name and returns the name to group it by.
        require_end: False accepts shards that lack tar's end marker or have an unusual run of zeros.
        empty_check: Raises if the shards hold no sample.
        storage_options: Credentials and settings for remote shards.

    Examples:
        >>> dataset = fastshard.ShardDataset("train-{000..007}.tar").decode("pil").to_tuple("jpg", "cls")
        >>> image, label = dataset[-1]
    """

    def __init__(
        self,
        urls: Urls,
        *,
        handler: Handler = reraise_exception,
        select_files: Callable[[str], bool] | None = None,
        rename_files: Callable[[str], str] | None = None,
        require_end: bool = True,
        empty_check: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.urls = list(expand_urls(urls, storage_options))
        self.stages: list[SampleStage] = []
        self._options = ReadOptions(select_files, rename_files, require_end, Store(storage_options))
        self._handler, self._empty_check, self._local = handler, empty_check, _PerThread()
        self._index()

    def _index(self) -> None:
        self._catalog = build_catalog(self.urls, self._options, self._handler)
        if self._empty_check and not len(self._catalog):
            if self._options.subsets:
                raise ValueError(no_match(self.urls, self._options))
            raise ValueError(
                f"no samples found in {self!r}. A sample's files are named key.extension. "
                "Pass empty_check=False to allow an empty dataset."
            )

    def compose(self: Self, *args: Any) -> Self:
        """A copy with more stages. It shares the index, unless it takes a subset.

        Args:
            *args: Stages that turn one sample into one sample, and subsets.
        """
        subsets = [stage.keys for stage in args if type(stage) is Subset]
        stages = [stage for stage in args if type(stage) is not Subset]
        for stage in stages:
            if not isinstance(stage, SampleStage):
                raise TypeError(
                    f"{name_of(stage)} works on a stream, but {_ONE_EACH}. Shuffle and batch with the DataLoader, "
                    "select with subset(), or use WebDataset."
                )
        result = copy.copy(self)
        result.stages, result._local = [*self.stages, *stages], _PerThread()
        if subsets:
            result._options = dataclasses.replace(self._options, subsets=(*self._options.subsets, *subsets))
            vars(result).pop("fingerprint", None)
            result._index()
        return result

    def __len__(self) -> int:
        return len(self._catalog)

    def __getitem__(self, index: Index) -> Any:
        return self._get([index])[0]

    def __getitems__(self, indices: Iterable[Index]) -> list[Any]:
        if type(self).__getitem__ is not ShardDataset.__getitem__:
            return [self[index] for index in indices]
        return self._get(indices)

    def __iter__(self) -> Iterator[Any]:
        # Python's own fallback would take a stage's IndexError for the end.
        return (self[position] for position in range(len(self)))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._matches(key))

    def __repr__(self) -> str:
        first = redacted(self.urls[0]) if self.urls else ""
        more = f" and {len(self.urls) - 1} more" if len(self.urls) > 1 else ""
        subsets = "".join(f".subset({keys})" for keys in self._options.subsets)
        return f"{type(self).__name__}({first!r}{more}){subsets}"

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint_as_read(self.urls, self._options)

    def position(self, key: str) -> int:
        """The position of a sample.

        Args:
            key: Its `__key__`, which exactly one sample must have.
        """
        matches = self._matches(key)
        if not matches:
            raise KeyError(f"no sample in {self!r} has the key {key!r}; a key is a file's path without its extensions")
        if len(matches) > 1:
            raise KeyError(f"{len(matches)} samples have the key {key!r}; ask by position, such as {matches[:8]}")
        return matches[0]

    def _matches(self, key: str) -> list[int]:
        candidates = self._catalog.candidates(key)
        found = zip(candidates.tolist(), self._read(candidates))
        # One that cannot be read raises when it is fetched.
        return [place for place, read in found if isinstance(read, Exception) or read["__key__"] == key]

    def _positions(self, indices: Iterable[Index]) -> Integers:
        count, positions = len(self._catalog), []
        for index in indices:
            try:
                position = self.position(index) if isinstance(index, str) else operator.index(index)
            except TypeError:
                raise TypeError(
                    f"a ShardDataset takes a position or a key, not {index!r}. For a part of it, use Subset."
                ) from None
            if not -count <= position < count:
                raise IndexError(f"position {position} is out of range for a dataset of {count} samples")
            positions.append(position % count)
        return np.array(positions, np.int64)

    def _read(self, positions: Integers) -> list[Attempt]:
        references = self._catalog.references(positions)
        if not self._catalog.has_remote:
            return self._read_local(references)
        return list(in_threads(self._read_anywhere, references, REMOTE_THREADS))

    def _read_anywhere(self, reference: Integers) -> Attempt:
        if reference[STAMP] != REMOTE:
            return self._read_local(reference)[0]
        return read_by_range(self.urls, self._options, reference)

    def _read_local(self, references: Integers) -> list[Attempt]:
        if self._local.reading is None:
            shards = OpenShards(self.urls, self._options)
            self._local.reading = shards, SampleReader(shards, Trace(), None, read_ahead=False)
        shards, reader = self._local.reading
        try:
            return read_each(reader, references.tobytes())
        finally:
            shards.close()

    def attempts(self, indices: Iterable[Index]) -> list[Any]:
        """The samples, with a `Lost` for each that a loader may leave out."""
        local, fuse = self._local, current_trace().enclosure.fuse
        if fuse not in local.steps:
            stages = Fusion(self.stages).rewritten() if fuse else self.stages
            pairs = zip(self.stages, stages)
            local.steps[fuse] = [(written, stage.function()) for written, stage in pairs if stage is not None]
        with local.fusing if self.stages and must_fuse_itself() else contextlib.nullcontext():
            return [
                _lost(read, self._handler) if isinstance(read, Exception) else _through(local.steps[fuse], read)
                for read in self._read(self._positions(indices))
            ]

    def _get(self, indices: Iterable[Index]) -> list[Any]:
        samples = self.attempts(indices)
        for sample in samples:
            if type(sample) is Lost:
                raise sample.carried()
        return samples

    def describe(self) -> list[str]:
        """Lines for the loader's `explain`."""
        return [repr(self), f"    {len(self):,} samples, read by position", *map(repr, self.stages)]


def _lost(error: Exception, handler: Handler) -> Lost:
    if handler is reraise_exception or isinstance(error, WrongResults):
        raise error
    return Lost(error, handler)


def _through(steps: Steps, sample: Any) -> Any:
    origin = {"__key__": sample["__key__"], "__url__": sample["__url__"]}
    try:
        for stage, apply in steps:
            if (sample := apply(sample)) is None:
                return Lost(ValueError(f"{stage!r} returned None, which would drop {describe_sample(origin)}."), None)
        return sample
    except Exception as raised:
        error, handler = (raised.error, raised.handler) if isinstance(raised, Deferred) else (raised, stage.handler)
    add_note(error, f"It was raised on {describe_sample(origin)}.")
    return _lost(error, handler)
