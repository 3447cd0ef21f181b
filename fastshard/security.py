"""webdataset's secure mode, which `WDS_SECURE=1` or `utils.enforce_security = True` turns on."""

from __future__ import annotations

import os
import sys
from typing import Any

enforce_security = os.environ.get("WDS_SECURE", "0").strip() not in ("", "0")


def _switch() -> Any:
    """The module whose `enforce_security` counts: `utils` takes over from this one once a program imports it."""
    utils = sys.modules.get("fastshard._webdataset.utils")
    return utils if hasattr(utils, "enforce_security") else sys.modules[__name__]


def forbid(refusal: str) -> None:
    """Raises in secure mode."""
    if _switch().enforce_security:
        raise ValueError(f"{refusal}, because WDS_SECURE or utils.enforce_security is set. Unset it if you trust this.")


class Carrier:
    """Turns secure mode on in a worker that is not forked, if it was on where this was pickled."""

    def __getstate__(self) -> dict[str, int | None]:
        return {"secure_process": os.getpid() if _switch().enforce_security else None}

    def __setstate__(self, state: dict[str, int | None]) -> None:
        if state["secure_process"] not in (None, os.getpid()):
            _switch().enforce_security = True
