"""Tells apart what `select_files` and `rename_files` make of a dataset, by what they do and not by their code."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

from fastshard.errors import ShardError
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import can_reread
from fastshard.storage.files import local_path
from fastshard.storage.streams import is_stream
from fastshard.tar._parser import Parser
from fastshard.tar.members import members

_PROBED_MEMBERS = 512


def chosen_files(urls: Sequence[str], options: ReadOptions) -> str:
    """A digest of the names chosen among the first members of the first shard."""
    if options.takes_all:
        return "all"
    names = []
    archive: Any
    for url in filter(can_reread, urls[:1]):
        # A shard that cannot be read raises in its turn.
        with contextlib.suppress(OSError, ShardError), contextlib.ExitStack() as stack:
            if is_stream(url):
                archive = stack.enter_context(contextlib.closing(options.store.open_shard(url)))
            else:
                archive = stack.enter_context(open(local_path(url), "rb")).fileno()
            for member in itertools.islice(members(Parser(archive, url, False)), _PROBED_MEMBERS):
                names.append(options.chosen_name(member.name))
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]
