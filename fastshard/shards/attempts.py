"""Reads samples by reference, and puts each error in the place of its sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.shards._samples import SampleReader
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import read_indexed

Attempt = dict[str, Any] | Exception


def read_each(reader: SampleReader, references: bytes) -> list[Attempt]:
    found: list[Attempt] = []
    reader.start(references)
    while True:
        try:
            found += reader  # which keeps what came before an error
            return found
        except Exception as error:
            found.append(error)


def read_by_range(urls: Sequence[str], options: ReadOptions, reference: NDArray[np.int64]) -> Attempt:
    shard, offset, length, _, _, checksum = reference.tolist()
    try:
        return read_indexed(urls[shard], offset, length, checksum, options)
    except Exception as error:
        return error
