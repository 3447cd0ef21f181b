"""The libraries that compete, each presented to a program under the same names."""

import importlib
from dataclasses import dataclass, field
from typing import Any

SUBJECT = "fastshard"
LOCAL = "fastshard-local"  # reads from the disk what the others read from a server

# A name is taken from the first of a contender's modules that has it.
CONTENDERS = {
    SUBJECT: ("fastshard",),
    LOCAL: ("fastshard",),
    "webdataset": ("webdataset", "torch.utils.data"),
    "torch": ("torch.utils.data",),
    "tar": (),  # the command
    "plain-read": ("io",),
}


@dataclass(frozen=True)
class Peer:
    """A contender with programs of its own."""

    module: str  # in `benchmarks.peers`
    environment: str | None = None  # of `environments.RECIPES`; without one it runs where fastshard does
    loose_files: bool = False  # reads a folder per class in place of shards
    notes: dict[str, list[str]] = field(default_factory=dict)  # by program: how its work differs
    first_field: dict[str, str] = field(default_factory=dict)  # by program: a pattern for what it delivers instead
    variables: dict[str, str] = field(default_factory=dict)  # for its processes' environment


FLOOR = "floor"  # shown beside the peers, but no rival
TUNED = "torchdata-tuned"
LOOSE, OWN_FORMAT = "reads loose files, not tars", "needs its own file format"
OWN_STEPS = "the same recipe in its own operators, whose pixels are not Pillow's"
THREADS = "a pool of threads in the training process"
PEERS = {
    "webdataset-pillow": Peer("webdataset"),
    "webdataset-simd": Peer("webdataset", "pillow-simd"),
    "torch-dataloader": Peer("dataloader", loose_files=True, notes={"training": [LOOSE]}),
    "dali": Peer(
        "dali",
        "dali",
        notes={"shuffled_text": ["leaves text undecoded, as padded bytes"], "recipe": [OWN_STEPS]},
        first_field={"shuffled_text": r"torch\.uint8\[\d+\]"},
    ),
    "albumentations": Peer("albumentations", "albumentations", loose_files=True, notes={"recipe": [LOOSE, OWN_STEPS]}),
    "ffcv": Peer(
        "ffcv",
        "ffcv",
        notes={"training": [OWN_FORMAT, "box filter, not Pillow's antialiasing; fast DCT; channels-last"]},
        first_field={"training": r"torch\.float32\[3, 224, 224\] channels-last"},
    ),
    "spdl": Peer("spdl", "spdl", notes={"ready_tensors": [THREADS]}),
    "litdata": Peer("litdata", "litdata", notes={"training": [OWN_FORMAT], "shuffled_text": [OWN_FORMAT]}),
    "torchdata": Peer("torchdata", "torchdata", True, notes={"training": [LOOSE], "ready_tensors": [THREADS]}),
    TUNED: Peer(
        "torchdata",
        "torchdata",
        notes={"ready_tensors": [THREADS, "glibc keeps freed memory, and torch asks for huge pages"]},
        variables={
            "MALLOC_MMAP_THRESHOLD_": str(1 << 32),
            "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
            "THP_MEM_ALLOC_ENABLE": "1",
        },
    ),
    FLOOR: Peer(
        "floor",
        notes={"training": ["only decodes the cropped region, from memory, and delivers no pixels"]},
        first_field={"training": r"torch\.int64\[\]"},
    ),
}


class Library:
    """What a program imports: `lib.WebDataset`, `lib.DataLoader` and so on."""

    def __init__(self, contender: str) -> None:
        self._modules = [importlib.import_module(name) for name in CONTENDERS[contender]]

    def __getattr__(self, name: str) -> Any:
        owner = next((module for module in self._modules if hasattr(module, name)), self._modules[0])
        return getattr(owner, name)
