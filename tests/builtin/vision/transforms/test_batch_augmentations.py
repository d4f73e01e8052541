import colorsys

import numpy as np
import pytest
import tomli_w
import torch
from builtin.fake_run import run_on
from image_kit import everything, pets, pipeline
from torchvision.transforms.v2 import functional

import pipetrain
from pipetrain import Batch, DataInfo, InputError
from pipetrain.builtin.vision.data import folder
from pipetrain.builtin.vision.transforms import (
    batch_ops,
    color_jitter,
    cutmix,
    cutout,
    flip,
    mixup,
    random_crop,
    resized_crop,
)

COUNT = 64
RUN = run_on(DataInfo(task="classification", classes=[str(number) for number in range(COUNT)]))
ALL = {
    "resized_crop": resized_crop(RUN),
    "color_jitter": color_jitter(hue=0.1),
    "mixup": mixup(RUN),
    "cutmix": cutmix(RUN),
    "flip": flip(RUN),
    "random_crop": random_crop(RUN, padding_mode="reflect"),
    "cutout": cutout(),
}
NO_JITTER = {"brightness": 0, "contrast": 0, "saturation": 0}


def through(transform, images, target=None, seed=0):
    before = images.clone()
    target = torch.arange(len(images)) if target is None else target
    batch = transform.transform_batch(
        Batch(images, target, len(images)), torch.Generator().manual_seed(seed)
    )
    assert images.equal(before)
    assert (batch.input.shape, batch.input.dtype) == (images.shape, images.dtype)
    return batch


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("channels", [1, 3])
def test_type_layout_and_kernel_change_nothing_but_rounding(name, channels, monkeypatch):
    images = noise(COUNT, channels, 20, 28)
    expected = through(ALL[name], images / 255)
    assert not through(ALL[name], images / 255, seed=1).input.equal(expected.input)
    state = torch.get_rng_state()
    for threshold in (0, 10**9):
        monkeypatch.setattr(batch_ops, "_MIN_LOOP_PIXELS", threshold)
        for stored in (images, images.contiguous(memory_format=torch.channels_last)):
            found = through(ALL[name], stored)
            torch.testing.assert_close(found.input / 255, expected.input, rtol=0, atol=1.1 / 255)
            assert found.target.equal(expected.target)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("shape", [(1, 3, 9, 9), (COUNT, 3, 160, 160)])
def test_a_lone_image_and_a_large_batch_stay_as_flat_as_they_were(name, shape):
    images = torch.full(shape, 77, dtype=torch.uint8)
    result = through(ALL[name], images).input
    assert all(len(set(image.unique().tolist()) - {0}) == 1 for image in result[:: COUNT - 1])


def test_resized_crops_are_torchvisions_of_boxes_within_the_bounds():
    height, width = 40, 60
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    image = torch.stack([y, x, noise(height, width)]).float()
    crops = through(
        resized_crop(RUN, scale=(0.2, 0.6), ratio=(0.5, 1.0)), image.repeat(200, 1, 1, 1)
    )
    boxes = []
    for crop in crops.input:
        (top, left), (bottom, right) = (
            crop[:2, corner, corner].round().int().tolist() for corner in (0, -1)
        )
        boxes.append(box := (top, left, bottom - top + 1, right - left + 1))
        expected = functional.resized_crop(image, *box, [height, width], antialias=False)
        torch.testing.assert_close(crop, expected, rtol=0, atol=0.01)
    top, left, tall, wide = np.array(boxes).T
    area, stretch = tall * wide / (height * width), (wide / width) / (tall / height)
    assert (area.min(), area.max()) == pytest.approx((0.2, 0.6), abs=0.03)
    assert (stretch.min(), stretch.max()) == pytest.approx((0.5, 1.0), abs=0.05)
    assert (top.min(), left.min(), (top + tall).max(), (left + wide).max()) == (0, 0, height, width)


def test_bounds_in_the_wrong_order_are_refused():
    with pytest.raises(InputError, match="smaller bound comes first"):
        resized_crop(RUN, scale=(1.0, 0.5))


@pytest.mark.parametrize("change", NO_JITTER)
def test_each_colour_change_is_torchvisions_with_a_factor_for_each_image(change):
    image, adjust = noise(3, 6, 6) / 1020 + 0.35, getattr(functional, f"adjust_{change}")
    results = through(color_jitter(**NO_JITTER | {change: 0.4}), image.repeat(200, 1, 1, 1)).input
    direction = image - adjust(image, 0.0)
    factors = 1 + ((results - image) * direction).sum((1, 2, 3)) / direction.square().sum()
    for result, factor in zip(results, factors.tolist(), strict=True):
        torch.testing.assert_close(result, adjust(image, factor), rtol=0, atol=1e-3)
    assert (factors.min(), factors.max()) == pytest.approx((0.6, 1.4), abs=0.02)


