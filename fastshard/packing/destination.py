"""The folder that receives the shards.

Work collects in a hidden subfolder, so that nobody trains on half a dataset, and an older one stays until the new one
is whole. Every file there appears only when complete, and every step of publishing can be repeated.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastshard.shards.indexing import index_shard
from fastshard.storage.publish import PendingFile
from fastshard.storage.urls import CLASSES, MANIFEST, SHARD_SUFFIXES, SIDECAR_SUFFIX

WORK = ".fastshard-pack"
_OUR_SHARD = re.compile(r"shard-([0-9]{5}|[1-9][0-9]{5,})\.tar")  # exactly what shard_name gives


def is_packed(folder: str) -> bool:
    """Whether a folder holds a result of ours, finished or not."""
    return os.path.isdir(f"{folder}/{WORK}") or (
        os.path.isfile(path := f"{folder}/{MANIFEST}") and os.access(path, os.R_OK) and "plan" in recall(path)
    )


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.tar"


def save(path: str | Path, value: object) -> None:
    with PendingFile(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def recall(path: str | Path) -> dict[str, Any]:
    """What `save` wrote, or nothing."""
    try:
        value = json.loads(Path(path).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


class Destination:
    """`plan` holds the settings and a digest of the source, which together decide every byte of the result."""

    def __init__(self, folder: str, plan: dict[str, Any]) -> None:
        self.folder, self.work, self._plan = Path(folder), Path(folder, WORK), plan

    @contextlib.contextmanager
    def claimed(self, overwrite: bool) -> Iterator[dict[str, Any]]:
        """Keeps other processes out. Gives the manifest if all shards are written, and publishes on success."""
        self.work.mkdir(parents=True, exist_ok=True)
        # Unlike flock, this lock is not inherited by the workers that an executor forks.
        with open(self.work / "lock", "wb") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some network file systems have no locks
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise OSError(f"another process is packing into {self.folder}; wait for it to end") from None
            try:
                yield self._begin(overwrite)
                self._publish()
            finally:
                if not (self.work / "plan.json").exists():
                    shutil.rmtree(self.work, ignore_errors=True)  # NFS keeps the open lock under another name

    def finish(self, manifest: dict[str, Any]) -> None:
        save(self.work / MANIFEST, {"plan": self._plan, **manifest})

    def abandon(self) -> None:
        (self.work / "plan.json").unlink(missing_ok=True)

    def foreign_shards(self) -> list[str]:
        return [name for name in os.listdir(self.folder) if name.endswith(SHARD_SUFFIXES) and not _is_ours(name)]

    def _begin(self, overwrite: bool) -> dict[str, Any]:
        started, finished = recall(self.work / "plan.json"), recall(self.folder / MANIFEST)
        if started == self._plan and (manifest := recall(self.work / MANIFEST)):
            return manifest
        if not overwrite:
            if finished.get("plan") == self._plan and all(map(self._is_intact, finished["shards"])):
                self._restore(finished)
                return finished
            # A run that finished no shard, perhaps because of a typing error, has nothing to lose.
            if started and started != self._plan and any(self.work.glob("*.tar")):
                raise self._refusal(f"an unfinished packing, and {self._difference(started)}")
            if isinstance(finished.get("plan"), dict):
                raise self._refusal(f"packed shards, and {self._difference(finished['plan'])}")
            for name in sorted(os.listdir(self.folder)):
                if name in (CLASSES, MANIFEST) or name.endswith(SHARD_SUFFIXES):
                    raise self._refusal(name)
        if started != self._plan:
            self.abandon()
            for path in self.work.iterdir():
                if path.name != "lock":
                    path.unlink()
            save(self.work / "plan.json", self._plan)
        return {}

    def _publish(self) -> None:
        if not (manifest := recall(self.work / MANIFEST)):
            if recall(self.work / "plan.json") == self._plan:
                self.abandon()
            return
        (self.folder / MANIFEST).unlink(missing_ok=True)
        names = {shard["name"] for shard in manifest["shards"]}
        for path in self.folder.iterdir():
            if _is_ours(path.name) and path.name.removesuffix(SIDECAR_SUFFIX) not in names:
                path.unlink()
        for shard in manifest["shards"]:
            for suffix in "", SIDECAR_SUFFIX:
                if (staged := self.work / (shard["staged"] + suffix)).exists():
                    staged.replace(self.folder / (shard["name"] + suffix))
        (self.folder / CLASSES).unlink(missing_ok=True)
        if manifest["classes"]:
            save(self.folder / CLASSES, manifest["classes"])
        (self.work / MANIFEST).replace(self.folder / MANIFEST)
        self.abandon()

    def _restore(self, manifest: dict[str, Any]) -> None:
        """Writes the companions that a finished result has lost."""
        for shard in manifest["shards"]:
            if not (self.folder / (shard["name"] + SIDECAR_SUFFIX)).exists():
                index_shard(str(self.folder / shard["name"]))
        if manifest["classes"] and not (self.folder / CLASSES).exists():
            save(self.folder / CLASSES, manifest["classes"])

    def _is_intact(self, shard: dict[str, Any]) -> bool:
        return has_size(self.folder / shard["name"], shard["bytes"])

    def _difference(self, earlier: dict[str, Any]) -> str:
        for name, value in self._plan.items():
            if earlier.get(name) != value and name != "source":
                return f"{name} was {earlier.get(name)} then but is {value} now"
        return "one of them is missing or cut" if earlier == self._plan else "the source has changed since"

    def _refusal(self, content: str) -> FileExistsError:
        count = sum(name in (CLASSES, MANIFEST) or _is_ours(name) for name in os.listdir(self.folder))
        count += len(list(self.work.glob("*.tar")))
        return FileExistsError(
            f"{self.folder} holds {content}. Choose another folder, or pass --overwrite, "
            f"which would delete or replace {count:,} file{'s' * (count != 1)}"
        )


def has_size(path: Path, size: int | None) -> bool:
    return path.is_file() and path.stat().st_size == size


def _is_ours(name: str) -> bool:
    return bool(_OUR_SHARD.fullmatch(name.removesuffix(SIDECAR_SUFFIX)))
