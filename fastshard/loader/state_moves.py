"""Moves a saved state to where a trainer stands, which is not always where its loader does."""

from __future__ import annotations

from typing import Any


def after_batches(state: dict[str, Any], batches: int) -> dict[str, Any]:
    """The same epoch, at another batch. Keys, marks and datasets' own states hold only where they were taken."""
    return {**state, "batches": batches, "keys": None, "marks": None, "dataset_states": None}


def before_last_batch(state: dict[str, Any]) -> dict[str, Any]:
    return after_batches(state, state["batches"] - 1)


def next_epoch(state: dict[str, Any]) -> dict[str, Any]:
    moved = {**after_batches(state, 0), "epoch": state["epoch"] + 1, "earlier_layouts": [], "sampler_generator": None}
    return {**moved, "loader": next_epoch(state["loader"])} if "loader" in state else moved
