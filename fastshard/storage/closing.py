"""How a `with` block ends for anything that must not publish half of its work."""

from __future__ import annotations

from typing import Protocol


class _Abortable(Protocol):
    def close(self) -> None: ...

    def abort(self) -> None: ...


class ClosesOrAborts:
    """As a context manager, closes on success and aborts on an exception."""

    def __exit__(self: _Abortable, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()
