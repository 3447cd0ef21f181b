"""Results are written into their batches, and nothing that the program can see tells the difference."""

import random

import pytest
import torch
from torchvision.transforms import functional as F
from vision_reference import picture

from fastshard import DataLoader, DataPipeline
from fastshard.pool.collate import default_collate
from fastshard.pool.rows import Rows
from fastshard.stages.batches import Batched, default_collation_fn

LAYOUT = (3, 64, 64), torch.float32, False


def make(rows, value, layout=LAYOUT):
    return rows.allocate(*layout)[0].fill_(value)


def stack(samples):
    """Whether stacking copied nothing."""
    expected, addresses = torch.stack(samples), [sample.data_ptr() for sample in samples]
    batch = default_collate(samples)
    assert torch.equal(batch, expected)
    return sum(row.data_ptr() == address for row, address in zip(batch, addresses)) > len(samples) // 2


@pytest.mark.parametrize("layout", [LAYOUT, ((3, 64, 96), torch.bfloat16, True)])
def test_each_view_gets_a_batch_of_its_own_and_steps_between_get_none(layout):
    rows, hits = Rows(), []
    for _ in range(3):
        samples = [[make(rows, 3 * n + step, layout) for step in range(3)][::2] for n in range(8)]
        hits.append([stack(list(column)) for column in zip(*samples)])
        del samples
    assert hits == [[False, False], [True, True], [True, True]]
    assert [rows.allocate(*layout)[1] for _ in range(3)] == [True, False, True]


@pytest.mark.parametrize(("views", "hits"), [(1, [True, True]), (2, [False, True])])
def test_a_guess_places_the_first_batch_and_a_wrong_one_does_no_harm(views, hits):
    rows, found = Rows(), []
    rows.first_batch = 8
    for _ in range(2):
        samples = [[make(rows, views * n + view) for view in range(views)] for n in range(8)]
        found.append({stack(list(column)) for column in zip(*samples)})
        assert [float(view.mean()) for sample in samples for view in sample] == list(range(8 * views))
        del samples
    assert found == [{hit} for hit in hits]


def test_a_sample_that_was_replaced_is_copied_to_its_row():
    rows = Rows()
    hits = [stack([make(rows, n) + 9 if n == 2 else make(rows, n) for n in range(8)]) for _ in range(3)]
    assert hits == [False, True, True]


def test_whatever_happens_to_samples_no_tensor_changes():
    draw, rows, held, waiting = random.Random(0), Rows(), [], []
    for number in range(3000):
        sample, chance = make(rows, number), draw.random()
        if chance < 0.004:
            held.append((sample, sample.clone()))
        if chance > 0.002:
            waiting.append(-sample if draw.random() < 0.1 or chance < 0.004 else sample)
        del sample
        if len(waiting) == (5 if number // 500 % 2 else 4):
            if draw.random() < 0.05:
                draw.shuffle(waiting)
            expected = torch.stack(waiting)
            held.append((default_collate(waiting), expected))
            if draw.random() < 0.05:
                default_collate(waiting).zero_()
            waiting = []
    assert all(torch.equal(*pair) for pair in held)


class Keeping(torch.utils.data.Dataset):
    """Labels each sample with whether those that it has kept are unchanged."""

    def __init__(self, keep):
        self.keep, self.kept = keep, []

    def __len__(self):
        return 24

    def __getitem__(self, index):
        is_intact = all(torch.equal(*pair) for pair in self.kept)
        image = F.to_tensor(picture(64, 64, index % 4))
        held = image[:1] if self.keep == "a view" else image
        self.kept = [*self.kept * (self.keep == "all"), (held, held.clone())]
        return image, is_intact


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("keep", ["all", "the last", "a view"])
def test_changing_a_batch_does_not_reach_the_samples_that_a_dataset_keeps(keep, workers):
    for images, are_intact in DataLoader(Keeping(keep), 4, num_workers=workers):
        assert are_intact.all()
        assert torch.equal(images[3], F.to_tensor(picture(64, 64, 3)))
        images.zero_()


@pytest.mark.parametrize("keep", ["all", "the last"])
def test_nor_does_changing_it_in_collate_fn(keep):
    def collate(samples):
        images, are_intact = torch.utils.data.default_collate(samples)
        return images.zero_(), are_intact

    assert all(are_intact.all() for _, are_intact in DataLoader(Keeping(keep), 4, num_workers=1, collate_fn=collate))


@pytest.mark.parametrize("stock", [torch.utils.data.default_collate, default_collation_fn])
def test_a_collate_fn_that_mixes_into_its_batch_reads_unchanged_samples(stock):
    def mix(samples):
        images = stock(samples)[0]
        for row, (other, _) in zip(images, reversed(samples)):
            row += other
        return images

    originals = torch.stack([F.to_tensor(picture(64, 64, seed)) for seed in range(4)])
    for images in DataLoader(Keeping("the last"), 4, num_workers=1, collate_fn=mix, timeout=60):
        assert torch.equal(images, originals + originals.flip(0))


@pytest.mark.parametrize("stock", [torch.utils.data.default_collate, default_collation_fn])
def test_a_stage_that_changes_batches_does_not_reach_a_kept_sample(stock):
    kept = []

    def samples():
        for index in range(24):
            image = F.to_tensor(picture(64, 64, index % 4))
            if index == 13:
                kept.append(image)
            yield (image,)

    assert len(list(DataPipeline(samples, Batched(4, stock), lambda batches: (b[0].zero_() for b in batches)))) == 6
    assert torch.equal(kept[0], F.to_tensor(picture(64, 64, 1)))
