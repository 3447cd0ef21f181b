"""albumentations' own generators follow the loader's seeds."""

import os

import numpy as np
import pytest
from itemlib import Items
from shardlib import make_shards

from fastshard import DataLoader, WebDataset

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
import albumentations as A

IMAGE = np.full((8, 8, 3), 0.5, np.float32)


def augmenter(seed=None):
    transform = A.Compose([A.RandomBrightnessContrast(p=1), A.OneOf([A.GaussNoise()], p=1)], seed=seed)
    return lambda _: float(transform(image=IMAGE)["image"].astype(float).sum())


def two_epochs(dataset, **options):
    loader = DataLoader(dataset, batch_size=2, **options)
    return [value for _ in range(2) for batch in loader for value in batch.tolist()]


@pytest.mark.parametrize("seed", [None, 137])
def test_workers_and_epochs_do_not_repeat_draws(seed):
    assert len(set(two_epochs(Items(8, augmenter(seed)), num_workers=2))) == 16


def test_draws_follow_from_the_seed_whatever_the_number_of_workers(tmp_path):
    shards = make_shards(tmp_path, [8])
    for dataset in (lambda: WebDataset(shards).map(augmenter()), lambda: Items(8, augmenter())):
        here, there, other = (two_epochs(dataset(), num_workers=n, seed=seed) for n, seed in [(0, 1), (2, 1), (0, 2)])
        assert here == there != other
        assert len(set(here)) == 16
    assert not hasattr(A.BasicTransform, "py_random")


def test_a_transform_that_is_seeded_while_loading_keeps_that_seed():
    dataset = Items(8, lambda index: augmenter(seed=index)(index))
    assert two_epochs(dataset, num_workers=1) == [dataset[index] for index in range(8)] * 2
