"""The chainable form of each stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fastshard.stages import (
    batches,
    blocks,
    fields,
    filters,
    joins,
    patterns,
    several,
    shuffles,
    sized,
    subsets,
    watching,
)
from fastshard.stages.handlers import Handler, reraise_exception
from fastshard.storage.urls import Urls

Self = TypeVar("Self", bound="FluidInterface")


class FluidInterface:
    """The stages as methods of a dataset. Each returns a copy of the pipeline with one more stage.

    A method takes the arguments of the stage of its name: `dataset.map(f)` is `dataset.compose(fastshard.map(f))`.
    """

    def compose(self: Self, *args: Any) -> Self:
        raise NotImplementedError

    def shuffle(self: Self, size: int, **kw: Any) -> Self:
        """Shuffles through a reservoir, differently in each epoch.

        Args:
            size: The samples in the reservoir; 0 does nothing.
            **kw: Those of `fastshard.shuffle`.
        """
        return self.compose(shuffles.Shuffle(size, **kw)) if size >= 1 else self

    def decode(self: Self, *args: Any, handler: Handler = reraise_exception, **kw: Any) -> Self:
        """Decodes fields by extension: `decode("pil")`. Keywords are those of `Decoder`."""
        return self.compose(fields.Decode(*args, handler=handler, **kw))

    def map(self: Self, f: fields.Function, handler: Handler = reraise_exception) -> Self:
        """Applies `f` to each sample; None drops it."""
        return self.compose(fields.Map(f, handler))

    def map_batched(
        self: Self, f: Callable[[list[Any]], Sequence[Any]], size: int = 256, handler: Handler = reraise_exception
    ) -> Self:
        """Applies `f` to lists of up to `size` samples, and yields the results one by one."""
        return self.compose(several.MapBatched(f, size, handler))

    def map_dict(self: Self, handler: Handler = reraise_exception, **kw: fields.Function) -> Self:
        """Applies a function to each named field: `map_dict(jpg=augment)`."""
        return self.compose(fields.MapDict(handler, **kw))

    def map_tuple(self: Self, *args: fields.Function | None, handler: Handler = reraise_exception) -> Self:
        """Applies one function to each position: `map_tuple(augment, None)`."""
        return self.compose(fields.MapTuple(*args, handler=handler))

    def to_tuple(self: Self, *args: fields.FieldSpec, **kw: Any) -> Self:
        """Picks fields into a tuple: `to_tuple("jpg;png", "cls")`."""
        return self.compose(fields.ToTuple(*args, **kw))

    def rename(self: Self, **kw: Any) -> Self:
        """Renames fields: `rename(image="jpg;png")`."""
        return self.compose(fields.Rename(**kw))

    def associate(self: Self, associator: Any) -> Self:
        """Adds the fields that a mapping or a function gives for each key."""
        return self.compose(fields.Associate(associator))

    def select(self: Self, predicate: Callable[[Any], Any]) -> Self:
        """Keeps the samples for which `predicate` is true."""
        return self.compose(filters.Select(predicate))

    def subset(self: Self, keys: Any, column: str | None = None, **kw: Any) -> Self:
        """Reads only the samples with these keys: `subset(["0017", "0042"])`, `subset("kept.parquet", "key")`."""
        return self.compose(subsets.Subset(keys, column, **kw))

    def join(self: Self, shards: Urls, handler: Handler = reraise_exception, **kw: Any) -> Self:
        """Adds the fields that other shards hold under the same key: `join("captions-{000..007}.tar")`."""
        return self.compose(joins.Join(shards, handler, **kw))

    def slice(self: Self, *args: int | None) -> Self:
        """Applies `itertools.islice` in each worker."""
        return self.compose(filters.Slice(*args))

    def batched(
        self: Self,
        batchsize: int,
        collation_fn: Callable[[list[Any]], Any] | None = batches.default_collation_fn,
        partial: bool = True,
    ) -> Self:
        """Collates `batchsize` samples at a time. With `partial=False` a short last batch is dropped."""
        return self.compose(batches.Batched(batchsize, collation_fn, partial))

    def bucketed(
        self: Self, batchsize: int | Sequence[int] | Mapping[Any, int], key: Callable[[Any], Any], *args: Any, **kw: Any
    ) -> Self:
        """Batches samples that are alike: `bucketed(32, length_of, boundaries=[16, 64], collation_fn=pad)`."""
        return self.compose(batches.Bucketed(batchsize, key, *args, **kw))

    def blocks(self: Self, length: int, separator: int | Sequence[int] | None = None, **kw: Any) -> Self:
        """Joins token sequences end to end and cuts them into blocks of `length`. See `fastshard.blocks`."""
        return self.compose(blocks.Blocks(length, separator, **kw))

    def binned(self: Self, capacity: float, size: Callable[[Any], float], *args: Any, **kw: Any) -> Self:
        """Gives lists of whole samples whose sizes add up to at most `capacity`. See `fastshard.binned`."""
        return self.compose(sized.Binned(capacity, size, *args, **kw))

    def budgeted(self: Self, budget: float, size: Callable[[Any], float], *args: Any, **kw: Any) -> Self:
        """Makes padded batches of similar samples that fit a `budget`. See `fastshard.budgeted`."""
        return self.compose(sized.Budgeted(budget, size, *args, **kw))

    def unbatched(self: Self) -> Self:
        """Undoes batching."""
        return self.compose(batches.Unbatched())

    def listed(self: Self, batchsize: int, partial: bool = True) -> Self:
        """Groups samples into lists."""
        return self.compose(batches.listed(batchsize, partial))

    def unlisted(self: Self) -> Self:
        """Undoes `listed`."""
        return self.compose(batches.Unlisted())

    def detshuffle(self: Self, *args: Any, **kw: Any) -> Self:
        """Shuffles by a seed of its own, 0 by default, and the epoch."""
        return self.compose(shuffles.Detshuffle(*args, **kw))

    def rsample(self: Self, p: float = 0.5) -> Self:
        """Keeps each sample with probability `p`."""
        return self.compose(filters.Rsample(p))

    def mcached(self: Self) -> Self:
        """Keeps the first complete pass in memory, and replays it. The stage is `fastshard.Cached`."""
        return self.compose(filters.Cached())

    def rename_keys(self: Self, *args: Any, **kw: Any) -> Self:
        """Renames the fields that match patterns: `rename_keys(image="*.jpg")`."""
        return self.compose(patterns.RenameKeys(*args, **kw))

    def extract_keys(self: Self, *args: Any, **kw: Any) -> Self:
        """Picks the fields that match patterns into a tuple: `extract_keys("*.jpg;*.png", "cls")`."""
        return self.compose(patterns.ExtractKeys(*args, **kw))

    def xdecode(self: Self, *args: Any, **kw: Any) -> Self:
        """Decodes with functions of a stream: `xdecode(png=imread)`."""
        return self.compose(patterns.Xdecode(*args, **kw))

    def log_keys(self: Self, logfile: str | None = None) -> Self:
        """Appends a line for each sample to a file: its number, worker, rank and key.

        Args:
            logfile: The file's path. None logs nothing.
        """
        return self.compose(watching.log_keys(logfile))
