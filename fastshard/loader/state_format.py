"""The saved state's outer form, and moving a state to where a trainer stands, which its loader may not.

A state has the same few keys at all times, as `torch.distributed.checkpoint` needs. All that varies is one JSON text,
`details`. Its marks are only hints, so `epoch` and `batches` may be changed without it.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from fastshard.plan.order import Epoch
from fastshard.shards.fingerprint import parts_agree

VERSION = 2
_GENERATOR_BYTES = 1 << 16

State = dict[str, Any]


def packed(epoch: Epoch, batches: int, details: Mapping[str, Any], dataset_states: Any = None) -> State:
    return {
        "fastshard": VERSION,
        "seed": epoch.seed,
        "epoch": epoch.number,
        "batches": batches,
        "details": json.dumps({"epoch": epoch.number, "batches": batches, **details}, separators=(",", ":")),
        "dataset_states": dataset_states,
    }


def version_of(state: Mapping[str, Any]) -> int:
    version = state.get("fastshard") if isinstance(state, Mapping) else None
    if version is None:
        raise ValueError("this is not a state from a fastshard loader's state_dict()")
    if version not in (1, VERSION):
        raise ValueError(f"the state has format version {version}, and this release reads {VERSION}; upgrade fastshard")
    return version


def refuse_differences(saved: Mapping[str, Any], current: Mapping[str, Any], problem: str) -> None:
    differences = [
        f"{name} was {saved.get(name)!r} and is {current.get(name)!r}"
        for name in {**saved, **current}
        if not parts_agree(name, saved.get(name), current.get(name))
    ]
    if differences:
        raise ValueError(f"{problem}: {'; '.join(differences)}")


def encode_generator(state: torch.Tensor | None) -> str | None:
    return None if state is None else base64.b64encode(zlib.compress(state.numpy().tobytes())).decode()


def decode_generator(text: str | None) -> torch.Tensor | None:
    if text is None:
        return None
    raw = zlib.decompressobj().decompress(base64.b64decode(text), _GENERATOR_BYTES)
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


def after_batches(state: State, batches: int) -> State:
    return {**state, "batches": batches}


def before_last_batch(state: State) -> State:
    return after_batches(state, state["batches"] - 1)


def next_epoch(state: State) -> State:
    return {**state, "epoch": state["epoch"] + 1, "batches": 0}
