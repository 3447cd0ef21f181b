"""Says why a subset is empty."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fastshard.errors import redacted
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import can_reread, open_samples

_TRIED_SHARDS = 4


def no_match(urls: Sequence[str], options: ReadOptions) -> str:
    """Shows a key of the shards beside those given, since they mostly differ by a folder, an extension or zeros."""
    given = [
        f"the {keys} given, such as {keys.example!r}" if keys.count else "an empty list" for keys in options.subsets
    ]
    shown = ""
    for url in filter(can_reread, urls[:_TRIED_SHARDS]):
        for sample in itertools.islice(open_samples(url, options.without_subsets, ahead=0), 1):
            shown = f" A key in {redacted(url)} is {sample['__key__']!r}." if isinstance(sample, dict) else ""
        if shown:
            break
    return (
        f"the subset is empty: no sample's key is in {' and also in '.join(given)}.{shown} A key is a file's path in "
        "the shard, without its extensions. Pass empty_check=False to allow an empty dataset."
    )
