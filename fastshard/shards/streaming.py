"""Groups the members of a tar stream, which cannot go back, into samples."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from fastshard.errors import ShardError
from fastshard.shards._samples import split_name
from fastshard.shards.grouping import ReadOptions, duplicate_field
from fastshard.tar._parser import Parser
from fastshard.tar.members import expand, members

# One key's adjacent members: the key (None for a file that is no part of a sample), offset, and (name, field, data).
Run = tuple[str | None, int, list[tuple[str, str, bytes]]]


class LinkError(ShardError):
    """A link, whose target the stream has passed or not yet reached."""


class ReadError(ShardError):
    """The shard's bytes did not arrive, or did not decompress."""


@contextlib.contextmanager
def as_shard_error(url: str, parser: Parser | None = None) -> Iterator[None]:
    """Says where reading failed. A shard that is missing or forbidden raises as a local one does."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except OSError as error:
        cause = f"cannot read the shard: {str(error).rstrip('.')}. To skip the rest of it, pass a handler."
        # A printed cause could show the secrets in a URL.
        raise ReadError(url, 0 if parser is None else parser.offset, cause) from None


def not_adjacent(url: str, offset: int, key: str) -> ShardError:
    return ShardError(
        url,
        offset,
        f"the members of sample {key!r} are not adjacent, and a stream cannot go back for them. "
        "Repack the shard with 'tar --sort=name', or index it with 'fastshard index'.",
    )


def member_runs(parser: Parser, options: ReadOptions) -> Iterator[Run | ShardError]:
    """Yields each run once it is known to be whole, or the error that spoils it. Damage to the shard is raised."""
    url, key, offset, problem = parser.url, None, 0, None
    run: list[tuple[str, str, bytes]] = []
    with as_shard_error(url, parser):
        for member in members(parser):
            if (name := options.chosen_name(member.name)) is None:
                continue
            if (parts := split_name(name)) is None:
                if member.target is None and not name.startswith("__") and not name.rpartition("/")[2].startswith("."):
                    yield None, member.offset, [(name, "", expand(member, parser.read(), url))]
                continue
            if parts[0] != key:
                if run or problem:
                    yield problem or (key, offset, run)
                key, offset, run, problem = parts[0], member.offset, [], None
            if member.target is None:
                run.append((name, parts[1].lower(), expand(member, parser.read(), url)))
            else:
                cause = f"{name!r} is a link, which a stream cannot follow. Repack with 'tar --hard-dereference -h'."
                problem = LinkError(url, member.offset, cause)
    if run or problem:
        yield problem or (key, offset, run)


def stream_samples(parser: Parser, options: ReadOptions) -> Iterator[dict[str, Any] | ShardError]:
    """Yields each sample, or the error that spoils it."""
    url = parser.url
    layouts: dict[tuple[str, ...], tuple[str, ...]] = {}
    seen: dict[str, tuple[str, ...]] = {}
    for run in member_runs(parser, options):
        if isinstance(run, ShardError):
            yield run
            continue
        key, offset, files = run
        if key is None:
            continue
        sample: dict[str, Any] = {"__key__": key, "__url__": url}
        for _, field, data in files:
            if field in sample:
                yield duplicate_field(url, offset, key, field)
                break
            sample[field] = data
        else:
            fields = tuple(sample)[2:]
            if key in seen and set(fields).isdisjoint(seen[key]):
                yield not_adjacent(url, offset, key)
                continue
            seen[key] = layouts.setdefault(fields, fields)
            yield sample
