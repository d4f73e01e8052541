"""Which of a mask's values are classes: smoothed edges, stray pixels and rare classes."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from photo_kit import save
from PIL import Image, ImageDraw, ImageFilter
from pipeline_kit import in_empty_folder  # noqa: F401

from pipetrain import InputError
from pipetrain.api.reading import reading_as
from pipetrain.builtin.vision.data import masks

BINARY, LEVELS, NUMBERS = ([0, 255], [0, 128, 255], [0, 1, 2])
COLOURS = [[0, 0, 0], [0, 128, 0], [128, 0, 0], [128, 128, 0]]


def discs(classes, count=6):
    random, found = np.random.default_rng(0), []
    for _ in range(count):
        mask = Image.new("L", (96, 96))
        for number in range(1, classes):
            left, top = random.integers(8, 44, 2).tolist()
            ImageDraw.Draw(mask).ellipse([left, top, left + 48, top + 32], fill=number)
        found.append(np.array(mask))
    return found


def write(drawn, values=None, change=lambda image: image, suffix=".png"):
    for index, mask in enumerate(drawn):
        image = change(
            Image.fromarray(mask if values is None else np.array(values, np.uint8)[mask])
        )
        save(Path(f"d/masks/{index}{suffix}"), image)
        save(Path(f"d/images/{index}.png"), Image.new("L", image.size, index))


def read(**options):
    data = masks(SimpleNamespace(pipeline={}), root=Path("d"), size=8, cache=Path("c"), **options)
    found = data.train.full_size_targets(torch.arange(len(data.train)))
    return data, np.stack([mask.numpy() for mask in found])


def doubled(image):
    return image.resize((192, 192), Image.Resampling.BILINEAR)


def halved(image):
    return image.resize((48, 48), Image.Resampling.BILINEAR)


def blurred(image):
    return image.filter(ImageFilter.GaussianBlur(1))


@pytest.mark.parametrize("values", [BINARY, LEVELS, COLOURS])
@pytest.mark.parametrize(
    ("change", "suffix"), [(doubled, ".png"), (blurred, ".png"), (Image.Image.copy, ".jpg")]
)
def test_smoothed_edges_change_nothing(values, change, suffix):
    drawn = discs(len(values))
    write(drawn, values, change, suffix)
    # JPEG moves a colour by one, which may change the order of their codes.
    stated = (
        {f"c{index}": tuple(color) for index, color in enumerate(values)}
        if values is COLOURS
        else None
    )
    assert len(read()[0].classes) == len(values)
    found = read(classes=stated)[1]
    expected = np.stack(drawn).repeat(found.shape[1] // 96, 1).repeat(found.shape[1] // 96, 2)
    assert (found != expected).mean() < 0.003


@pytest.mark.parametrize("options", [{}, {"classes": ["ground", "disc"]}])
def test_black_and_white_is_cut_at_the_middle(options):
    write(discs(2), BINARY, halved)
    data, found = read(**options)
    assert (len(data.classes), data.preprocess.ignore_index) == (2, None)
    assert (
        found == [np.asarray(Image.open(f"d/masks/{index}.png")) >= 128 for index in range(6)]
    ).all()


def test_an_edge_between_two_classes_is_no_halo_of_a_third():
    drawn = [np.where(mask == index % 2 + 1, mask, 0) for index, mask in enumerate(discs(3))]
    write(drawn, LEVELS, halved)
    assert [np.unique(mask).tolist() for mask in read()[1]] == [[0, 1], [0, 2]] * 3


@pytest.mark.parametrize(
    ("values", "stray"),
    [
        (BINARY, 1),
        (BINARY, 128),
        (BINARY, 254),
        (LEVELS, 7),
        (NUMBERS, 3),
        (NUMBERS, 200),
        (NUMBERS, 255),
        (COLOURS, [9, 99, 9]),
    ],
)
@pytest.mark.parametrize("is_counted", [False, True])
def test_a_stray_pixel_changes_nothing(values, stray, is_counted):
    drawn = discs(len(values))
    dirty = [np.array(values, np.uint8)[mask] for mask in drawn]
    dirty[2][3, 3] = stray
    write(dirty)
    table = (
        {f"c{index}": tuple(color) for index, color in enumerate(values)}
        if values is COLOURS
        else len(values)
    )
    data, found = read(classes=table if is_counted else None)
    assert (len(data.classes), data.preprocess.ignore_index) == (len(values), None)
    assert (found == drawn).all()
    assert any("Only lone pixels have" in note for note in data.notes)


@pytest.mark.parametrize("values", [[0, 1, 2, 3], [0, 80, 160, 240], COLOURS])
@pytest.mark.parametrize("region", [np.s_[2:4, 2:4], np.s_[2, 2:30], (np.arange(7), np.arange(7))])
def test_a_rare_or_thin_class_is_kept(values, region):
    drawn = discs(3)
    drawn[0][region] = 3
    write(drawn, values)
    assert (read()[1] == drawn).all()


def test_a_small_class_among_smoothed_colours_stops_the_run():
    drawn = discs(3)
    drawn[0][2:6, 2:6] = 3
    colours = [*COLOURS[:3], [0, 0, 255]]
    write(drawn, colours, halved)
    with pytest.raises(InputError, match="as a rare class or as smoothing") as caught:
        read()
    assert caught.value.option == "classes"
    found = read(classes={f"c{index}": tuple(color) for index, color in enumerate(colours)})[1]
    assert (found[0, 1:3, 1:3] == 3).all()


@pytest.mark.parametrize(("change", "suffix"), [(doubled, ".png"), (Image.Image.copy, ".jpg")])
def test_a_thin_class_that_no_blend_explains_stops_the_run(change, suffix):
    drawn = discs(2)
    drawn[0][2:4, 2:60] = 2
    write(drawn, LEVELS, change, suffix)
    with pytest.raises(InputError, match=r"0, 128 in areas, .* as a rare class"):
        read()
    found = read(classes={"ground": 0, "disc": 128, "line": 255})[1]
    assert (found == 2).mean() == pytest.approx((np.stack(drawn) == 2).mean(), rel=0.2)


def test_stray_pixels_that_touch_by_chance_change_nothing():
    drawn = discs(3)
    dirty = np.stack(drawn)
    dirty[0, 2, 2:60:3] = dirty[0, 4, 2:6] = 7
    write(dirty)
    data, found = read()
    assert (len(data.classes), (found == drawn).all()) == (3, True)


def test_points_in_every_mask_may_be_a_class():
    drawn = discs(3)
    for mask in drawn:
        mask[3, 3] = 3
    write(drawn)
    with pytest.raises(InputError, match="3 in lone pixels"):
        read()
    assert (read(classes=4)[1] == drawn).all()
    assert read(classes=3)[1].max() == 2


def test_a_level_that_lies_only_on_edges_may_be_a_class():
    drawn = [np.zeros((32, 32), np.uint8) for _ in range(3)]
    for mask in drawn:
        mask[8:24, 8:24], mask[9:23, 9:23] = 1, 2
    write(drawn, LEVELS)
    with pytest.raises(InputError, match="128 only on edges"):
        read()
    assert (read(classes=["out", "border", "in"])[1] == drawn).all()
    assert (read(classes=["out", "in"])[1] == (np.stack(drawn) > 0)).all()


def test_blended_class_numbers_need_the_edges_option():
    drawn = [np.where(mask == index % 2 + 1, mask, 0) for index, mask in enumerate(discs(3))]
    write(drawn, NUMBERS, halved)
    with pytest.raises(InputError, match='set edges = "smoothed"'):
        read()
    assert 1 not in read(edges="smoothed")[1][1::2]
    assert (read(edges="exact")[1][1] == np.asarray(Image.open("d/masks/1.png"))).all()


def test_white_is_not_taken_for_void_where_it_may_be_the_object():
    write([mask * (255 if index % 2 else 1) for index, mask in enumerate(discs(2))])
    with pytest.raises(InputError, match="set void = 255"):
        read()
    assert read(void=255)[0].classes == ["0", "1"]


def test_noise_is_read_as_it_is():
    drawn = np.random.default_rng(0).integers(0, 9, (3, 24, 24), np.uint8)
    write(drawn)
    assert (read()[1] == drawn).all()


def test_a_photo_among_smoothed_masks_is_a_fault():
    write(discs(2), BINARY, halved)
    save(Path("d/masks/0.png"), np.arange(48 * 48).reshape(48, 48).astype(np.uint8))
    with pytest.raises(InputError, match=r"masks/0.png: .* as a photo"):
        read()


def test_a_stored_run_keeps_every_value():
    drawn = discs(3)
    drawn[0][3, 3] = 7
    write(drawn)
    with reading_as({"reading_version": 2}):
        data, found = read()
    assert (len(data.classes), (found == drawn).all()) == (8, True)
