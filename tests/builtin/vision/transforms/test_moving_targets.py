"""Masks and image targets move with their input, as torchvision's tv_tensors do."""

import random

import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from task_kit import echoing, scores_of
from torch import nn
from torch.nn import functional
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import pipetrain
from pipetrain import InputError

pytestmark = pytest.mark.slow
HEIGHT, WIDTH, VOID = 12, 16, 255


def coordinates(count=12, height=HEIGHT, width=WIDTH):
    """Each pixel holds its row, its column and its sample, counted from 1. Padding is 0."""
    grids = torch.meshgrid(
        *(torch.arange(1.0, length + 1) for length in (count, height, width)), indexing="ij"
    )
    return torch.stack([grids[1], grids[2], grids[0]], dim=1)


def random_masks(count=12, height=HEIGHT, width=WIDTH):
    return torch.randint(3, (count, height, width), generator=torch.Generator().manual_seed(0))


def augmented(inputs, targets, augment, **task):
    """The inputs and targets that the model is trained on, in the samples' order."""
    seen = []

    def step(run: pipetrain.RunView):
        def call(batch, update):
            seen.append(batch)
            update(lambda part: pipetrain.Outcome({"main": run.models["main"].gain * 0}, None))

        return call

    kind = "image_to_image" if targets.is_floating_point() else "segmentation"
    pipeline = echoing(inputs, targets, "mse", step={"use": step}, task={"use": kind} | task)
    del pipeline["loss"], pipeline["data"]["valid"]
    pipeline["loader"] = {"augment": augment, "shuffle": False, "batch_size": 64, "workers": 0}
    run = pipetrain.train(pipeline)
    return seen[0].input, seen[0].target, run


def as_target(values):
    return tv_tensors.Image(values) if values.is_floating_point() else tv_tensors.Mask(values)


TARGETS = {"masks": random_masks, "images": lambda: random_masks()[:, None] / 3}


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("direction", ["horizontal", "vertical"])
def test_flip_mirrors_the_target_with_its_input(kind, direction):
    inputs, targets = coordinates(), TARGETS[kind]()
    moved, found, _ = augmented(inputs, targets, [{"use": "vision.flip", "direction": direction}])
    flipped = (moved != inputs).flatten(1).any(1)
    assert 0 < flipped.sum() < len(inputs)
    flip = getattr(v2.functional, f"{direction}_flip")
    for target, moved_target, is_flipped in zip(targets, found, flipped, strict=True):
        assert torch.equal(moved_target, flip(as_target(target)) if is_flipped else target)


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize(
    ("mode", "torchvision_mode"),
    [("constant", "constant"), ("reflect", "reflect"), ("replicate", "edge")],
)
def test_random_crop_pads_masks_with_the_ignored_label(kind, mode, torchvision_mode):
    inputs, targets = coordinates(), TARGETS[kind]()
    crop = {"use": "vision.random_crop", "padding": 3, "padding_mode": mode}
    task = {"ignore_index": VOID} if kind == "masks" else {}
    moved, found, _ = augmented(inputs, targets, [crop], **task)
    for image, target, moved_target in zip(moved, targets, found, strict=True):
        top, left = (int(value) - 1 - 6 + 3 for value in image[:2, 6, 6])
        padded = v2.functional.pad(as_target(target), [3], VOID if task else 0, torchvision_mode)
        assert torch.equal(moved_target, v2.functional.crop(padded, top, left, HEIGHT, WIDTH))
    assert (found == VOID).any() == (kind == "masks" and mode == "constant")


@pytest.mark.parametrize("kind", TARGETS)
def test_resized_crop_crops_the_target_with_its_input(kind):
    inputs, targets = coordinates(), TARGETS[kind]()
    moved, found, _ = augmented(inputs, targets, [{"use": "vision.resized_crop"}])
    assert found.dtype == targets.dtype
    assert not torch.equal(found, targets)
    for image, target, moved_target in zip(moved, targets, found, strict=True):
        (top, left), (bottom, right) = (
            image[:2, corner, corner].round().int().tolist() for corner in (0, -1)
        )
        part = v2.functional.crop(
            as_target(target), top - 1, left - 1, bottom - top + 1, right - left + 1
        )
        # torchvision's plain "nearest" is off by half a pixel from its own bilinear images.
        mode = v2.InterpolationMode("nearest-exact" if kind == "masks" else "bilinear")
        part = part.as_subclass(torch.Tensor).reshape(1, *part.shape[-2:])
        expected = v2.functional.resize(part, [HEIGHT, WIDTH], mode, antialias=False)
        torch.testing.assert_close(
            moved_target, expected.reshape(moved_target.shape), atol=1e-5, rtol=0
        )


def test_cutmix_pastes_the_same_patch_of_the_mask():
    inputs, targets = coordinates(), random_masks()
    moved, found, _ = augmented(inputs, targets, [{"use": "vision.cutmix"}])
    assert not torch.equal(moved, inputs)
    assert torch.equal(found, targets.gather(0, moved[:, 2].long() - 1))


@pytest.mark.parametrize("name", ["flip", "random_crop", "resized_crop"])
def test_a_target_of_twice_the_resolution_moves_in_proportion(name):
    inputs = coordinates()
    targets = functional.interpolate(inputs, scale_factor=2, mode="bilinear")
    options = {"padding_mode": "replicate"} if name == "random_crop" else {}
    moved, found, _ = augmented(inputs, targets, [{"use": f"vision.{name}"} | options])
    assert (moved - inputs).abs().max() > 2
    assert (functional.avg_pool2d(found, 2) - moved).abs().max() < 0.51


