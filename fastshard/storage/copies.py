"""Copies a stream into a temporary file, for readers that must seek."""

from __future__ import annotations

import tempfile
from typing import IO, Any

_PIECE = 1 << 20


def fill_copy(copy: IO[bytes], source: Any, scratch: str | None = None) -> None:
    """`scratch` is the folder of `copy`, if that is not the system's. The errors of `source` pass unchanged."""
    while piece := source.read(_PIECE):
        try:
            copy.write(piece)
            copy.flush()
        except OSError as error:
            raise OSError(
                f"a temporary copy is needed, for which {scratch or tempfile.gettempdir()} has no room "
                f"({error.strerror}). Point {'--scratch' if scratch else 'TMPDIR'} at a larger disk"
            ) from None
