"""The few things that `pack` does to a folder, on a disk or in a bucket."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fastshard.errors import redacted
from fastshard.shards.threads import in_threads
from fastshard.storage.retry import retried
from fastshard.storage.schemes import has_ranges, is_http, is_remote
from fastshard.storage.store import Store
from fastshard.storage.uploads import open_upload

_LARGE = 4 << 20


def place_at(url: str, store: Store) -> Place:
    if not is_remote(url):
        return Place(os.path.realpath(url), store)
    if is_http(url) or not has_ranges(url):
        raise ValueError(f"{redacted(url)} cannot be listed; name a folder or a bucket")
    return Bucket(url.rstrip("/"), store)


@dataclass(frozen=True)
class Place:
    """A local folder. Each file appears in it only when complete."""

    url: str
    store: Store

    def __str__(self) -> str:
        return redacted(self.url)

    def __truediv__(self, name: str) -> Place:
        return type(self)(self.path(name), self.store) if name else self

    def path(self, name: str) -> str:
        return f"{self.url}/{name}"

    def save(self, name: str, value: object) -> None:
        with open_upload(self.path(name), self.store.storage_options) as file:
            file.write(json.dumps(value, indent=1).encode() + b"\n")

    def recall(self, name: str) -> dict[str, Any]:
        """What `save` wrote, or nothing."""
        try:
            value = json.loads(self.store.read(self.path(name)))
        except (FileNotFoundError, ValueError):
            return {}
        return value if isinstance(value, dict) else {}

    def sizes(self) -> dict[str, int]:
        """By name, with -1 for what is no file."""
        with contextlib.suppress(FileNotFoundError), os.scandir(self.url) as listing:
            return {entry.name: entry.stat().st_size if entry.is_file() else -1 for entry in listing}
        return {}

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def move(self, name: str, target: str) -> None:
        os.replace(self.path(name), target)

    def clear(self) -> None:
        with contextlib.suppress(OSError):  # freeing the spools takes a tenth of a run, on one core
            list(in_threads(self.remove, [name for name, size in self.sizes().items() if size > _LARGE]))
        shutil.rmtree(self.url, ignore_errors=True)  # NFS keeps the open lock under another name

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        os.makedirs(self.url, exist_ok=True)
        # Unlike flock, this lock is not inherited by the workers that an executor forks.
        with open(self.path("lock"), "wb") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some network file systems have no locks
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    folder = os.path.dirname(self.url)
                    raise OSError(f"another process is packing into {folder}; wait for it to end") from None
            yield


class Bucket(Place):
    """A folder behind fsspec. It has no lock."""

    def sizes(self) -> dict[str, int]:
        try:
            listing = self._call("ls", self.url, detail=True)
        except FileNotFoundError:
            return {}
        return {os.path.basename(one["name"]): one["size"] if one["type"] == "file" else -1 for one in listing}

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", self.path(name))

    def move(self, name: str, target: str) -> None:
        self._call("cp_file", self.path(name), target)  # inside the store
        self.remove(name)

    def clear(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm", self.url, recursive=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        yield

    def _call(self, method: str, *urls: str, **keywords: Any) -> Any:
        from fastshard.storage.drivers import driver_errors, filesystem

        def attempt() -> Any:
            systems, paths = zip(*(filesystem(url, self.store.storage_options) for url in urls))
            with driver_errors(urls[0], self.store.storage_options):
                systems[0].invalidate_cache()  # other machines write here
                return getattr(systems[0], method)(*paths, **keywords)

        return retried(urls[0], attempt)
