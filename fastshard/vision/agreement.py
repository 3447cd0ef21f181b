"""Tries each kernel once against the installed library, whose rounding depends on its release and its compiler."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image

from fastshard.vision.fetch import as_written


class Agreement:
    """True if `ours` and `theirs` give the same for an image of noise. They run at the first test of that."""

    def __init__(self, ours: Callable[[Any], Any], theirs: Callable[[Any], Any]) -> None:
        self._functions = ours, theirs
        self._verdict: bool | None = None
        self._trying = threading.local()

    def __bool__(self) -> bool:
        if self._verdict is None:
            if getattr(self._trying, "now", False):  # `ours` is asking
                return True
            self._trying.now = True
            try:
                self._verdict = self._try()
            finally:
                self._trying.now = False
        return self._verdict

    @as_written
    def _try(self) -> bool:
        noise = np.random.default_rng(0).bytes(3 * 83 * 61)
        ours, theirs = (function(PIL.Image.frombytes("RGB", (83, 61), noise)) for function in self._functions)
        return np.array_equal(ours, theirs)
