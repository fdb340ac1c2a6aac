import itertools

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as reference
from PIL import Image
from timm.data import create_transform

from pipeline.config import DataConfig
from pipeline.data.images.augment import (
    View,
    apply_jitter,
    draw_jitter,
    network_input,
    random_box,
    random_view,
    stack_views,
    swap_sides,
)
from pipeline.data.images.preprocessing import Preprocessing


@pytest.mark.parametrize(
    ("caption", "flipped"),
    [
        ("a bright light", "a bright light"),
        ("leftovers upright", "leftovers upright"),
        ("left of the right one", "right of the left one"),
        ("Left-hand side, RIGHT.", "Right-hand side, LEFT."),
    ],
)
def test_flip_swaps_whole_words_only(caption, flipped):
    assert swap_sides(caption) == flipped


def test_a_view_says_whether_it_was_flipped():
    ramp = Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (150, 1))).convert("RGB")
    data = DataConfig(image_size=32)
    views = [random_view(ramp, data, np.random.default_rng(seed)) for seed in range(400)]
    assert all(view.flipped == (view.pixels[0, 0, 0] > view.pixels[0, -1, 0]) for view in views)
    assert np.mean([view.flipped for view in views]) == pytest.approx(0.5, abs=0.07)
    assert np.mean([view.jitter is not None for view in views]) == pytest.approx(0.8, abs=0.06)


def test_crops_cover_a_fifth_of_the_image_or_more():
    x, y = np.meshgrid(np.arange(256), np.arange(256))
    image = Image.fromarray(np.stack([x, y, x], axis=-1).astype(np.uint8))
    crops = (random_view(image, DataConfig(), np.random.default_rng(n)).pixels for n in range(200))
    areas = [int(np.ptp(c[..., 0]) + 1) * int(np.ptp(c[..., 1]) + 1) / 256**2 for c in crops]
    assert 0.19 < min(areas) < 0.23 and max(areas) > 0.9


@pytest.mark.parametrize("size", [(1, 1), (3, 90), (120, 77), (900, 700)])
@pytest.mark.parametrize(("name", "levels"), [("bilinear", 1), ("bicubic", 2), ("lanczos", 0)])
def test_a_random_view_is_pillows_resized_crop(size, name, levels):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    ours = random_view(
        image, DataConfig(flip=0, interpolation=name), np.random.default_rng(1)
    ).pixels
    box = random_box(*image.size, DataConfig.min_crop_area, np.random.default_rng(1))
    theirs = np.asarray(image.crop(box).resize((224, 224), Image.Resampling[name.upper()]))
    assert np.abs(ours.astype(int) - theirs).max() <= levels


def test_a_very_thin_image_is_cropped_without_resizing_all_of_it():
    pixels = np.zeros((2, 200_000, 3), np.uint8)
    pixels[:, 99_990:100_010] = 200
    crop = Preprocessing().centre_crop(Image.fromarray(pixels))
    assert crop.shape == (224, 224, 3) and (crop == 200).all()


@pytest.mark.parametrize("seed", range(24))
def test_batched_jitter_equals_torchvisions_changes_in_the_drawn_order(seed):
    image = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(seed))
    random = np.random.default_rng(seed)
    factors = [*(1 + 0.4 * random.uniform(-1, 1, 3)), random.uniform(-0.1, 0.1)]
    expected = image
    for change in random.permutation(4):
        name = ("brightness", "contrast", "saturation", "hue")[change]
        expected = getattr(reference, f"adjust_{name}")(expected, factors[change])
    program = torch.from_numpy(draw_jitter(np.random.default_rng(seed)))
    assert torch.allclose(apply_jitter(image[None], program[None])[0], expected, atol=5e-4)


@pytest.mark.parametrize("jitter", [False, True])
def test_an_unjittered_view_is_only_normalised(jitter):
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    expected = reference.normalize(reference.to_tensor(pixels), mean, std)
    batch = network_input(stack_views([View(pixels)], jitter=jitter))
    assert torch.allclose(batch[0], expected, atol=1e-5)
    assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_the_centre_crop_is_timms(mode, name):
    shapes = (331, 250), (250, 333), (64, 64), (40, 1000), (31, 20), (900, 41)
    for shape, share in itertools.product(shapes, (0.5, 0.875, 0.95, 1.0, 1.15)):
        pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
        steps, image = Preprocessing(56, share, name, crop_mode=mode), Image.fromarray(pixels)
        options = {"interpolation": name, "crop_pct": share, "crop_mode": mode, "normalize": False}
        theirs = create_transform(56, **options)(image).permute(1, 2, 0)
        assert np.array_equal(steps.centre_crop(image), theirs), (shape, share)
