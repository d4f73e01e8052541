"""`vision.masks` and `init` on the folders that labelling tools export."""

import json
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from photo_kit import COLOURS, NAMES, as_stored, save, scene
from PIL import Image
from pipeline_kit import command, in_empty_folder, write  # noqa: F401

from pipetrain import InputError
from pipetrain.api.reading import reading_as
from pipetrain.builtin.vision.data import masks
from pipetrain.builtin.vision.data.segmentation.layouts import read as layouts

ROOT = Path("d")
SEEDS = {"train": [0, 1, 2], "valid": [3, 4], "test": [5]}
PAINTED = np.array([[0, 0, 0], *COLOURS[1:]], np.uint8)
"""CVAT's background is black."""
CLASSES = ["background", *NAMES[1:]]


def read(**options):
    options = {"root": ROOT, "size": (16, 24), "cache": Path("cache")} | options
    return masks(SimpleNamespace(pipeline={}), **options)


def seeds_in(data, expected=lambda mask: mask):
    """Which scene each mask of each split is, by its pixels."""
    known = {expected(scene(seed)[1]).astype(int).tobytes(): seed for seed in range(9)}
    found = {}
    for split in data.sample_names:
        dataset = getattr(data, split)
        drawn = dataset.full_size_targets(torch.arange(len(dataset)))
        found[split] = [known[mask.numpy().astype(int).tobytes()] for mask in drawn]
        stems = (Path(name).name for name in data.sample_names[split])
        assert all(f"p{seed}" in stem for seed, stem in zip(found[split], stems, strict=True))
    return found


def scenes(photo, mask, draw=lambda mask: mask, subsets=("train", "val", "test")):
    for subset, seeds in zip(subsets, SEEDS.values(), strict=True):
        for seed in seeds:
            pixels, numbers, _ = scene(seed)
            save(ROOT / photo.format(subset=subset, name=f"p{seed}"), pixels)
            save(ROOT / mask.format(subset=subset, name=f"p{seed}"), draw(numbers))


def lists(file, line="{name}", subsets=("train", "val", "test")):
    for subset, seeds in zip(subsets, SEEDS.values(), strict=True):
        lines = (line.format(subset=subset, name=f"p{seed}") + "\n" for seed in seeds)
        write(ROOT / file.format(subset=subset), "".join(lines))


def cvat_masks(subsets=("Train", "Validation", "Test"), draw=PAINTED.__getitem__):
    scenes("JPEGImages/{name}.jpg", "SegmentationClass/{name}.png", draw)
    scenes("JPEGImages/{name}.jpg", "SegmentationObject/{name}.png")
    save(ROOT / "JPEGImages/unlabelled.jpg", scene(8)[0])
    lists("ImageSets/Segmentation/{subset}.txt", subsets=subsets)
    lines = (f"{name}:{r},{g},{b}::\n" for name, (r, g, b) in zip(CLASSES, PAINTED, strict=True))
    write(ROOT / "labelmap.txt", "# label:color_rgb:parts:actions\n" + "".join(lines))


def cvat_masks_of_one_channel():
    cvat_masks(draw=lambda mask: mask)


def label_colors():
    # Without the background, as CVAT writes it when that is no label of the task.
    lines = (f"{r} {g} {b} {name}\n" for name, (r, g, b) in zip(CLASSES, PAINTED, strict=True))
    write(ROOT / "label_colors.txt", "".join(list(lines)[1:]))


def cvat_camvid():
    scenes("{subset}/{name} x.jpg", "{subset}annot/{name} x.png", PAINTED.__getitem__)
    lists("{subset}.txt", '"/{subset}/{name} x.jpg" "{subset}annot/{name} x.png"')
    label_colors()


def cityscapes(photos="imgsFine/leftImg8bit", ids=(0, 1, 2), subsets=("train", "val", "test")):
    drawn = {"labelIds": np.array(ids, np.uint8), "color": PAINTED, "instanceIds": COLOURS}
    for kind, values in drawn.items():
        mask = f"gtFine/{{subset}}/bonn/{{name}}_gtFine_{kind}.png"
        photo = photos + "/{subset}/bonn/{name}_leftImg8bit.png"
        scenes(photo, mask, values.__getitem__, subsets)


def cvat_cityscapes():
    cityscapes()
    label_colors()


