"""The native draws are torch's, and leave the generator where torchvision leaves it."""

import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision_reference import seeded

from fastshard.vision._draws import Draws, NativeDraws, native_draws_match_torch
from fastshard.vision._geometry import Geometry, RandomResizedCrop, lay_out
from fastshard.vision.fusion import fuse_transform


def test_the_installed_torch_allows_native_draws_and_the_check_leaves_no_trace():
    torch.manual_seed(7)
    torch.randn(3)  # leaves a cached normal in the state
    state = torch.get_rng_state()
    assert native_draws_match_torch()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.initial_seed() == 7


@pytest.mark.parametrize("kind", [Draws, NativeDraws])
def test_draws_equal_torchs_across_several_twists_and_can_be_undone(kind):
    expected, expected_state = seeded(3, lambda: [torch.randint(limit, ()).item() for limit in range(1, 2000)])
    start = seeded(3, lambda: None)[1]
    draws = kind()
    assert [draws.below(limit) for limit in range(1, 2000)] == expected
    draws.commit()
    assert torch.equal(torch.get_rng_state(), expected_state)
    draws.undo()
    assert torch.equal(torch.get_rng_state(), start)


@pytest.mark.parametrize("api", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("scale, ratio", [((0.08, 1), (3 / 4, 4 / 3)), ((0.9, 1), (2, 3)), ((0.9, 1.5), (0.3, 0.4))])
def test_random_resized_crop_picks_the_same_boxes(api, scale, ratio):
    rows, columns = torch.meshgrid(torch.arange(45.0), torch.arange(60.0), indexing="ij")
    coordinates = torch.stack([rows, columns, rows])
    transform = api.Compose([api.RandomResizedCrop(4, scale, ratio), api.RandomVerticalFlip(0.3)])
    fused = fuse_transform(transform)
    expected, expected_state = seeded(0, lambda: torch.stack([transform(coordinates) for _ in range(300)]))
    actual, state = seeded(0, lambda: torch.stack([fused(coordinates) for _ in range(300)]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    assert torch.equal(state, expected_state)


def test_sizes_near_a_rounding_tie_are_torchs():
    # At this size a float32's last bit often decides the rounding.
    side, scale, ratio = 3_000_000, (0.08, 1.0), (3 / 4, 4 / 3)
    image = torch.empty(1, 1, 1).expand(3, side, side)
    for seed in range(200):
        box, expected_state = seeded(seed, v1.RandomResizedCrop.get_params, image, scale, ratio)
        geometry, state = seeded(seed, lay_out, (RandomResizedCrop((4, 4), scale, ratio),), Geometry(side, side))
        assert torch.equal(state, expected_state)
        assert geometry.resized_box == box
