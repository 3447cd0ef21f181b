"""The suite's own deadline."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CONFTEST = """
from deadline import HardDeadline

def pytest_configure(config):
    config.pluginmanager.register(HardDeadline())
"""
STUBBORN = """
import time, pytest

def swallow():
    while True:
        try:
            time.sleep(100)
        except BaseException:
            pass

@pytest.fixture
def hangs_at_the_end():
    yield
    swallow()

def test_hangs():
    swallow()

def test_fails(hangs_at_the_end):
    assert False
"""


@pytest.mark.parametrize("test", ["test_hangs", "test_fails"])
def test_a_test_that_swallows_its_timeout_is_ended_with_its_stack(tmp_path, test):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_stubborn.py").write_text(STUBBORN)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "--timeout=0.5", "-k", test]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "in swallow" in result.stderr
