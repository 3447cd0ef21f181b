"""Carries a replacement over to the processes that multiprocessing starts without forking this one."""

from __future__ import annotations

import functools
import multiprocessing.spawn
from collections.abc import Callable
from typing import Any

from fastshard.integrations.hooks import wrap


class _CallOnArrival:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, ()


@functools.cache
def repeat_in_children(function: Callable[[], None]) -> None:
    """A new process calls `function` before it imports the script."""

    def with_call(original: Callable[..., Any], *args: Any, **kw: Any) -> dict[str, Any]:
        return {**original(*args, **kw), function.__name__: _CallOnArrival(function)}

    wrap(multiprocessing.spawn, "get_preparation_data", with_call)
