"""The steps from shard names to samples, for pipelines that are built by hand."""

from __future__ import annotations

import contextlib
import itertools
import operator
import tarfile
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import IO, Any

from fastshard.errors import nothing_gets_through
from fastshard.shards._samples import split_name
from fastshard.shards._streaming import SeenKeys, as_shard_error, member_runs, not_adjacent
from fastshard.shards.grouping import ReadOptions, ScatteredError, duplicate_field
from fastshard.shards.lookahead import Census, held_back
from fastshard.stages.handlers import (
    DRAWS_PER_PASS,
    HOPELESS_PASSES,
    Handler,
    Losses,
    refuse_if_blocked,
    reraise_exception,
)
from fastshard.stages.reading import samples_of_shards
from fastshard.stages.stage import BuiltIn
from fastshard.storage.store import Store
from fastshard.storage.streams import decompressed, gopen
from fastshard.tar._parser import Parser

Sample = dict[str, Any]


def base_plus_ext(path: str) -> tuple[str, str] | tuple[None, None]:
    """Splits a member's name at the first dot of its file name.

    >>> base_plus_ext("cats/01.seg.png")
    ('cats/01', 'seg.png')
    """
    return split_name(path) or (None, None)


def valid_sample(sample: Any) -> bool:
    return isinstance(sample, dict) and bool(sample) and not sample.get("__bad__", False)


def _entries(data: Iterable[Any], losses: Losses) -> Iterator[Sample]:
    """Yields `{"url": ...}` entries, and raises when an endless list has long given nothing."""
    seen = set()
    for opened, entry in enumerate(data, 1):
        entry = entry if isinstance(entry, dict) else {"url": entry}
        seen.add(entry["url"])
        if opened > HOPELESS_PASSES * DRAWS_PER_PASS * len(seen):
            if not losses.passed:
                raise nothing_gets_through(losses.trace.last_error) from losses.trace.last_error
            refuse_if_blocked(losses.trace)
        yield entry


def url_opener(data: Iterable[Sample], handler: Handler = reraise_exception, **kw: Any) -> Iterator[Sample]:
    """Adds an open `stream` to each `{"url": ...}`."""
    losses = Losses(handler)
    for entry in _entries(data, losses):
        try:
            stream = gopen(entry["url"], **kw)
        except Exception as error:
            if losses.survive(error):
                continue
            return
        losses.passed = True
        yield {**entry, "stream": stream}


def _runs(stream: IO[bytes], url: str, options: ReadOptions) -> Iterator[Any]:
    with as_shard_error(url):
        parser = Parser(decompressed(stream), url, options.require_end)
    yield from member_runs(parser, options)


def tar_file_expander(
    data: Iterable[Sample],
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
    eof_value: Any = None,
    *,
    require_end: bool = True,
) -> Iterator[Sample]:
    """Yields `{"fname", "data", "__url__"}` for each file in each `stream`, which it then closes."""
    losses, options = Losses(handler), ReadOptions(select_files, rename_files, require_end)
    for entry in data:
        with contextlib.closing(entry["stream"]) as stream:
            for _, _, files in losses.surviving(_runs(stream, str(entry["url"]), options)):
                for name, _, content in files:
                    yield {"fname": name, "data": content, "__url__": entry["url"]}
        if losses.stopped:
            return
        if eof_value is not None:
            yield eof_value


def tar_file_iterator(fileobj: IO[bytes], skip_meta: Any = None, *args: Any, **kw: Any) -> Iterator[Sample]:
    """`tar_file_expander` for one stream."""
    return tar_file_expander([{"url": getattr(fileobj, "name", "the stream"), "stream": fileobj}], *args, **kw)


