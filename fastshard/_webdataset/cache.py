"""The names of `webdataset.cache`."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from fastshard.stages.tars import TarfileToSamples

__all__ = [
    "cached_tarfile_samples",
    "cached_tarfile_to_samples",
    "default_cache_dir",
]

default_cache_dir = os.environ.get("WDS_CACHE", "./_cache")


def cached_tarfile_to_samples(
    *args: Any,
    cache_dir: str | None = None,
    verbose: bool = False,
    url_to_name: Any = None,
    always: bool = False,
    **kw: Any,
) -> TarfileToSamples:
    """`tarfile_to_samples`, keeping remote shards on the local disk.

    Args:
        *args: Those of `tarfile_to_samples`.
        cache_dir: The folder; by default `$WDS_CACHE`, else `./_cache`.
        verbose: Unused.
        url_to_name: Unused.
        always: Unused.
        **kw: Those of `tarfile_to_samples`.
    """
    return TarfileToSamples(*args, cache_dir=cache_dir or default_cache_dir, **kw)


def cached_tarfile_samples(src: Iterable[Any], *args: Any, **kw: Any) -> Iterator[Any]:
    """`cached_tarfile_to_samples` as a plain function of the shard list."""
    return cached_tarfile_to_samples(*args, **kw)(src)
