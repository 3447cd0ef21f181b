"""Carries an exception from a worker to the parent."""

from __future__ import annotations

import contextlib
import pickle
import traceback

from fastshard.errors import add_note, stray_stop


class WorkerTraceback(Exception):
    """The `__cause__` of an exception from a worker: where it was raised there."""


class Failure:
    def __init__(self, error: BaseException, where: str) -> None:
        self._where = where
        self._traceback = "".join(traceback.format_exception(error)).rstrip()
        self._summary = f"{type(error).__name__}: {error}"
        self._message = str(error)
        # Not every exception survives pickling: its constructor may not take its args, or it may hold a file.
        self._attempts = []
        kind = type(error)
        for parts in (error, (kind, error.args, vars(error)), (kind, (self._message,), {})):
            with contextlib.suppress(Exception):
                self._attempts.append(pickle.dumps(parts))

    def exception(self) -> BaseException:
        error = self._rebuild()
        error.__cause__ = WorkerTraceback(f"{self._where}\n{self._traceback}")
        add_note(error, f"Raised {self._where}")
        return error

    def _rebuild(self) -> BaseException:
        error: BaseException = RuntimeError(self._summary)
        for attempt in self._attempts:
            with contextlib.suppress(Exception):
                loaded = pickle.loads(attempt)
                if isinstance(loaded, tuple):
                    kind, args, attributes = loaded
                    loaded = kind.__new__(kind)
                    loaded.args = args
                    vars(loaded).update(attributes)
                message, error = str(loaded), loaded
                if message == self._message:
                    break
        return stray_stop() if isinstance(error, StopIteration) else error