def group_by_keys(
    data: Iterable[Sample],
    keys: Callable[[str], tuple[Any, Any]] = base_plus_ext,
    lcase: bool = True,
    suffixes: Container[str] | None = None,
    handler: Handler = reraise_exception,
) -> Iterator[Sample]:
    """Joins adjacent files with one key, from one shard, into a sample. A split key loses the rest of its shard."""

    def named() -> Iterator[tuple[Any, str, Sample]]:
        for file in data:
            key, field = keys(file["fname"]) if file else (None, "")
            if key is not None or not file:  # an empty entry marks a shard's end
                yield key, field.lower() if lcase else field, file

    def grouped() -> Iterator[Sample | Exception]:
        for url, entries in itertools.groupby(named(), lambda entry: entry[2].get("__url__")):
            runs = itertools.groupby(entries, operator.itemgetter(0))
            yield from _whole_samples(url, ((key, *joined(url, key, run)) for key, run in runs if key is not None))

    def joined(url: Any, key: Any, run: Iterable[tuple[Any, str, Sample]]) -> tuple[Any, tuple[str, ...]]:
        sample, fields = {"__key__": key, "__url__": url}, []
        for _, field, file in run:
            fields.append(field)
            if field in sample:
                return duplicate_field(url, 0, str(key), field), tuple(fields)
            if suffixes is None or field in suffixes:
                sample[field] = file["data"]
        return sample, tuple(fields)

    return Losses(handler).surviving(grouped(), upstream=True)


def _whole_samples(url: Any, runs: Iterator[tuple[Any, Any, tuple[str, ...]]]) -> Iterator[Sample | Exception]:
    """Takes each run's key, sample and fields. An endless list can give one shard twice running."""
    offset = 0

    def samples(runs: Iterator[Any], census: Census) -> Iterator[Any]:
        nonlocal offset
        for key, sample, fields in runs:
            if (key, fields) == start:
                seen = SeenKeys()
            if seen.is_split(key, fields):
                raise not_adjacent(url, 0, key)
            census.note(key, len(fields))
            contents = sample.values() if type(sample) is dict else ()
            offset += tarfile.BLOCKSIZE * len(fields) + sum([len(one) for one in contents if type(one) is bytes])
            yield sample

    first = next(runs, None)
    start = first and first[::2]
    while first is not None:
        try:
            yield from held_back(samples(itertools.chain([first], runs), census := Census()), lambda: offset, census)
        except ScatteredError as error:
            yield error
        first = next((run for run in runs if run[::2] == start), None)


class TarfileToSamples(BuiltIn):
    """The stage that reads the samples of each `{"url": ...}`, as `WebDataset` would.

    Args:
        handler: Decides about a missing or damaged shard.
        select_files: Takes a member's name, after `rename_files`, and says whether to read it.
        rename_files: Takes a member's name and returns the name to group it by.
        require_end: False accepts shards that lack tar's end marker or have an unusual run of zeros.
        cache_dir: A folder that keeps remote shards for later epochs and jobs.
        cache_size: The most bytes to keep there, or -1 for no limit.
        storage_options: Credentials and settings for remote shards.

    Examples:
        >>> shards = fastshard.SimpleShardList("train-{000..007}.tar")
        >>> dataset = fastshard.DataPipeline(shards, fastshard.split_by_worker, fastshard.tarfile_to_samples())
    """

    def __init__(
        self,
        handler: Handler = reraise_exception,
        select_files: Callable[[str], bool] | None = None,
        rename_files: Callable[[str], str] | None = None,
        *,
        require_end: bool = True,
        cache_dir: str | None = None,
        cache_size: float = -1,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        store = Store(storage_options, cache_dir, cache_size)
        self.handler, self.options = handler, ReadOptions(select_files, rename_files, require_end, store)

    def run(self, source: Iterable[Any]) -> Iterator[Sample]:
        losses = Losses(self.handler)
        return samples_of_shards((str(entry["url"]) for entry in _entries(source, losses)), self.options, losses)


def tarfile_samples(src: Iterable[Sample], *args: Any, **kw: Any) -> Iterator[Sample]:
    """`tarfile_to_samples` as a plain function of the shard list.

    Args:
        src: The `{"url": ...}` entries.
        *args: Those of `tarfile_to_samples`.
        **kw: Those of `tarfile_to_samples`.
    """
    return TarfileToSamples(*args, **kw).run(src)
