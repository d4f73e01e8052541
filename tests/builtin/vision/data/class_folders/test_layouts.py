import os
import unicodedata

import numpy as np
import pytest
import torch
from image_kit import everything, pets, pipeline, write_images
from PIL import Image

import pipetrain
from pipetrain import InputError
from pipetrain.builtin.vision.data import folder


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


def opened(root, **options):
    return folder(root=root, cache=root.parent / "cache", **{"size": 8} | options)


def test_a_hidden_folder_is_no_class_and_skipped_files_are_reported(root):
    write_images(root, ".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "loose.png")
    write_images(root, "cat/a.PNG", "cat/more/b.JpEg", "dog/c.bmp")
    (root / "empty").mkdir()
    for stray in ("cat/._a.PNG", "cat/Thumbs.db", "dog/d.heic", "dog/e.heic"):
        (root / stray).write_text("not an image")
    data = opened(root)
    assert data.classes == ["cat", "dog"]
    assert data.sample_names == {"train": ["cat/a.PNG", "cat/more/b.JpEg", "dog/c.bmp"]}
    assert data.train.targets.tolist() == [0, 0, 1]
    note, formats = data.notes
    assert "2 image(s) in a format that is not read (.heic)" in formats
    for part in (
        "Skipped 8",
        ".ipynb_checkpoints/",
        "Thumbs.db",
        "d.heic and 1",
        "empty/",
        "loose",
    ):
        assert part in note


@pytest.mark.parametrize("valid", ["val", "valid", "Validation"])
def test_a_class_missing_from_validation_shifts_no_label(root, valid):
    write_images(root, "Train/ant/1.png", "Train/bee/1.png", "Train/cow/1.png")
    write_images(root, f"{valid}/bee/2.png", f"{valid}/cow/2.png", "test/cow/3.png", "docs/x.png")
    data = opened(root)
    assert data.classes == ["ant", "bee", "cow"]
    assert (data.valid.targets.tolist(), data.test.targets.tolist()) == ([1, 2], [2])
    assert data.sample_names["test"] == ["test/cow/3.png"]
    assert "docs/" in data.notes[0]


def test_a_class_may_be_called_train(root):
    data = opened(write_images(root, "bus/1.png", "test/1.png", "train/1.png"))
    assert (data.classes, data.test) == (["bus", "test", "train"], None)


def test_an_unlabelled_test_folder_is_left_out_with_a_note(root):
    data = opened(write_images(root, "train/a/1.png", "train/b/1.png", "test/1.png"))
    assert data.test is None
    assert "test/ has no class folders" in data.notes[0]


def test_a_root_one_level_too_high_is_pointed_out(root):
    data = opened(write_images(root, "set/cat/1.png", "set/dog/1.png"))
    assert f"{root / 'set'} are the classes" in data.notes[0]


def test_a_class_is_the_same_however_its_accents_are_stored(root):
    decomposed = unicodedata.normalize("NFD", "café")
    data = opened(
        write_images(root, "train/bar/1.png", "train/café/1.png", f"val/{decomposed}/1.png")
    )
    assert (data.classes, data.valid.targets.tolist()) == (["bar", "café"], [1])


def test_links_are_followed_but_not_in_circles(root, tmp_path):
    write_images(root, "cat/1.png")
    (root / "dog").symlink_to(write_images(tmp_path / "elsewhere", "2.png"))
    (root / "cat" / "up").symlink_to(root)
    (root / "dog" / "back").symlink_to(root / "dog")
    assert opened(root).sample_names["train"] == ["cat/1.png", "dog/2.png"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "does not exist"),
        (["1.png"], "a folder of images for each class"),
        (["train/1.png", "val/1.png"], "a folder of images for each class"),
        (["val/a/1.png", "test/a/1.png"], "no train/ folder"),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], "both be the valid split"),
        (["train/a/1.png", "val/b/1.png"], "val/b is a class that train has no images of"),
        (["train/cat/1.png", "val/Cat/1.png"], 'rename it "cat"'),
    ],
)
def test_an_invalid_layout_is_refused(root, names, message):
    with pytest.raises(InputError, match=message):
        opened(write_images(root, *names))


def test_every_kind_of_image_gives_the_same_picture(root):
    upright = np.zeros((40, 40, 3), np.uint8)
    upright[:20, :20], upright[20:] = 200, 90
    picture, exif = Image.fromarray(upright), Image.Exif()
    exif[0x0112] = 6
    (here := root / "all").mkdir(parents=True)
    picture.convert("L").save(here / "grey.png")
    picture.quantize().save(here / "palette.gif")
    picture.convert("RGBA").save(here / "rgba.png")
    picture.convert("CMYK").save(here / "cmyk.jpg", quality=100)
    picture.save(here / "really_a_png.jpg", "PNG")
    picture.resize((800, 800), Image.Resampling.NEAREST).save(here / "large.jpg", quality=100)
    picture.rotate(90).save(here / "rotated.jpg", quality=100, exif=exif)
    Image.fromarray(upright[..., 0].astype(np.uint16) * 257).save(here / "deep.png")
    Image.fromarray(upright[..., 0].astype(np.float32) / 255).save(here / "float.tif")
    images, _ = everything(opened(root).train)
    expected = torch.tensor(np.array(picture.resize((8, 8), Image.Resampling.BILINEAR)))
    assert len(images) == 9
    assert (images.permute(0, 2, 3, 1).int() - expected).abs().max() <= 3


def test_a_wide_image_loses_its_sides_and_transparency_is_white(root):
    wide = np.zeros((4, 12, 4), np.uint8)
    wide[:, :4] = wide[:, 8:] = (255, 0, 0, 255)
    (root / "a").mkdir(parents=True)
    Image.fromarray(wide).save(root / "a" / "wide.png")
    images, _ = everything(opened(root, size=(4, 2), grayscale=True).train)
    assert images.equal(torch.full((1, 1, 4, 2), 255, dtype=torch.uint8))


def damage(root):
    write_images(root, "cat/cut.jpg", size=(90, 90))
    os.truncate(root / "cat/cut.jpg", 2000)
    (root / "cat/empty.png").touch()
    (root / "dog/gone.png").symlink_to(root / "nowhere")
    (root / "dog/page.jpg").write_text("<html>")
    return root


def test_all_damaged_images_are_named_before_training(root, tmp_path):
    with pytest.raises(InputError) as caught:
        pipetrain.train(pipeline(damage(pets(root))), out=tmp_path / "run")
    for part in ("cut.jpg: image file is trunc", "empty.png: it is empty", "gone.png", "page.jpg"):
        assert part in str(caught.value)
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_skipping_damaged_images_gives_the_clean_folder(root):
    clean = opened(pets(root))
    data = opened(damage(root), skip_damaged=True)
    assert (data.sample_names, data.train.fingerprint) == (
        clean.sample_names,
        clean.train.fingerprint,
    )
    torch.testing.assert_close(everything(data.train), everything(clean.train))
    assert "4 damaged" in data.notes[0]


def test_skipped_files_and_odd_names_reach_the_log(root, tmp_path):
    write_images(pets(root), os.fsdecode(b"caf\xe9/\xff.png"))
    (root / os.fsdecode(b"cat/\xfe.txt")).touch()
    pipetrain.train(pipeline(root), out=tmp_path / "run")
    assert "Skipped 1" in (tmp_path / "run" / "log.jsonl").read_text()
