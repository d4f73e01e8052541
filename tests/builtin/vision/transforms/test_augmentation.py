import pytest
import torch
from builtin.fake_run import run_on
from torchvision.transforms.v2 import functional

from pipetrain import Batch, InputError
from pipetrain.builtin.vision.transforms import cutout, flip, random_crop

IMAGE = torch.arange(1, 2 * 5 * 6 + 1, dtype=torch.uint8).view(2, 5, 6)


def copies_through(transform, count=200, seed=0, image=IMAGE):
    batch = Batch(image.repeat(count, 1, 1, 1), "labels", count)
    result = transform.transform_batch(batch, torch.Generator().manual_seed(seed))
    assert batch.input.equal(image.expand_as(batch.input))
    assert (result.input.dtype, *result[1:]) == (image.dtype, "labels", count)
    return result.input


def distinct(images):
    return {tuple(image.flatten().tolist()) for image in images}


@pytest.mark.parametrize(
    ("mode", "torchvision_mode"),
    [("constant", "constant"), ("reflect", "reflect"), ("replicate", "edge")],
)
def test_crops_are_all_the_windows_of_the_padded_image(mode, torchvision_mode):
    padded = functional.pad(IMAGE, [1], padding_mode=torchvision_mode)
    windows = [functional.crop(padded, top, left, 5, 6) for top in range(3) for left in range(3)]
    assert distinct(
        copies_through(random_crop(run_on(), padding=1, padding_mode=mode))
    ) == distinct(windows)


@pytest.mark.parametrize("direction", ["horizontal", "vertical"])
def test_each_image_is_flipped_by_its_own_draw(direction):
    mirrored = getattr(functional, f"{direction}_flip")(IMAGE)
    images = copies_through(flip(run_on(), p=0.25, direction=direction))
    assert distinct(images) == distinct([IMAGE, mirrored])
    assert 30 < sum(image.equal(mirrored) for image in images) < 70


def test_cutout_blacks_out_one_patch_about_any_pixel():
    expected = [IMAGE]
    for row in range(5):
        for column in range(6):
            expected.append(IMAGE.clone())
            expected[-1][:, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 1] = 0
    assert distinct(copies_through(cutout(size=(3, 2), p=0.9), 600)) == distinct(expected)


@pytest.mark.parametrize("transform", [random_crop(run_on()), flip(run_on()), cutout(size=2)])
def test_draws_come_from_the_given_generator_alone(transform):
    before = torch.get_rng_state()
    first = copies_through(transform)
    assert copies_through(transform, image=IMAGE / 255).equal(first / 255)
    assert not copies_through(transform, seed=1).equal(first)
    assert torch.get_rng_state().equal(before)


def test_a_batch_that_is_not_images_is_refused():
    with pytest.raises(InputError, match=r"not \(4, 3\)"):
        flip(run_on()).transform_batch(Batch(torch.zeros(4, 3), None, 4), torch.Generator())
