"""The folder that receives the shards.

Work collects in a hidden subfolder, so that nobody trains on half a dataset, and an older one stays until the new one
is whole. Every file there appears only when complete, and every step of publishing can be repeated.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from fastshard.packing.places import Place
from fastshard.shards.indexing import index_shard
from fastshard.shards.threads import in_threads
from fastshard.storage.store import Store
from fastshard.storage.urls import CLASSES, MANIFEST, POINTS_SUFFIX, SHARD_SUFFIXES, SIDECAR_SUFFIX

WORK = ".fastshard-pack"
_PLAN = "plan.json"
_OUR_SHARD = re.compile(r"shard-([0-9]{5}|[1-9][0-9]{5,})\.tar")  # exactly what shard_name gives


def is_packed(folder: str) -> bool:
    """Whether a local folder holds a result of ours, finished or not."""
    if os.path.isdir(f"{folder}/{WORK}"):
        return True
    readable = os.path.isfile(path := f"{folder}/{MANIFEST}") and os.access(path, os.R_OK)
    return readable and "plan" in Place(folder, Store()).recall(MANIFEST)


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.tar"


class Destination:
    """`plan` holds the settings and a digest of the source, which together decide every byte of the result."""

    def __init__(self, folder: Place, plan: dict[str, Any]) -> None:
        self.folder, self.work, self.plan = folder, folder / WORK, plan

    @contextlib.contextmanager
    def claimed(self, overwrite: bool) -> Iterator[dict[str, Any]]:
        """Keeps other processes out. Gives the manifest if all shards are written, and publishes on success."""
        with self.work.locked():
            try:
                yield self._begin(overwrite)
                self._publish()
            finally:
                if _PLAN not in self.work.sizes():
                    self.work.clear()

    def finish(self, manifest: dict[str, Any]) -> None:
        self.work.save(MANIFEST, {"plan": self.plan, **manifest})

    def abandon(self) -> None:
        self.work.remove(_PLAN)

    def foreign_shards(self) -> list[str]:
        return [name for name in self.folder.sizes() if name.endswith(SHARD_SUFFIXES) and not _is_ours(name)]

    def _begin(self, overwrite: bool) -> dict[str, Any]:
        started, finished = self.work.recall(_PLAN), self.folder.recall(MANIFEST)
        if started == self.plan and (manifest := self.work.recall(MANIFEST)):
            return manifest
        if not overwrite:
            sizes = self.folder.sizes()
            if finished.get("plan") == self.plan and all(
                sizes.get(s["name"]) == s["bytes"] for s in finished["shards"]
            ):
                self._restore(finished, sizes)
                return finished
            # A run that finished no shard, perhaps because of a typing error, has nothing to lose.
            if started and started != self.plan and self._staged():
                raise self._refusal(f"an unfinished packing, and {self._difference(started)}")
            if isinstance(finished.get("plan"), dict):
                raise self._refusal(f"packed shards, and {self._difference(finished['plan'])}")
            for name in sorted(sizes):
                if name in (CLASSES, MANIFEST) or name.endswith(SHARD_SUFFIXES):
                    raise self._refusal(name)
        if started != self.plan:
            self.abandon()
            for name in self.work.sizes().keys() - {"lock"}:
                self.work.remove(name)
            self.work.save(_PLAN, self.plan)
        return {}

    def _publish(self) -> None:
        if not (manifest := self.work.recall(MANIFEST)):
            if self.work.recall(_PLAN) == self.plan:
                self.abandon()
            return
        self.folder.remove(MANIFEST)
        names = {shard["name"] for shard in manifest["shards"]}
        for name in self.folder.sizes():
            if _is_ours(name) and name.removesuffix(SIDECAR_SUFFIX) not in names:
                self.folder.remove(name)
        staged = self.work.sizes()

        def move(shard: dict[str, Any]) -> None:
            for suffix in "", SIDECAR_SUFFIX:
                if shard["staged"] + suffix in staged:
                    self.work.move(shard["staged"] + suffix, self.folder.path(shard["name"] + suffix))

        list(in_threads(move, manifest["shards"]))  # a bucket copies them
        self.folder.remove(CLASSES)
        if manifest["classes"]:
            self.folder.save(CLASSES, manifest["classes"])
        self.work.move(MANIFEST, self.folder.path(MANIFEST))
        self.abandon()

    def _restore(self, manifest: dict[str, Any], present: dict[str, int]) -> None:
        """Writes the companions that a finished result has lost."""
        for shard in manifest["shards"]:
            if shard["name"] + SIDECAR_SUFFIX not in present:
                index_shard(self.folder.path(shard["name"]), storage_options=self.folder.store.storage_options)
        if manifest["classes"] and CLASSES not in present:
            self.folder.save(CLASSES, manifest["classes"])

    def _staged(self) -> int:
        return sum(bool(_OUR_SHARD.fullmatch(name)) for name in self.work.sizes())

    def _difference(self, earlier: dict[str, Any]) -> str:
        for name, value in self.plan.items():
            if earlier.get(name) != value and name != "source":
                return f"{name} was {earlier.get(name)} then but is {value} now"
        if earlier == self.plan:
            return "one of them is missing or cut"
        return "the source has changed since, is read in another way, or is a dataset object, which shows no changes"

    def _refusal(self, content: str) -> FileExistsError:
        count = sum(name in (CLASSES, MANIFEST) or _is_ours(name) for name in self.folder.sizes()) + self._staged()
        return FileExistsError(
            f"{self.folder} holds {content}. Choose another folder, or pass --overwrite, "
            f"which would delete or replace {count:,} file{'s' * (count != 1)}"
        )


def _is_ours(name: str) -> bool:
    return bool(_OUR_SHARD.fullmatch(name.removesuffix(SIDECAR_SUFFIX).removesuffix(POINTS_SUFFIX)))
