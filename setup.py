"""Builds the Cython extensions; everything else is declared in pyproject.toml."""

import os
import platform
import shutil
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# `build --debug` checks bounds, and leaves optimisation and sanitizers to CFLAGS; see `./dev sanitize`.
CHECKED = "--debug" in sys.argv
BUILD = Path("build", "cython-checked" if CHECKED else "cython")
OPTIMISATION = [] if CHECKED else ["-O3", "-g0"]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": CHECKED,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": CHECKED,
    "auto_pickle": False,
}

# The resampler is one source, compiled once for each instruction set and chosen at run time.
RESAMPLER = Path("fastshard", "vision", "_resample.pyx")
INSTRUCTION_SETS = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def extension(module: Path, source: Path, flags: list[str]) -> Extension:
    return Extension(
        ".".join(module.with_suffix("").parts),
        [str(source)],
        extra_compile_args=[*OPTIMISATION, "-fno-strict-aliasing", *flags],
        libraries=["jpeg"] if module.stem == "_jpeg" else [],
    )


def extensions() -> list[Extension]:
    sources = sorted(Path("fastshard").rglob("*.pyx"))
    # Fused multiply-add would round filter weights and crop sizes differently from Pillow and torchvision.
    found = [extension(source, source, ["-ffp-contract=off"]) for source in sources if source != RESAMPLER]
    BUILD.mkdir(parents=True, exist_ok=True)
    for name, flags in INSTRUCTION_SETS.items():
        module = RESAMPLER.with_stem(f"_resample_{name}")
        # The unused lanes of a vector hold anything, so their arithmetic may overflow.
        found.append(extension(module, shutil.copy2(RESAMPLER, BUILD / module.name), ["-fwrapv", *flags]))
    return found


setup(
    ext_modules=cythonize(extensions(), build_dir=str(BUILD), compiler_directives=DIRECTIVES),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
