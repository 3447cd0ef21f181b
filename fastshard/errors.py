"""The exceptions that fastshard raises."""

from __future__ import annotations

import re
from typing import Any


def redacted(url: object) -> str:
    """A URL or a command without its passwords, query strings and tokens, for messages."""
    text = re.sub(r"(://)[^/\s@]*@", r"\1", str(url))
    text = re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1?...", text)
    return re.sub(r"(?i)(authorization: *)[^'\"]*", r"\1...", text)


class ShardError(ValueError):
    """A shard is damaged or cannot be read. `url`, `offset` and `cause` say which, where and why."""

    def __init__(self, url: str, offset: int, cause: str) -> None:
        super().__init__(url, offset, cause)
        self.url = url
        self.offset = offset
        self.cause = cause

    def __str__(self) -> str:
        return f"{redacted(self.url)}, at byte {self.offset:,}: {self.cause}"

    def __repr__(self) -> str:
        return f"ShardError({str(self)!r})"


class DecodingError(ValueError):
    """Field `k` of sample `key` in shard `url` cannot be decoded. `__cause__` is the codec's own error."""

    def __init__(
        self, url: str | None = None, key: str | None = None, k: str | None = None, sample: Any = None, cause: str = ""
    ) -> None:
        super().__init__(url, key, k)
        self.url = url
        self.key = key
        self.k = k
        self.sample = sample
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"cannot decode field {self.k!r} of sample {self.key!r} in {redacted(self.url)}: {self.cause}. "
            "Repair the sample, or pass handler=fastshard.warn_and_continue to decode() to skip it."
        )

    def __repr__(self) -> str:
        return f"DecodingError({str(self)!r})"


class WorkerError(RuntimeError):
    """A worker process died or did not answer in time."""


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python has, and shows in tracebacks, from 3.11."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def stray_stop() -> RuntimeError:
    return RuntimeError("the dataset or its collate_fn raised StopIteration, which would end the epoch silently")


def nothing_gets_through(cause: Exception | None = None) -> RuntimeError:
    reason = "" if cause is None else f" The last error was {type(cause).__name__}: {cause}"
    return RuntimeError(f"every sample was skipped or filtered out, so this endless dataset yields nothing.{reason}")
