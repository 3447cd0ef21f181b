"""The exceptions that fastshard raises."""

from __future__ import annotations

from typing import Any


class ShardError(ValueError):
    """A shard is damaged or cannot be read. `url`, `offset` and `cause` say which, where and why."""

    def __init__(self, url: str, offset: int, cause: str) -> None:
        super().__init__(url, offset, cause)
        self.url = url
        self.offset = offset
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.url}, at byte {self.offset:,}: {self.cause}"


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
            f"cannot decode field {self.k!r} of sample {self.key!r} in {self.url}: {self.cause}. Repair the sample, "
            "or pass handler=fastshard.warn_and_continue to decode() to skip it."
        )


class WorkerError(RuntimeError):
    """A worker process died or did not answer in time."""
