"""The virtual environments of the peers whose packages would disturb each other's."""

import os
import platform
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.contenders import PEERS

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastshard-benchmarks")
READY = "installed"  # the file that marks a finished environment
# Turns off version checks and telemetry.
OFFLINE = dict.fromkeys(
    ("LITDATA_DISABLE_VERSION_CHECK", "NO_ALBUMENTATIONS_UPDATE", "HF_HUB_OFFLINE", "DO_NOT_TRACK"), "1"
)


@dataclass(frozen=True)
class Recipe:
    pip: list[str]  # the arguments of each `pip install`; the very last is the peer's package
    check: str  # code that fails unless the peer works
    build_env: dict[str, str] = field(default_factory=dict)


RECIPES = {
    "pillow-simd": Recipe(
        ["--no-deps pillow-simd"],
        "import PIL.features; assert 'post' in PIL.__version__ and PIL.features.check('libjpeg_turbo')",
        {"CC": "cc -mavx2"} if platform.machine() == "x86_64" else {},
    ),
    "dali": Recipe(["nvidia-dali-cuda130"], "import nvidia.dali.plugin.pytorch"),
    "ffcv": Recipe(
        [
            "numba terminaltables pytorch_pfn_extras fastargs opencv-python-headless assertpy tqdm setuptools wheel",
            "--no-deps --no-build-isolation ffcv",
        ],
        "import ffcv",
    ),
    "albumentations": Recipe(["albumentations"], "import albumentations"),
    "spdl": Recipe(["spdl"], "import spdl.io, spdl.pipeline"),
    "litdata": Recipe(["litdata"], "import litdata"),
    "torchcodec": Recipe(["--no-deps torchaudio torchcodec"], "import torchaudio, torchcodec.decoders"),
    "torchdata": Recipe(["torchdata"], "import torchdata.nodes"),
    "energon": Recipe(["megatron-energon"], "import megatron.energon"),
    "datasets": Recipe(["torchcodec datasets"], "import datasets"),
    "lhotse": Recipe(["torchaudio lhotse"], "import lhotse, torchaudio"),
}


def folder_of(name: str, data: Path) -> Path:
    return data / "peers" / name


def python_of(contender: str, data: Path) -> Path | None:
    """Return the interpreter that runs `contender`, or None if its environment is not installed."""
    if contender not in PEERS or not (name := PEERS[contender].environment):
        return Path(sys.executable)
    folder = folder_of(name, data)
    return folder / "bin/python" if (folder / READY).exists() else None