def roboflow():
    subsets = ("train", "valid", "test")
    scenes("{subset}/{name}_jpg.rf.1f.jpg", "{subset}/{name}_jpg.rf.1f_mask.png", subsets=subsets)
    rows = "".join(f"{number}, {name}\n" for number, name in enumerate(CLASSES))
    for subset in subsets:
        write(ROOT / subset / "_classes.csv", "Pixel Value, Class\n" + rows)
    write(ROOT / "README.roboflow.txt", "The dataset includes 6 images.")


def ultralytics(values=(0, 1, 2), more=""):
    draw = np.array(values, np.uint8).__getitem__
    scenes("images/{subset}/{name}.jpg", "truth/{subset}/{name}.png", draw, ("a", "b", "c"))
    keys = "path: ../sets/d\ntrain: images/a\nval: images/b\ntest: images/c\nmasks_dir: truth\n"
    write(ROOT / "data.yaml", f"{keys}names: {json.dumps(CLASSES)}\n{more}")


def ultralytics_with_a_mapping():
    ultralytics((7, 2, 1), "label_mapping: {-1: ignore_label, 7: 0, 2: 1, 1: 2}")


def label_studio(suffix=".png", tasks="project-1-at-2025.json"):
    found = []
    for seed in range(6):
        pixels, mask, _ = scene(seed)
        save(ROOT / f"photos/p{seed} x.jpg", pixels)
        found.append({"id": 9 - seed, "image": f"/data/upload/1/0a1b2c3d-p{seed}_x.jpg"})
        for number in 1, 2:
            name = f"task-{9 - seed}-annotation-{seed}-by-a@b.c-tag-{CLASSES[number]}-0{suffix}"
            alpha = (mask == number).astype(np.uint8) * 255
            np.save(ROOT / name, alpha) if suffix == ".npy" else save(ROOT / name, alpha)
    rows = "id,image\n" + "".join(f"{task['id']},{task['image']}\n" for task in found)
    write(ROOT / tasks, json.dumps(found) if tasks.endswith(".json") else rows)
    lists("{subset}.txt", "{name} x.jpg")


def label_studio_as_numpy():
    label_studio(".npy", "project-1-at-2025.csv")


EXPORTS = [
    cvat_masks, cvat_masks_of_one_channel, cvat_camvid, cvat_cityscapes, roboflow, ultralytics,
    ultralytics_with_a_mapping, label_studio, label_studio_as_numpy,
]  # fmt: skip


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_keeps_its_own_splits_and_classes(export, capsys):
    export()
    data = read()
    numbers = np.array([data.classes.index(name) for name in CLASSES])
    assert len(data.classes) == 3
    assert seeds_in(data, numbers.__getitem__) == SEEDS
    status, _, err = command(capsys, "init", "--data", ROOT)
    assert status == 0, err
    written = tomllib.loads(Path("pipeline.toml").read_text())
    assert (written["data"]["use"], written["data"]["root"]) == ("vision.masks", "d")


@pytest.mark.parametrize("export", [cvat_masks, cvat_camvid, roboflow, ultralytics])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_survives_windows_and_macos(export, encoding):
    export()
    for path in [path for path in ROOT.rglob("*") if path.is_file()]:
        if path.suffix in (".txt", ".csv", ".yaml"):
            text = path.read_text().replace("\n", "\r\n")
            path.write_bytes(
                (text if path.suffix == ".yaml" else text.replace("/", "\\")).encode(encoding)
            )
        else:
            path.rename(path.with_suffix(path.suffix.upper()))
        write(path.with_name(f"._{path.name}"), "\0")
        write(path.with_name("Thumbs.db"), "\0")
        write(ROOT / "__MACOSX" / path.relative_to(ROOT), "\0")
    data = read()
    assert (data.classes, seeds_in(data)) == (CLASSES, SEEDS)


def test_pascal_voc_has_its_own_lists_names_and_void():
    def draw(mask):
        image = Image.fromarray(np.array([0, 15, 255], np.uint8)[mask])
        colours = np.zeros((256, 3), np.uint8)
        colours[15], colours[255] = (192, 128, 128), (224, 224, 192)
        image.putpalette(colours.tobytes())
        return image

    year = ROOT / "VOCdevkit/VOC2012"
    for seed in range(7):
        save(year / f"JPEGImages/2007_00000{seed}.jpg", scene(seed)[0])
        if seed < 5:
            save(year / f"SegmentationClass/2007_00000{seed}.png", draw(scene(seed)[1]))
    for name, seeds in {"train": "012", "val": "34", "trainval": "01234"}.items():
        write(
            year / f"ImageSets/Segmentation/{name}.txt",
            "".join(f"2007_00000{seed}\n" for seed in seeds),
        )
    write(year / "ImageSets/Main/train.txt", "2007_000003\n2007_000006\n")
    write(year / "ImageSets/Main/cat_val.txt", "2007_000000 -1\n")
    data = read()
    assert {
        split: [Path(name).stem[-1] for name in names] for split, names in data.sample_names.items()
    } == {"train": list("012"), "valid": list("34")}
    assert (len(data.classes), data.classes[15]) == (21, "person")
    assert set(data.valid[0][1].unique().tolist()) == {0, 15, -100}


