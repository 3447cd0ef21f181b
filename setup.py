"""Builds the Cython extensions; everything else is declared in pyproject.toml."""

import itertools
import multiprocessing
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# `build --debug` checks bounds, and leaves optimisation and sanitizers to CFLAGS; see `./dev sanitize`.
CHECKED = "--debug" in sys.argv
BUILD = Path("build", "cython-checked" if CHECKED else "cython")
OPTIMISATION = [] if CHECKED else ["-O3", "-g0"]
if sys.platform == "linux":
    multiprocessing.set_start_method("fork", force=True)  # no longer the default in Python 3.14
THREADS = os.cpu_count() if multiprocessing.get_start_method() == "fork" else 0  # others would run this file again
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": CHECKED,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": CHECKED,
    "auto_pickle": False,
}

# Fused multiply-add would round filter weights, crop sizes and pixels differently from Pillow and torchvision.
EXACT = ["-ffp-contract=off"]
# These sources are compiled once for each instruction set, with these flags, and chosen at run time.
KERNELS = {
    **{Path(f"fastshard/vision/{name}.pyx"): [] for name in ("_resample", "jpeg/_region", "jpeg/_survey")},
    **{Path(f"fastshard/vision/{name}.pyx"): EXACT for name in ("_colours", "_filters", "_warp")},
}
INSTRUCTION_SETS = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mbmi2", "-mmovbe"]
    INSTRUCTION_SETS["avx512"] = ["-mfma", "-mbmi2", "-mmovbe", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

MISSING = """
Building fastshard needs a C compiler and the headers of libjpeg-turbo:
    Debian, Ubuntu:  apt install build-essential libjpeg-dev
    Fedora, RHEL:    dnf install gcc libjpeg-turbo-devel
    conda:           conda install -c conda-forge c-compiler libjpeg-turbo
    macOS:           brew install jpeg-turbo, and add its include/ to CPATH and its lib/ to LIBRARY_PATH
"""


def extension(module: Path, source: Path, flags: list[str]) -> Extension:
    return Extension(
        ".".join(module.with_suffix("").parts),
        [str(source)],
        extra_compile_args=[*OPTIMISATION, "-fno-strict-aliasing", *flags],
        libraries=["jpeg"] if module.stem == "_jpeg" else [],
    )


class Build(build_ext):
    def build_extensions(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <stdio.h>\n#include <jpeglib.h>\nvoid* needed = jpeg_crop_scanline;\n")
            try:
                self.compiler.compile([str(probe)], folder)
            except CompileError:
                raise SystemExit(MISSING) from None
        super().build_extensions()


def extensions() -> list[Extension]:
    sources = sorted(Path("fastshard").rglob("*.pyx"))
    found = [extension(source, source, EXACT) for source in sources if source not in KERNELS]
    BUILD.mkdir(parents=True, exist_ok=True)
    for kernel, (name, flags) in itertools.product(KERNELS, INSTRUCTION_SETS.items()):
        module = kernel.with_stem(f"{kernel.stem}_{name}")
        # The unused lanes of a vector hold anything, so their arithmetic may overflow.
        flags = ["-fwrapv", *KERNELS[kernel], *flags]
        found.append(extension(module, shutil.copy2(kernel, BUILD / module.name), flags))
    return found


setup(
    ext_modules=cythonize(extensions(), build_dir=str(BUILD), compiler_directives=DIRECTIVES, nthreads=THREADS),
    cmdclass={"build_ext": Build},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
