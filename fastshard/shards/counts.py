"""How many samples each shard holds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastshard.shards.grouping import ReadOptions
from fastshard.shards.scan import scan_shard


def shard_counts(urls: Sequence[str], options: ReadOptions, exact: bool = False) -> NDArray[np.int64]:
    """The number of rows in each shard's scan. With `exact`, counts that other tools declared are not trusted."""
    return np.array([len(scan_shard(url, options).rows) for url in urls], np.int64)


def quick_to_count(urls: Sequence[str], options: ReadOptions) -> bool:
    """Whether counting needs no long scan, by a rule that ignores the cache."""
    return len(urls) <= 64
