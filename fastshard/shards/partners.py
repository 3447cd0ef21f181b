"""Tells which of the joined shards goes with a shard, by the numbers in their names."""

from __future__ import annotations

import re
from collections.abc import Sequence

from fastshard.storage.schemes import is_http

_NOT_ITS_NUMBER = re.compile(r"[-_]of[-_]\d+|\.t?bz2\b")


def _numbers(url: str) -> tuple[int, ...]:
    """From the last to the first."""
    path = _NOT_ITS_NUMBER.sub("", url.partition("?")[0] if is_http(url) else url)
    is_numbered = re.search("[0-9][^/]*$", path)  # a folder's number alone is no shard's
    return tuple(map(int, reversed(re.findall("[0-9]+", path)))) if is_numbered else ()


class Partners:
    """A shard's partner is the only one whose name ends in the same number or, of several, in the same numbers."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._by_ending: dict[tuple[int, ...], int | None] = {}
        for shard, numbers in enumerate(map(_numbers, urls)):
            for ending in (numbers[:length] for length in range(1, len(numbers) + 1)):
                self._by_ending[ending] = None if ending in self._by_ending else shard
        self._known: dict[object, int | None] = {}

    def of(self, url: object) -> int | None:
        if url not in self._known:
            numbers = _numbers(url) if isinstance(url, str) else ()
            found = (self._by_ending.get(numbers[:length]) for length in range(1, len(numbers) + 1))
            self._known[url] = next((shard for shard in found if shard is not None), None)
        return self._known[url]
