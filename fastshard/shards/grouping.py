"""Groups the members of an irregular shard into samples: links, sparse files, scattered fields, damage."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import ShardError
from fastshard.shards._samples import split_name
from fastshard.shards.keyset import KeySet
from fastshard.storage.files import read_range
from fastshard.storage.store import Store
from fastshard.tar._parser import Parser
from fastshard.tar.members import Member, expand, members

MAX_LINK_HOPS = 40  # as in Linux


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `WebDataset` that decide how a shard is reached, and which samples it holds."""

    select_files: Callable[[str], bool] | None = None
    rename_files: Callable[[str], str] | None = None
    require_end: bool = True
    store: Store = field(default_factory=Store)
    subsets: tuple[KeySet, ...] = ()  # a sample's key must be in each

    @property
    def takes_all(self) -> bool:
        """Whether the samples, before any subset is taken, are those that an index or a recorded count describes."""
        return self.select_files is None and self.rename_files is None

    @property
    def without_subsets(self) -> ReadOptions:
        return replace(self, subsets=())

    @property
    def subset_digests(self) -> tuple[str, ...]:
        return tuple(sorted({subset.digest for subset in self.subsets}))

    def keeps(self, key: str) -> bool:
        return all(subset.index.holds_key(key) for subset in self.subsets)

    def kept(self, hashes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """`keeps`, for the hashes of many keys."""
        kept = np.ones(len(hashes), bool)
        for subset in self.subsets:
            kept &= subset.index.holds(hashes)
        return kept

    def chosen_name(self, name: str) -> str | None:
        """The member's name after renaming, or None if it is not selected."""
        if self.rename_files is not None:
            name = self.rename_files(name)
        return name if self.select_files is None or self.select_files(name) else None


@dataclass
class Group:
    """The members of one sample, or the error that reading it must raise."""

    key: str
    offset: int = 0
    fields: dict[str, Member] = field(default_factory=dict)
    error: ShardError | None = None


def duplicate_field(url: str, offset: int, key: str, name: str) -> ShardError:
    return ShardError(url, offset, f"sample {key!r} has field {name!r} twice. Give each sample its own key.")


class ScatteredError(ShardError):
    """A stream holds the members of sample `key` apart. Without a key, it may do so."""

    key: str | None = None


def not_adjacent(url: str, offset: int, key: str | None) -> ScatteredError:
    error = ScatteredError(
        url,
        offset,
        f"the members of sample {key!r} are not adjacent, and a stream cannot go back for them. "
        "Repack the shard with 'fastshard pack' or 'tar --sort=name', or index it with 'fastshard index'.",
    )
    error.key = key
    return error


def group_members(parser: Parser, options: ReadOptions) -> list[Group]:
    """The shard's samples in order of first appearance. Damage ends the list with a group that holds the error."""
    runs: list[Group] = []
    by_name: dict[str, Member] = {}
    damage = None
    try:
        for member in members(parser):
            # A hard link means the latest member of that name; a symbolic one may also point ahead.
            if member.target in by_name:
                member = by_name[member.target]._replace(name=member.name)
            by_name[posixpath.normpath(member.name)] = member
            name = options.chosen_name(member.name)
            if name is None or (parts := split_name(name)) is None:
                continue
            key, extension = parts[0], parts[1].lower()
            if not runs or runs[-1].key != key:
                runs.append(Group(key, member.offset))
            if extension in runs[-1].fields or extension in ("__key__", "__url__"):
                runs[-1].error = duplicate_field(parser.url, member.offset, key, extension)
            runs[-1].fields[extension] = member
    except ShardError as error:
        damage = error.with_traceback(None)
        runs = [run for run in runs if run.offset < (error.offset or 0)]  # some damage shows only at the end
    groups = _merge(runs)
    if damage is not None:
        groups = _complete(groups, runs)
    for group in groups:
        _follow_links(group, by_name, parser.url, damage)
    return groups if damage is None else [*groups, Group("", error=damage)]


def read_group(fd: int, url: str, group: Group) -> dict[str, Any]:
    sample: dict[str, Any] = {"__key__": group.key, "__url__": url}
    for name, member in group.fields.items():
        sample[name] = expand(member, read_range(fd, member.data_offset, member.size, url), url)
    return sample


def _merge(runs: list[Group]) -> list[Group]:
    """Joins runs of one key whose fields are disjoint, as `tar cf x.tar folder/` scatters them."""
    groups = []
    latest: dict[str, Group] = {}
    for run in runs:
        earlier = latest.get(run.key)
        if earlier is not None and earlier.fields.keys().isdisjoint(run.fields):
            earlier.fields.update(run.fields)
            earlier.error = earlier.error or run.error
        else:
            latest[run.key] = run
            groups.append(run)
    return groups


def _complete(groups: list[Group], runs: list[Group]) -> list[Group]:
    """The samples of a damaged shard that cannot have lost a field to the damage."""
    last = next((group for group in reversed(groups) if group.key == runs[-1].key), None)
    whole = [group for group in groups if group is not last]
    if len(groups) < len(runs):
        every_field = {name for group in groups for name in group.fields}
        return [group for group in whole if group.fields.keys() == every_field]
    return whole


def _follow_links(group: Group, by_name: dict[str, Member], url: str, damage: ShardError | None) -> None:
    for extension, link in group.fields.items():
        member = link
        for _ in range(MAX_LINK_HOPS):
            if member.target is None:
                break
            member = by_name.get(member.target, member)
        if member.target is not None:
            cause = (
                f"{link.name!r} is a link to {member.target!r}, which is not a file in this shard. "
                "Repack the shard with 'tar --dereference'."
            )
            group.error = damage or ShardError(url, link.offset, cause)  # the target may lie past the damage
        group.fields[extension] = member