def test_cityscapes_has_its_nineteen_classes_and_no_test_labels():
    cityscapes("leftImg8bit", ids=(7, 26, 4))
    save(ROOT / "gtFine/test/bonn/p5_gtFine_labelIds.png", scene(5)[1])
    data = read()
    assert (len(data.classes), data.classes[0], data.classes[13]) == (19, "road", "car")
    assert seeds_in(data, np.array([0, 13, -100]).__getitem__) == {
        "train": [0, 1, 2],
        "valid": [3, 4],
    }


@pytest.mark.parametrize(
    ("photo", "mask", "subsets"),
    [
        (
            "images/{subset}/{name}.png",
            "masks/{subset}/{name}.png",
            ("train2017", "val2017", "test2017"),
        ),
        ("{subset}_images/{name}.png", "{subset}_masks/{name}.png", ("train", "val", "test")),
        ("{subset}/{name}.png", "{subset}_labels/{name}_L.png", ("train", "val", "test")),
        ("x/{subset}/img/{name}.png", "x/{subset}/mask/{name}.png", ("Training", "Val", "Test")),
    ],
)
def test_folders_that_name_a_split_are_held_out(photo, mask, subsets):
    scenes(photo, mask, subsets=subsets)
    assert seeds_in(read()) == SEEDS


def test_lists_beside_plain_folders_are_obeyed_but_not_by_a_stored_run():
    scenes("images/{name}.png", "masks/{name}.png")
    lists("splits/{subset}.txt")
    assert seeds_in(read()) == SEEDS
    with reading_as({"reading_version": 2}):
        assert seeds_in(read()) == {"train": list(range(6))}


ODD = ("default", "batch 2", "holdout")


@pytest.mark.parametrize(
    ("export", "places"),
    [
        (lambda: cvat_masks(ODD), [f"ImageSets/Segmentation/{name}.txt" for name in ODD]),
        (lambda: cityscapes(subsets=ODD), ODD),
        (lambda: scenes("{subset}/{name}.png", "{subset}annot/{name}.png", subsets=ODD), ODD),
        (
            lambda: scenes("{subset}/images/{name}.png", "{subset}/masks/{name}.png", subsets=ODD),
            ODD,
        ),
        (lambda: scenes("{subset}/{name}.png", "{subset}/{name}_mask.png", subsets=ODD), ODD),
    ],
)
def test_a_subset_whose_split_is_unclear_stops_the_run(export, places):
    export()
    with pytest.raises(InputError, match="may be for training or held out") as caught:
        read(classes=None, skip_faulty=True)
    assert caught.value.option == "splits"
    data = read(
        splits=dict(zip(SEEDS, places, strict=True)),
        classes=None if (ROOT / "labelmap.txt").exists() else 3,
    )
    assert seeds_in(data) == SEEDS


def test_a_list_that_names_no_photo_stops_the_run():
    cvat_masks()
    write(ROOT / "ImageSets/Segmentation/Validation.txt", "frame_3\nframe_4\n")
    with pytest.raises(InputError, match=r"no line of .*Validation.txt names one image"):
        read(skip_faulty=True)


@pytest.mark.parametrize(
    ("file", "text"),
    [("val.csv", "image\nimages/p3.png\n"), ("about.json", '{"train": ["p0"], "val": ["p3"]}')],
)
def test_a_list_in_another_form_stops_the_run(file, text):
    scenes("images/{name}.png", "masks/{name}.png")
    write(ROOT / "val_scores.csv", "epoch,iou\n1,0.5\n")
    assert len(read().train) == 6
    write(ROOT / file, text)
    with pytest.raises(InputError, match=f"{file} seems to hold some photos out"):
        read()
    assert len(read(splits={"train": "."}).train) == 6