def test_hue_turns_both_ways_by_about_its_amount_and_keeps_the_luma():
    image = torch.tensor(colorsys.hsv_to_rgb(0.5, 0.3, 0.6)).view(1, 3, 1, 1)
    results = through(color_jitter(**NO_JITTER, hue=0.25), image.repeat(300, 1, 1, 1)).input
    hues = [colorsys.rgb_to_hsv(*pixel.flatten().tolist())[0] for pixel in results]
    assert (min(hues), max(hues)) == pytest.approx((0.25, 0.75), abs=0.05)
    grey = functional.rgb_to_grayscale
    assert (grey(results) - grey(image)).abs().max() < 1e-3


@pytest.mark.parametrize(
    "transform", [color_jitter(p=0.25), mixup(RUN, alpha=50, p=0.25)], ids=["jitter", "mixup"]
)
def test_p_is_the_fraction_of_images_that_change(transform):
    images = noise(800, 3, 4, 4)
    result = through(transform, images, torch.zeros(800, dtype=torch.long)).input
    assert (result != images).flatten(1).any(1).float().mean() == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("names", [["mixup"], ["cutmix"], ["cutmix", "mixup"]])
def test_soft_targets_say_how_much_of_each_image_is_there(names):
    shades = torch.rand(COUNT, generator=torch.Generator().manual_seed(0))
    batch = Batch(shades.view(-1, 1, 1, 1).repeat(1, 3, 10, 14), None, COUNT)
    for seed, name in enumerate(names):
        batch = through(ALL[name], batch.input, batch.target, seed)
    torch.testing.assert_close(batch.target.sum(1), torch.ones(COUNT))
    torch.testing.assert_close(batch.input.mean((1, 2, 3)), batch.target @ shades)
    assert len(batch.target.diagonal().unique()) > COUNT / 3


def test_mixup_weights_follow_the_beta_distribution_and_mix_regression_targets():
    rows = torch.eye(2000)
    batch = through(mixup(run_on(DataInfo(task="regression")), alpha=2), rows, torch.arange(2000.0))
    weights = batch.input.diagonal()
    assert (weights.mean(), weights.var()) == pytest.approx((0.5, 1 / 20), rel=0.1)
    torch.testing.assert_close(batch.target, batch.input @ torch.arange(2000.0))


def test_masks_and_tokens_are_not_mixed():
    with pytest.raises(InputError, match="one class for each sample"):
        through(ALL["cutmix"], noise(2, 3, 4, 4), torch.zeros(2, 4, 4, dtype=torch.long))
    with pytest.raises(InputError, match="floats or of uint8"):
        through(ALL["mixup"], torch.zeros(2, 4, dtype=torch.long))


def test_a_torchvision_transform_from_toml_draws_for_each_sample(tmp_path):
    root = pets(tmp_path / "photos")
    (tmp_path / "spy.py").write_text(
        "import torch\n"
        "class Spy:\n"
        "    def transform_batch(self, batch, generator):\n"
        f"        torch.save(batch.input, {str(tmp_path / 'seen.pt')!r})\n"
        "        return batch\n"
    )
    tables = pipeline(root, run={"length": "1 step"})
    tables["loader"] = {
        "batch_size": 16,
        "shuffle": False,
        "augment": [
            {"use": "torchvision.transforms.v2:RandomRotation", "degrees": [90, 90]},
            {"use": "torchvision.transforms.v2:RandomInvert", "p": 0.5},
            {"use": "./spy.py:Spy"},
        ],
    }
    (tmp_path / "pipeline.toml").write_text(tomli_w.dumps(tables))
    pipetrain.train(tmp_path / "pipeline.toml", out=tmp_path / "run")
    turned = everything(folder(root=root, size=8, cache=tmp_path / "cache").train)[0].rot90(
        1, (2, 3)
    )
    seen = torch.load(tmp_path / "seen.pt")
    kept, inverted = ((seen == candidate).flatten(1).all(1) for candidate in (turned, 255 - turned))
    assert (kept ^ inverted).all()
    assert 0 < kept.sum() < 16


@pytest.mark.slow
def test_an_augmented_run_is_the_same_resumed_and_with_workers(tmp_path):
    uses = [f"vision.{name}" for name in ALL] + ["torchvision.transforms.v2:TrivialAugmentWide"]
    tables = pipeline(pets(tmp_path / "photos"), size=160, augment=[{"use": use} for use in uses])
    unbroken = pipetrain.train(tables, out=tmp_path / "whole", overrides={"loader.workers": 0})
    pipetrain.train(
        tables, out=tmp_path / "cut", overrides={"run.length": "3 steps", "loader.workers": 2}
    )
    cut = pipetrain.resume(tmp_path / "cut", overrides={"run.length": "4 steps"})
    assert cut.train["loss"].tolist() == unbroken.train["loss"].tolist()
