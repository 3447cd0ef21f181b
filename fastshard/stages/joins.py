"""The stage that adds the fields which other shards hold under the same key."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fastshard.cachefolder import cache_folder
from fastshard.shards._keys import dict_or_raise, keys_and_urls
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.joining import Joiner
from fastshard.shards.seekable import SeekableShards
from fastshard.stages.handlers import Handler, reraise_exception
from fastshard.stages.several import SeveralAtOnce, WrongResults
from fastshard.stages.stage import SampleStage
from fastshard.storage.kept import KeptFiles
from fastshard.storage.store import Store
from fastshard.storage.urls import Urls, expand_urls


class Join(SampleStage):
    """Adds to each sample the fields, as bytes, of the sample with its key in other shards. They replace its own.

    The other shards may be in any order. It is quickest if they are parallel, so that `captions-0017.tar` has the keys
    of `images-0017.tar`; then keys may also restart in each shard.

    Args:
        shards: Named as for `WebDataset`. Remote and compressed ones are copied into a cache when first needed.
        handler: Decides about a sample whose key is missing (a `KeyError`), ambiguous, or in a damaged shard.
        parallel: Looks only in the shard with the same number. By default, the first key that is missing there has all
            the shards indexed, and so fetches those that are remote and have no index.
        require_end: False accepts shards that lack tar's end marker or have an unusual run of zeros.
        cache_dir: The folder for the copies, which workers and ranks share; by default one in `~/.cache/fastshard`.
        cache_size: The bytes to keep there, or -1 for no limit. The least recently used copies go first.
        storage_options: Credentials and settings for remote shards.

    Examples:
        >>> dataset = fastshard.WebDataset("train-{000..007}.tar").join("train-{000..007}.tar").decode("pil")
    """

    def __init__(
        self,
        shards: Urls,
        handler: Handler = reraise_exception,
        *,
        parallel: bool = False,
        require_end: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: float = 8 << 30,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(handler):
            raise TypeError(f"join() takes the shards as one list or pattern, and then a handler, not {handler!r}")
        store = Store(storage_options, None, cache_size)
        self.urls = list(dict.fromkeys(expand_urls(shards, storage_options)))
        if not self.urls or "-" in self.urls:
            raise ValueError("join() needs at least one shard, and cannot read standard input")
        store.load_driver(self.urls[0])
        folder = cache_folder("joins") if cache_dir is None else os.path.join(os.path.expanduser(cache_dir), "joins")
        self.handler, self._parallel = handler, parallel
        self._options = ReadOptions(require_end=require_end, store=store)
        self._kept, self._token = KeptFiles(folder and os.path.abspath(folder), cache_size), os.urandom(16).hex()

    def _shards(self) -> SeekableShards:
        return SeekableShards(self.urls, self._options, self._kept, self._token)

    def __repr__(self) -> str:
        return f"join({self._shards()!r})"

    def for_epoch(self) -> SampleStage:
        return _Joining(Joiner(self._shards(), self._parallel), self.handler)

    def function(self) -> Callable[[Any], Any]:
        return self.for_epoch().function()

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return self.for_epoch().run(source)


class _Joining(SeveralAtOnce):
    unwrap = staticmethod(dict_or_raise)

    def __init__(self, joiner: Joiner, handler: Handler) -> None:
        self._joiner, self.handler = joiner, handler

    def apply(self, samples: list[Any]) -> list[Any]:
        if (names := keys_and_urls(samples)) is None:
            raise WrongResults("join() takes dicts with a '__key__'. Put it before to_tuple() and any batching.")
        return self._joiner.joined(samples, *names)
