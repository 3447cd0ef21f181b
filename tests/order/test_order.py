"""The generator, the reservoir and the plan."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.stats import chisquare

from fastshard.order._shuffle import Generator, mix_seed, permutation, shuffled
from fastshard.order.references import planned
from fastshard.plan.order import Block, Cutter


def plan(counts, interleave, capacity, seed):
    starts = np.cumsum([0, *counts])
    tables = [np.arange(start, stop).reshape(-1, 1) for start, stop in itertools.pairwise(starts)]
    return [int(row) for block in planned(tables, interleave, capacity, seed) for row in block[:, 0]]


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    generator = Generator(1234567)
    assert [generator.below(1 << 62) for _ in published] == [value >> 2 for value in published]


def test_output_is_pinned():
    assert list(shuffled(range(10), 4, 7, 4)) == [1, 0, 5, 2, 3, 4, 7, 8, 6, 9]
    assert plan([4, 3, 5], 2, 3, 7) == [0, 4, 1, 6, 8, 7, 2, 10, 3, 9, 11, 5]
    assert mix_seed(1, 2) == 13608149317741381227


def test_seed_and_epoch_are_hashed_not_added():
    assert len({mix_seed(seed, epoch) for seed in range(-5, 50) for epoch in range(50)}) == 55 * 50


@pytest.mark.parametrize(
    "order", [lambda seed: shuffled(range(4), 4, seed, 4), lambda seed: plan([1, 3], 1, 4, seed)], ids=["items", "plan"]
)
def test_a_full_reservoir_is_uniform_over_permutations(order):
    seen = Counter(tuple(order(mix_seed(seed))) for seed in range(12_000))
    assert len(seen) == 24
    assert chisquare(list(seen.values())).pvalue > 0.001


def test_open_shards_are_drawn_uniformly():
    shards = np.array(plan([10_000] * 20, 16, 0, 3)[:32_000]) // 10_000
    assert set(shards) == set(range(16))
    assert chisquare(np.bincount(shards)).pvalue > 0.001


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 40), max_size=12), st.integers(1, 6), st.integers(0, 100), st.integers(0, 2**64 - 1))
def test_a_plan_holds_each_sample_once(counts, interleave, capacity, seed):
    assert sorted(plan(counts, interleave, capacity, seed)) == list(range(sum(counts)))


def test_shards_are_opened_only_when_needed():
    tables = iter([np.zeros((10, 1), np.int64)] * 1000)
    next(planned(tables, 4, 20, 0))
    assert len(list(tables)) > 990


@pytest.mark.parametrize("size", [1, 7])
def test_chunks_do_not_depend_on_blocks(size):
    rows = np.random.default_rng(0).integers(0, 100_000, (500, 6))
    for parts in (1, 3, 200, 700):
        cutter = Cutter(Block(part, {}) for part in np.array_split(rows, parts))
        chunks = list(iter(lambda cutter=cutter: cutter.take(size).tolist(), []))
        assert chunks == [rows[start : start + size].tolist() for start in range(0, 500, size)]


def test_a_permutation_is_uniform():
    seen = Counter(tuple(permutation(4, mix_seed(seed))) for seed in range(12_000))
    assert len(seen) == 24 and chisquare(list(seen.values())).pvalue > 0.001
