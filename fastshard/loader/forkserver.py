"""Has multiprocessing's fork server import torch and fastshard once, instead of each worker in each epoch."""

from __future__ import annotations

import sys
from typing import Any

_MODULE = "fastshard.loader.preloaded"


def preload(context: Any) -> None:
    """Adds to what the program has asked for. It has no effect on a server that already runs."""
    # Earlier servers may ignore the program's sys.path, and so could import another copy of a package.
    if sys.version_info >= (3, 14) and context.get_start_method() == "forkserver":
        from multiprocessing import forkserver

        modules = vars(forkserver._forkserver)["_preload_modules"]  # there is no public way to read them
        if _MODULE not in modules:
            context.set_forkserver_preload([*modules, _MODULE])
