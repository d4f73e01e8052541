"""Reading YOLO, COCO and Pascal VOC folders, and naming their faults."""

import json
from pathlib import Path

import numpy as np
import pytest
from box_kit import (
    SPLITS,
    as_coco,
    as_voc,
    as_yolo,
    coco_document,
    objects_of,
    photo,
    pipeline,
    read,
    voc_text,
)
from photo_kit import as_stored, save, scene
from PIL import Image
from pipeline_kit import in_empty_folder, write  # noqa: F401

import pipetrain
from pipetrain import InputError


@pytest.mark.parametrize(
    ("layout", "folders"),
    [
        (as_yolo, ()),
        (as_yolo, ("{}/images", "{}/labels")),
        (as_yolo, ("{}", "{}")),
        (as_coco, ()),
        (as_coco, ("{}", "{}/_annotations.coco.json")),
        (as_coco, ("images", "{}.json")),
        (as_voc, ()),
        (as_voc, ("{}", "{}")),
        (as_voc, ("{}/images", "{}/annotations")),
    ],
)
def test_every_layout_gives_the_same_boxes(layout, folders):
    data = read(layout(Path("set"), *folders))
    assert data.classes == ["green", "red"]
    for split, numbers in zip(("train", "valid"), SPLITS.values(), strict=True):
        assert objects_of(data, split) == [photo(number)[1] for number in sorted(numbers, key=str)]


def test_the_three_formats_give_identical_runs():
    runs = [
        pipetrain.train(pipeline(layout(Path(layout.__name__))), out=f"run-{layout.__name__}")
        for layout in (as_yolo, as_coco, as_voc)
    ]
    for run in runs[1:]:
        assert run.train["loss"].tolist() == runs[0].train["loss"].tolist()
        assert (
            run.summary["valid"][["loss", "map"]].values.tolist()
            == runs[0].summary["valid"][["loss", "map"]].values.tolist()
        )


def test_yolo_as_people_save_it():
    root = Path("set")
    for name in "abcde":
        save(root / f"pictures/{name}.png", np.zeros((20, 40, 3), np.uint8))
    write(
        root / "pets.yml",
        "path: /far/away\ntrain: ../set/some.txt\nval: more.txt\nnames:\n  0: red\n  5: no\n",
    )
    write(
        root / "some.txt",
        "/far/away/pictures/a.png\n./pictures/b.png\npictures/c.png\npictures/d.png",
    )
    write(root / "more.txt", "pictures/e.png")
    (root / "pictures/a.txt").write_bytes(b"\xef\xbb\xbf0\t0,5\t0,5\t0,5\t0,5\r\n\r\n")
    write(root / "pictures/b.txt", "0.0,0.5,0.5,0.5,0.5")
    write(root / "pictures/c.txt", "0 0.25 0.5 0.5 0.25 0.75 0.75")
    write(root / "pictures/e.txt", "5 0.5 0.5 0.5 0.5")
    data = read(root)
    assert data.classes == ["no", "red"]
    assert objects_of(data) == [[(1, 10, 5, 30, 15)]] * 3 + [[]]
    assert any("taken to have no objects (1): pictures/d.png" in note for note in data.notes)


@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
def test_boxes_agree_with_photos_that_exif_turns(drawn_on):
    for orientation in range(1, 9):
        pixels, mask, _ = scene(orientation)
        save(Path(f"set/{orientation}.jpg"), pixels, orientation)
        mask = np.asarray(as_stored(mask, orientation)) if drawn_on == "stored" else mask
        objects = [(label, *Image.fromarray(mask == label).getbbox()) for label in (1, 2)]
        write(f"set/{orientation}.xml", voc_text(*mask.shape, objects))
    assert objects_of(read(Path("set"))) == [scene(seed)[2] for seed in range(1, 9)]


def faults_of(root):
    with pytest.raises(InputError) as caught:
        read(root)
    assert read(root, skip_faulty=True).train
    return str(caught.value)


def test_faults_in_yolo_are_named_by_file_and_line():
    root = as_yolo(Path("set"))
    write(
        root / "labels/train/0.txt",
        "1 .5 .5 .1 .1\n\n7 .5 .5 .1 .1\n1 20 20 8 8\n1 .5 .5\n1 .5 .5 -.1 .1",
    )
    (root / "images/train/1.png").unlink()
    message = faults_of(root)
    for words in [
        "labels/train/0.txt, line 3: class 7 is unknown",
        "labels/train/0.txt, line 4: the box from",
        "lies outside its image",
        "labels/train/0.txt, line 5: '1 .5 .5' is not",
        "line 6: the box from",
        "is empty",
        "labels/train/1.txt: it has no image",
    ]:
        assert words in message


def test_faults_in_coco_are_named_by_file_and_line():
    root, document = as_coco(Path("set")), coco_document(SPLITS["val"])
    document["annotations"][1] |= {"category_id": 99, "bbox": [1, 1, 2, 2.5]}
    document["images"][2]["file_name"] = "gone.png"
    document["images"][3]["width"] = 500
    text = write(
        root / "annotations/instances_val2017.json", json.dumps(document, indent=1)
    ).read_text()
    line = text[: text.index("gone.png")].count("\n") + 1
    box_line = text[: text.rindex("bbox", 0, text.index("2.5"))].count("\n") + 1
    message = faults_of(root)
    assert f"val2017.json, line {line}, image 15: there is no image 'gone.png'" in message
    assert f"line {box_line}, annotation 171: its category_id, 99, is an unknown class" in message
    assert "image 14: the labels are for 500x" in message


def test_faults_in_voc_are_named_by_file_and_line():
    root = as_voc(Path("set"))
    write(root / "Annotations/0.xml", "<annotation>\n<object>")
    (root / "Annotations/1.xml").unlink()
    (root / "JPEGImages/2.png").unlink()
    write(root / "Annotations/12.xml", voc_text(0, 0, [(1, 1, 1, 5, 5), (0, 1, 1, 5, 5)]))
    write(root / "Annotations/4.xml", voc_text(0, 0, [(1, 5, 5, 5, 9), (1, -4, 0, 20, 9)]))
    message = faults_of(root)
    for words in [
        "Annotations/0.xml, line 2: it is not valid XML",
        "ImageSets/Main/train.txt, line 2: there is no 1.xml",
        "Annotations/2.xml: it has no image",
        "Annotations/12.xml, line 3: 'ground' is an unknown class",
    ]:
        assert words in message
    data = read(root, skip_faulty=True)
    assert "Boxes that are empty are left out (1): Annotations/4.xml, line 2." in data.notes
    assert [(1, 0, 0, 20, 9)] in objects_of(data)
