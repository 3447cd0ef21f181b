"""Finds what other shards hold under the keys of samples.

A key is looked for in its shard's partner first, and then in all the shards, unless their keys restart in each. The
partner is searched through a small table of its own, so parallel shards never need the catalog of all.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastshard.errors import ShardError, redacted
from fastshard.shards._keys import ShardKeys, all_dicts, located, merge
from fastshard.shards._samples import SampleReader
from fastshard.shards.attempts import Attempt, read_by_range, read_each
from fastshard.shards.fetch import MAX_OPEN, OpenShards
from fastshard.shards.indexfile import KEY_HASH
from fastshard.shards.partners import Partners
from fastshard.shards.scan import REFERENCE_COLUMNS, REMOTE, SHARD, STAMP
from fastshard.shards.seekable import SeekableShards
from fastshard.shards.threads import REMOTE_THREADS, in_threads

Sample = dict[str, Any]

_MOST_ROWS = 500_000  # in the partners' tables, once there are more than MAX_OPEN
_SAMPLES_FOR_A_RELOAD = 16  # with fewer, as under a random sampler, the catalog serves the partners too


class Joiner:
    """For one thread and one epoch. With `parallel`, only partners are searched."""

    def __init__(self, shards: SeekableShards, parallel: bool) -> None:
        self._shards, self._parallel, self._partners = shards, parallel, Partners(shards.urls)
        self._tables: dict[Any, ShardKeys | None] = {}  # by the URL of the samples
        self._loaded: set[Any] = set()
        self._allowance = _SAMPLES_FOR_A_RELOAD**2  # of reloads, in samples; once it is negative it stays so
        self._open = OpenShards(shards.urls, shards.options, shards.open)
        self._reader = SampleReader(self._open, SimpleNamespace(), None, read_ahead=False)
        weakref.finalize(self, self._open.close).atexit = False

    def joined(self, samples: list[Sample], keys: list[str], urls: list[Any]) -> list[Any]:
        """For each sample a copy with the fields added, or the error that tells why there is none."""
        results: list[Any] = [None] * len(samples)  # None until a key is found, and False if it is found twice
        if self._allowance >= 0:
            self._allowance += len(samples)
            if not self._tables.keys() >= (wanted := set(urls)):
                self._load(wanted)
            places, references = located(keys, urls, self._tables)
            merge(samples, places, self._read(references), results)
        elif own := [at for at, url in enumerate(urls) if self._partners.of(url) is not None]:
            self._search(samples, keys, results, own, [self._partners.of(urls[at]) or 0 for at in own])
        if all_dicts(results):
            return results
        lost = [at for at, url in enumerate(urls) if results[at] is None and self._may_be_elsewhere(url)]
        if lost and not self._shards.catalog.keys_restart:
            self._search(samples, keys, results, lost)
        return [result or self._fault(key, url, result is False) for result, key, url in zip(results, keys, urls)]

    def _may_be_elsewhere(self, url: Any) -> bool:
        return not self._parallel and self._partners.of(url) not in self._shards.damage

    def _load(self, urls: set[Any]) -> None:
        tables, new = self._tables, {url: self._partners.of(url) for url in urls - self._tables.keys()}
        tables.update(dict.fromkeys(new))
        partners = {url: shard for url, shard in new.items() if shard is not None}
        for (url, shard), scan in zip(partners.items(), self._shards.scans(list(partners.values()))):
            tables[url] = None if scan.error else ShardKeys(scan.table[:, KEY_HASH], scan.references(shard))
        self._allowance -= _SAMPLES_FOR_A_RELOAD * len(self._loaded.intersection(partners))
        self._loaded.update(partners)
        rows = sum(len(table) for table in tables.values() if table)
        for url in [url for url in tables if url not in urls]:
            if len(tables) <= MAX_OPEN or rows <= _MOST_ROWS:
                break
            rows -= len(tables.pop(url) or ())

    def _search(
        self, samples: list[Sample], keys: list[str], results: list[Any], which: list[int], shards: Any = None
    ) -> None:
        catalog = self._shards.catalog
        found, positions = catalog.matches([keys[at] for at in which], shards)
        places, references = np.array(which)[found], catalog.references(positions)
        # Samples from all over more shards than the cache holds would each cost a download.
        ranged = (references[:, STAMP] == REMOTE) & (catalog.has_remote and not self._shards.copies_fit)
        merge(samples, places[~ranged].tolist(), self._read(references[~ranged].tobytes()), results)
        if ranged.any():
            read = functools.partial(read_by_range, self._shards.urls, self._shards.options)
            fetched = in_threads(read, references[ranged], REMOTE_THREADS)
            merge(samples, places[ranged].tolist(), list(fetched), results)

    def _read(self, references: bytes) -> list[Attempt]:
        shards: Sequence[int] = memoryview(references).cast("q")[SHARD::REFERENCE_COLUMNS]
        self._shards.fetch_ahead(set(shards))
        found = read_each(self._reader, references)
        if not all_dicts(found):
            for shard in {shard for shard, attempt in zip(shards, found) if isinstance(attempt, ShardError)}:
                self._shards.discard(shard)
        return found

    def _fault(self, key: str, url: Any, is_repeated: bool) -> Exception:
        shards, partner = self._shards, self._partners.of(url)
        sample = f"sample {key!r}" + ("" if url is None else f" of {redacted(url)}")
        if is_repeated:
            return ValueError(f"join() finds {sample} more than once in {shards!r}. Give each sample its own key.")
        if partner in shards.damage:
            return shards.damage[partner]
        by_number = self._parallel or shards.catalog.keys_restart
        if by_number and partner is None:
            why = "parallel=True was passed" if self._parallel else "the same keys are in several of them"
            return ValueError(
                f"join() cannot tell which of {shards!r} goes with {sample}: {why}, and not exactly one has that "
                "shard's number. End the names of shards that belong together in the same number."
            )
        where = redacted(shards.urls[partner]) if by_number and partner is not None else repr(shards)
        damaged = None if by_number else min(shards.damage, default=None)
        damage = "" if damaged is None else f" Not all could be read: {shards.damage[damaged]}"
        return KeyError(
            f"join() finds nothing for {sample} in {where}.{damage} To leave such samples out, pass "
            "handler=fastshard.ignore_and_continue to join(), or take a subset() first."
        )
