"""Imports the extensions that are compiled once for each instruction set."""

from __future__ import annotations

import importlib
from typing import Any

from fastshard.vision.jpeg._scan import instruction_sets


def load_build(package: str, name: str, instruction_set: str = instruction_sets()[0]) -> Any:
    """By default, the best build that this processor can run."""
    return importlib.import_module(f"{package}._{name}_{instruction_set}")
