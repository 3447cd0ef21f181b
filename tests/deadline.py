"""A deadline that no test can swallow.

pytest-timeout raises from a signal handler, which a fork hook, a finalizer or an `except` can ignore and native code
never runs. So a little later a thread that needs no GIL prints every stack and ends the process.
"""

import faulthandler
import os
import sys

import pytest

GRACE = 1.25  # times the test's timeout


class HardDeadline:
    def __init__(self):
        self._stderr = os.dup(sys.__stderr__.fileno())  # the real one, which capturing replaces during a test
        self._seconds = None

    def _arm(self):
        if self._seconds:
            faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._stderr)

    @pytest.hookimpl(tryfirst=True)
    def pytest_timeout_set_timer(self, settings):
        self._seconds = settings.timeout * GRACE
        self._arm()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self):
        self._arm()  # pytest cancels it when a test fails

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self):
        self._arm()  # for the threads and children that the interpreter waits for

    def pytest_runtest_logfinish(self):
        faulthandler.cancel_dump_traceback_later()
