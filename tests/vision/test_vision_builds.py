"""A build is chosen only if the processor has all that it was compiled for."""

import platform
import re
from pathlib import Path

import pytest

from fastshard.vision import kernels

ROOT = Path(__file__).parents[2]


def compiled_for(build):
    (flags,) = re.findall(rf'INSTRUCTION_SETS\["{build}"\] = \[(.*?)\]', (ROOT / "setup.py").read_text(), re.DOTALL)
    return set(re.findall(r'"-m(\w+)"', flags))


def asked_for(build):
    """Read from the source, since a test cannot take an instruction away from its processor."""
    (check,) = re.findall(rf"#define HAS_{build.upper()} (.*)", (ROOT / "fastshard/vision/jpeg/_scan.pyx").read_text())
    lesser = map(asked_for, re.findall(r"HAS_(AVX\d+)", check))
    return set(re.findall(r'(?:"|\(bit_)(\w+)', check.lower())).union(*lesser)


@pytest.mark.parametrize("build", ["avx2", "avx512"])
def test_each_flag_of_a_build_is_asked_for(build):
    assert set() < compiled_for(build) <= asked_for(build)


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads /proc/cpuinfo")
def test_the_builds_are_those_that_linux_says_can_run():
    present = set(Path("/proc/cpuinfo").read_text().split())
    expected = [build for build in ("avx512", "avx2") if compiled_for(build) <= present]
    assert kernels.instruction_sets() == [*expected, "portable"]
