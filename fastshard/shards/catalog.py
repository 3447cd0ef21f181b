"""One table of all the samples in a list of shards, in a file that every worker maps."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import redacted
from fastshard.shards._keys import HashIndex, directory_of, hashes_of
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.indexfile import INDEX_LENGTH, IRREGULAR, KEY_HASH
from fastshard.shards.mapped import MappedWords, mapped_after
from fastshard.shards.scan import COPIED, REMOTE, Scan, references, scan_shard
from fastshard.shards.sidecars import stream_index
from fastshard.shards.threads import scanned_ahead
from fastshard.storage.streams import is_stream

Integers = NDArray[np.int64]


class Catalog:
    """The file holds (offset, length, checksum) for each sample; the sorted hashes of the keys, their positions and
    their directory; each shard's first position, and the total; the shards' stamps; `keys_restart`; and the number of
    shards.
    """

    def __init__(self, mapped: MappedWords) -> None:
        self.mapped, words = mapped, mapped.words
        shards, self.keys_restart = int(words[-1]), bool(words[-2])
        words, self._starts, self._stamps = np.split(words[:-2], [-2 * shards - 1, len(words) - 2 - shards])
        self.has_remote = bool((self._stamps == REMOTE).any())
        rows, hashes, self._positions, directory = np.split(words, len(self) * np.array([3, 4, 5]))
        self._rows, self._index = rows.reshape(-1, 3), HashIndex(hashes, directory)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (self.mapped,)

    def references(self, positions: Integers) -> Integers:
        shards, rows = self._starts.searchsorted(positions, "right") - 1, self._rows[positions]
        return references(shards, rows, self._stamps[shards], False, rows[:, 2])

    def candidates(self, key: str) -> Integers:
        """The positions whose keys have the same hash as `key`."""
        return np.sort(self.matches([key])[1])

    def matches(self, keys: list[str], shards: Sequence[int] | None = None) -> tuple[Integers, Integers]:
        """Each pair of a place in `keys` and a position with that hash: anywhere, or in the shard given for the key."""
        starts, stops = self._index.runs(hashes_of(keys))
        counts = stops - starts
        places = np.arange(len(keys)).repeat(counts)
        positions = self._positions[np.arange(len(places)) + (stops - counts.cumsum())[places]]
        if shards is None:
            return places, positions
        own = np.array(shards, np.int64)[places]
        inside = (self._starts[own] <= positions) & (positions < self._starts[own + 1])
        return places[inside], positions[inside]


def _keys_restart(hashes: Integers, positions: Integers, starts: Integers) -> bool:
    """Whether at least half of the shards consist mostly of keys that other samples have too."""
    pairs = np.flatnonzero(hashes[1:] == hashes[:-1])
    if not len(pairs):
        return False
    recurs = np.zeros(len(hashes), bool)
    recurs[positions[pairs]] = recurs[positions[pairs + 1]] = True
    shares = [shard.mean() for shard in np.split(recurs, starts[1:-1]) if len(shard)]
    return len(shares) > 1 and 2 * sum(share > 0.5 for share in shares) >= len(shares)


def catalog_of(scans: Iterable[Scan]) -> Catalog:
    sizes, stamps, gathered = [0], [], bytearray()
    with tempfile.TemporaryFile() as file:
        for scan in scans:
            rows = np.empty((len(scan.rows), 3), np.int64)
            rows[:, :2], rows[:, 2] = scan.rows, scan.checksums
            file.write(rows.tobytes())
            gathered += scan.table[:, KEY_HASH].tobytes()
            sizes.append(len(rows))
            stamps.append(scan.stamp)
        hashes, starts = np.frombuffer(gathered, np.int64), np.cumsum(sizes, dtype=np.int64)
        positions = hashes.argsort().astype(np.int64, copy=False)
        hashes.sort()
        ending = np.array([*stamps, _keys_restart(hashes, positions, starts), len(stamps)], np.int64)
        return Catalog(mapped_after(file, hashes, positions, directory_of(hashes), starts, ending))


def indexed_scan(url: str, options: ReadOptions) -> Scan | None:
    """A stream's index, if it has one. The stamp says whether ranges reach its samples, or only a copy does."""
    header, table = stream_index(url, options)
    if header is None or table is None:
        return None
    seeks = not header.compressed and not (table[:, INDEX_LENGTH] == IRREGULAR).any()
    return Scan(table, REMOTE if seeks else COPIED).within(options)


def _seekable_scan(options: ReadOptions, url: str) -> Scan:
    if is_stream(url):
        if (indexed := indexed_scan(url, options)) is None or indexed.stamp != REMOTE:
            raise ValueError(
                f"random access cannot reach into {redacted(url)}. A shard must be uncompressed, and a remote one "
                "needs an index ('fastshard index'), adjacent members, no links, and no select_files or rename_files."
            )
        return indexed
    return scan_shard(url, options)


def build_catalog(urls: Sequence[str], options: ReadOptions, handler: Callable[[Exception], bool]) -> Catalog:
    """Of shards that can be read by offset. `handler` says whether to go on after damage, which is left out."""

    def sound_scans() -> Iterator[Scan]:
        for scan in scanned_ahead(functools.partial(_seekable_scan, options), urls):
            go_on = scan.first_damage is None or handler(scan.first_damage)
            if not go_on:
                yield Scan(scan.table[: scan.damaged_rows[0]], scan.stamp)
                return
            yield Scan(np.delete(scan.table, scan.damaged_rows, 0), scan.stamp) if scan.damaged else scan

    return catalog_of(sound_scans())