TORCHVISION = {
    "flip": lambda lib, fill: lib.RandomHorizontalFlip(),
    "crop": lambda lib, fill: lib.RandomCrop((HEIGHT, WIDTH), padding=3, **fill),
    "rotation": lambda lib, fill: lib.RandomRotation(40, **fill),
    "affine": lambda lib, fill: lib.RandomAffine(20, (0.2, 0.2), (0.8, 1.2), **fill),
    "perspective": lambda lib, fill: lib.RandomPerspective(**fill),
    "resized": lambda lib, fill: lib.RandomResizedCrop((8, 8)),
    "several": lambda lib, fill: lib.Compose(
        [
            lib.RandomApply([lib.RandomRotation(30, **fill)]),
            lib.ColorJitter(0.3),
            lib.RandomVerticalFlip(),
        ]
    ),
}


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("lib", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvisions_transforms_move_the_target_as_for_tv_tensors(name, lib, kind, monkeypatch):
    inputs, targets, states = coordinates() / 20, TARGETS[kind](), []
    if name == "several" and kind == "images":
        inputs = inputs[:, :1]
    real = torch.set_rng_state

    def set_rng_state(state):
        states.append(state)
        real(state)

    monkeypatch.setattr(torch, "set_rng_state", set_rng_state)
    task = {"ignore_index": VOID} if kind == "masks" else {}
    moved, found, _ = augmented(inputs, targets, [TORCHVISION[name](lib, {})], **task)
    monkeypatch.undo()

    fill = {"fill": {tv_tensors.Mask: VOID, "others": 0}}
    reference = TORCHVISION[name](v2, fill)
    if name == "several":  # An image target is moved, but its colours are left alone.
        jitter = reference.transforms[1]
        reference.transforms[1] = lambda *pair: (jitter(pair[0]), pair[1])

    def expected(state):
        torch.set_rng_state(state)
        pairs = zip(map(tv_tensors.Image, inputs), map(as_target, targets), strict=True)
        return [torch.stack(side) for side in zip(*(reference(*p) for p in pairs), strict=True)]

    # The state that the run drew from is the one that gives its inputs.
    matches = [both for both in map(expected, states) if torch.equal(both[0], moved)]
    assert matches
    assert torch.equal(found, matches[0][1])
    assert not torch.equal(found, targets)


def test_a_transform_that_cannot_move_the_target_is_refused():
    with pytest.raises(InputError, match="cannot move the target"):
        augmented(coordinates(), random_masks(), [v2.RandAugment()])


@pytest.mark.parametrize(
    "function",
    [
        torch.fliplr,
        lambda image: image.flip(-1) if random.random() < 0.2 else image,
        lambda image: image.roll(int(torch.randint(4, ())), -1),
        lambda image: image[:, 1:, 4:],
        lambda image: image.transpose(-1, -2),
    ],
)
def test_a_function_that_moves_pixels_and_leaves_the_target_behind_is_refused(function):
    with pytest.raises(InputError, match="moves pixels, but is given the input alone"):
        augmented(coordinates(), random_masks(), [v2.Lambda(function)])


@pytest.mark.parametrize(
    "function",
    [
        lambda image: image + torch.randn_like(image),
        lambda image: (image - image.mean()) / image.std(),
        lambda image: image.flip(0),
        lambda image: functional.avg_pool2d(image, 5, 1, 2),
        lambda image: functional.avg_pool2d(image, 2),
        lambda image: v2.RandomErasing(p=1)(image),
    ],
)
def test_a_function_that_leaves_pixels_in_place_trains_with_no_note(function):
    _, targets, run = augmented(coordinates(), random_masks(), [v2.Lambda(function)])
    assert torch.equal(targets, random_masks())
    assert "input alone" not in " ".join(run.attributes["task"]["assumed"])


def test_a_function_whose_draws_cannot_be_repeated_is_named():
    function = v2.Lambda(lambda image: image + random.SystemRandom().random())
    *_, run = augmented(coordinates(), random_masks(), [function])
    assert "is given the input alone" in " ".join(run.attributes["task"]["assumed"])


@pytest.mark.parametrize(
    "augment",
    [
        {"use": "vision.flip"},
        {"use": "vision.random_crop", "padding": 2},
        {"use": "vision.cutmix"},
        {"use": "torchvision.transforms:RandomHorizontalFlip"},
        {"use": "torchvision.transforms.v2:RandomRotation", "degrees": [-90, 90]},
    ],
)
@pytest.mark.parametrize("loss", ["cross_entropy", "bce"])
def test_a_perfect_model_stays_perfect_with_no_task_table(augment, loss):
    masks = (random_masks() > 0).to(torch.uint8)
    scores = functional.one_hot(masks.long()).movedim(-1, 1).float()
    scores = scores if loss == "cross_entropy" else scores[:, 1:] - scores[:, :1]
    run = pipetrain.train(echoing(scores, masks, loss, loader={"augment": [augment]}))
    assert scores_of(run, "train")["accuracy"] == 1


def test_a_class_for_each_sample_is_left_alone():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * HEIGHT * WIDTH, 3))
    labels, seen = torch.arange(12) % 3, []

    def loss(output, target):
        seen.append(target)
        return functional.cross_entropy(output, target)

    loader = {"augment": [{"use": "vision.flip"}, v2.RandomRotation(9)], "shuffle": False}
    pipetrain.train(
        echoing(coordinates(), labels, loss, model=model, loader=loader | {"workers": 0})
    )
    assert torch.equal(seen[0], labels)