def test_each_init_searches_for_masks_once_and_sees_what_has_changed(capsys, monkeypatch):
    searches, search = [], layouts.MaskFolder
    monkeypatch.setattr(layouts, "MaskFolder", lambda *given: searches.append(1) or search(*given))
    scenes("images/{name}.png", "masks/{name}.png")
    assert "for vision.masks" in command(capsys, "init", "first", "--data", ROOT)[1]
    assert len(searches) == 1
    (ROOT / "masks").rename(ROOT / "cats")
    save(ROOT / "cats/other.png", scene(8)[0])
    assert "for vision.folder" in command(capsys, "init", "second", "--data", ROOT)[1]


def test_init_takes_no_folder_of_masks_for_a_class(capsys):
    for seed in range(3):
        noise = np.random.default_rng(seed).integers(0, 255, (32, 32, 3), np.uint8)
        save(ROOT / f"scans/{seed}.jpg", noise)
        save(ROOT / f"Ground Truth/{seed}.png", scene(seed, (32, 32))[1])
    status, _, err = command(capsys, "init", "--data", ROOT)
    assert (status, "Ground Truth/ seems to hold the masks" in err) == (2, True)


def test_an_export_without_its_photos_says_so(capsys):
    for name in "SegmentationClass", "SegmentationObject":
        save(ROOT / name / "a.png", scene(0)[1])
    status, _, err = command(capsys, "init", "--data", ROOT)
    assert (status, "no photos are beside it" in err) == (2, True)


def test_brushes_are_never_paired_with_photos_by_a_guess():
    label_studio()
    save(ROOT / "task-9-annotation-77-by-1-tag-cat-0.png", scene(0)[1])
    with pytest.raises(InputError, match="task 9 has several annotations"):
        read()
    (ROOT / "project-1-at-2025.json").unlink()
    with pytest.raises(InputError, match="with the project's export as JSON-MIN or CSV"):
        read()


def test_two_classes_of_one_colour_stop_the_run():
    cvat_masks()
    with (ROOT / "labelmap.txt").open("a") as file:
        file.write("twin:{},{},{}::\n".format(*PAINTED[1]))
    with pytest.raises(InputError, match="'twin' have the same value or colour"):
        read()


def test_classes_named_after_masks_are_still_classes(capsys):
    for name in "face", "face_mask":
        for number in range(3):
            save(ROOT / name / f"{number}{name[4:]}.png", scene(number)[0])
    assert "for vision.folder" in command(capsys, "init", "--data", ROOT)[1]


def test_outlines_are_sent_to_their_own_component():
    save(ROOT / "images/a.png", scene(0)[0])
    write(ROOT / "labels/a.txt", "0 0.1 0.1 0.9 0.1 0.5 0.9\n")
    with pytest.raises(InputError, match=r'labels/a.txt .* use = "detection.masks"'):
        read()


@pytest.mark.parametrize("exif", ["upright", "stored"])
def test_a_rotated_square_photo_needs_the_exif_option(exif):
    pixels, mask, _ = scene(0, (32, 32))
    save(ROOT / "images/a.png", pixels, 6)
    save(ROOT / "masks/a.png", as_stored(mask, 6) if exif == "stored" else mask)
    with pytest.raises(InputError, match='set exif = "upright"'):
        read()
    assert (read(exif=exif).train.full_size_targets(torch.arange(1))[0].numpy() == mask).all()


@pytest.mark.parametrize(("photo_tag", "mask_tag"), [(1, 3), (6, 6)])
def test_a_masks_own_tag_never_turns_it_against_its_photo(photo_tag, mask_tag):
    """The mask is upright as it is stored, and has a tag that was copied from elsewhere."""
    pixels, mask, _ = scene(0)
    save(ROOT / "images/a.png", pixels, photo_tag)
    save(ROOT / "masks/a.png", Image.fromarray(mask), mask_tag)
    with pytest.raises(InputError, match=r"masks/a.png: (its EXIF tag|it is \d+x\d+ pixels)"):
        read()


@pytest.mark.parametrize("rows", ['0,"sky\n1,road\n2,car\n', '0,sky\n1,"road\n2,car"\n3,car\n'])
def test_a_stray_quote_in_a_class_list_asks_for_no_key_that_masks_lack(rows):
    roboflow()
    write(ROOT / "train/_classes.csv", "Pixel Value,Class\n" + rows)
    with pytest.raises(InputError, match=r"_classes.csv: row \d: .*quote.*Fix it") as raised:
        read()
    assert "multiline" not in str(raised.value)
