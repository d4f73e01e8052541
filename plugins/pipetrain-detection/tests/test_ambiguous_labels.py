"""Ambiguous labels stop the run, and no box is dropped or rotated without a note."""

import json
from pathlib import Path

import label_export_kit as kit
import numpy as np
import pytest
import torch
from box_kit import coco_document, objects_of, photo, read, voc_text
from photo_kit import as_stored, save, scene
from PIL import Image
from pipeline_kit import in_empty_folder, write  # noqa: F401
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from pipetrain import InputError
from pipetrain.api.reading import reading_as

ROOT = Path("set")
DRAWN = [photo(number)[1] for number in range(3)]
LABEL_STUDIO = {"info": {"contributor": "Label Studio"}}


def refusal(option, **options):
    with pytest.raises(InputError) as caught:
        read(ROOT, skip_faulty=True, **options)
    assert caught.value.option == option
    return str(caught.value)


def found(**options):
    return objects_of(read(ROOT, **options))


def blank(name="a.png", height=60, width=100):
    save(ROOT / name, np.zeros((height, width, 3), np.uint8))


@pytest.mark.parametrize(
    ("form", "columns"),
    [
        ("{box} 0.87", "box confidence"),
        ("0.87 {box}", "confidence box"),
        ("{box} 12", "box track"),
        ("{box} 0.87 1", "box confidence track"),
        ("{box} 0.4 0.4 2", "box keypoints"),
        ("{box} 0.4 0.4 2 0.5 0.5 1 0 0 0 0.3 0.3 2", "box keypoints"),
        ("{outline} 0.87", "polygon confidence"),
        ("{outline} 0.87 3", "polygon confidence track"),
    ],
)
def test_more_numbers_on_a_yolo_line_are_asked_about(form, columns):
    kit.write_yolo(ROOT / "images", ROOT / "labels", range(3), form=f"{{label}} {form}")
    kit.write_yaml(ROOT)
    assert "labels/0.txt, line 1 has" in refusal("yolo_columns")
    assert found(yolo_columns=columns.split()) == DRAWN


@pytest.mark.parametrize(
    ("form", "keys", "columns"),
    [
        ("{outline}", {}, ["polygon"]),
        ("{box} 0.4 0.4 0.5 0.5", {"kpt_shape": [2, 2]}, ["box", "keypoints"]),
    ],
)
def test_pose_and_polygons_are_told_apart_by_the_yaml_file(form, keys, columns):
    kit.write_yolo(ROOT / "images", ROOT / "labels", range(3), form=f"{{label}} {form}")
    write(ROOT / "classes.txt", "ground\nred\ngreen")
    refusal("yolo_columns")
    assert found(yolo_columns=columns) == DRAWN
    kit.write_yaml(ROOT, **keys)
    assert found() == DRAWN


def test_a_line_that_does_not_fit_the_stated_columns_is_a_fault():
    kit.write_yolo(ROOT, ROOT, range(3), form="{label} {box} 12")
    with pytest.raises(InputError, match="line 1: its numbers do not fit yolo_columns"):
        read(ROOT, yolo_columns=["box", "confidence"])


def test_a_blank_line_among_the_classes_keeps_its_number():
    kit.write_yolo(ROOT, ROOT, range(3))
    (ROOT / "classes.txt").write_text("\nred\ngreen\n\n")
    assert found() == DRAWN


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<annotation>", '<annotation xmlns="urn:a">'),
        ("object>", "Object>"),
        ("<xmin>", "<xmin><!--a-->"),
    ],
)
def test_voc_boxes_are_found_however_the_xml_is_spelt(old, new):
    kit.write_voc(ROOT, ROOT, range(3))
    (ROOT / "1.xml").write_text((ROOT / "1.xml").read_text().replace(old, new))
    assert found() == DRAWN


def test_classes_that_share_a_name_are_asked_about():
    categories = [{"id": 10, "name": "crane"}, {"id": 20, "name": "crane"}]
    kit.write_coco(ROOT / "a.json", ROOT, range(3), categories=categories)
    assert "'crane (10)', 'crane (20)'" in refusal("namesakes")
    assert read(ROOT, namesakes="merge").classes == ["crane"]
    assert read(ROOT, namesakes="apart").classes == ["crane (10)", "crane (20)"]


def write_turned(orientation, drawn_on, stated, size=None, **more):
    """One photo in COCO's format. Gives its upright boxes."""
    pixels, mask, objects = scene(1, size)
    save(ROOT / "1.jpg", pixels, orientation)
    masks = {"upright": mask, "stored": np.asarray(as_stored(mask, orientation))}
    document = coco_document([1]) | more
    document["images"][0] |= dict(zip(("height", "width"), masks[stated].shape, strict=True))
    for annotation in document["annotations"]:
        a, b, c, d = Image.fromarray(masks[drawn_on] == annotation["category_id"] // 10).getbbox()
        annotation["bbox"] = [a, b, c - a, d - b]
    write(ROOT / "result.json", json.dumps(document))
    return [objects]


@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
@pytest.mark.parametrize(("orientation", "size"), [(3, None), (2, None), (6, (48, 48))])
def test_exif_is_asked_about_where_sizes_cannot_tell(orientation, size, drawn_on):
    objects = write_turned(orientation, drawn_on, drawn_on, size)
    assert "EXIF rotates 1 photo(s), such as 1.jpg" in refusal("exif")
    assert found(exif=drawn_on) == objects
    with reading_as({"reading_version": 2}):
        assert (found() == objects) == (drawn_on == "upright")


@pytest.mark.parametrize(("drawn_on", "stated"), [("upright", "stored"), ("stored", "upright")])
def test_exif_is_asked_about_where_boxes_and_size_disagree(drawn_on, stated):
    objects = write_turned(6, drawn_on, stated, (30, 90))
    refusal("exif")
    assert found(exif=drawn_on) == objects


def test_label_studios_coco_is_upright_whatever_size_it_states():
    objects = write_turned(6, "upright", "stored", (30, 90), **LABEL_STUDIO)
    assert found() == objects
    # Its polygons are percentages of the upright photo, times the stored size.
    document = json.loads((ROOT / "result.json").read_text())
    document["annotations"] = [
        {"image_id": 1, "category_id": 10, "bbox": [3, 45, 12, 45]}
        | {"segmentation": [[3, 45, 15, 45, 15, 90]]}
    ]
    write(ROOT / "result.json", json.dumps(document))
    assert found() == [[(1, 9, 15, 45, 30)]]


def test_a_turned_photo_without_boxes_is_not_asked_about():
    kit.write_yolo(ROOT, ROOT, range(3))
    write(ROOT / "classes.txt", "ground\nred\ngreen")
    save(ROOT / "empty.jpg", photo(0)[0], 6)
    assert found() == [*DRAWN, []]


def test_yolo_is_upright_if_its_tool_is_known():
    kit.write_yolo(ROOT, ROOT, range(3))
    save(ROOT / "0.png", photo(0)[0], 8)
    write(ROOT / "classes.txt", "ground\nred\ngreen")
    refusal("exif")
    kit.write_yaml(ROOT)
    assert found() == DRAWN


def task(*annotations, **more):
    done = [{"result": result, "completed_by": index + 1, "created_at": f"2024-0{index + 1}"} | more
            for index, result in enumerate(annotations)]  # fmt: skip
    return {"id": 1, "data": {"photo": "/data/local-files/?d=x%20y/a.png"}, "annotations": done}


def region(label="red", kind="rectanglelabels", **value):
    return {"original_width": 100, "original_height": 60, "value": value | {kind: [label]}}


@pytest.mark.parametrize("tool", ["cvat", "coco", "voc", "label_studio"])
def test_a_rotated_box_gives_the_upright_box_around_it(tool):
    blank()
    # torchvision's angles run the other way. Label Studio's turns about the first corner.
    form, stated = ("XYWHR", [30, 10]) if tool == "label_studio" else ("CXCYWHR", [50, 15])
    box = tv_tensors.BoundingBoxes([[*stated, 40.0, 10, -20]], format=form, canvas_size=(60, 100))
    points = functional.convert_bounding_box_format(box, new_format="XYXYXYXY").reshape(4, 2)
    if tool == "cvat":
        shape = '<box label="red" xtl="30" ytl="10" xbr="70" ybr="20" rotation="20.00"/>'
        write(ROOT / "a.xml", kit.cvat_xml(f'<image name="a.png">{shape}</image>'))
    elif tool == "coco":
        entry = {"image_id": 1, "category_id": 10, "bbox": [30, 10, 40, 10], "segmentation": []}
        entry["attributes"] = {"occluded": False, "rotation": 20.0}
        images = [{"id": 1, "file_name": "a.png"}]
        write(
            ROOT / "a.json",
            json.dumps(coco_document([]) | {"images": images, "annotations": [entry]}),
        )
    elif tool == "voc":
        angle = (
            "<attributes><attribute><name>rotation</name><value>20</value></attribute></attributes>"
        )
        text = voc_text(60, 100, [(1, 30, 10, 70, 20)])
        write(ROOT / "a.xml", text.replace("</object>", f"{angle}</object>"))
    else:
        turned = region(x=30, y=100 / 6, width=40, height=100 / 6, rotation=20)
        write(ROOT / "a.json", json.dumps([task([turned])]))
    data = read(ROOT)
    around = torch.cat([points.amin(0), points.amax(0)]).tolist()
    assert objects_of(data)[0][0][1:] == pytest.approx(around, abs=1 / 16)
    assert "1 box(es) are the upright boxes around outlines or rotated boxes." in data.notes


def test_each_of_cvats_shapes_gives_a_box_or_a_note():
    blank()
    shapes = """<ellipse label="red" cx="50" cy="30" rx="20" ry="10" rotation="90"/>
        <mask label="red" rle="0, 6" left="5" top="7" width="3" height="2"/>
        <polygon label="green" points="1,1;9,1;9,9" group_id="2"/>
        <polygon label="green" points="20,1;29,1;29,19" group_id="2"/>
        <polyline label="red" points="1,1;5,5"/>"""
    write(ROOT / "annotations.xml", kit.cvat_xml(f'<image name="a">{shapes}</image>'))
    data = read(ROOT)
    assert objects_of(data) == [[(1, 5, 7, 8, 9), (1, 40, 10, 60, 50), (2, 1, 1, 29, 19)]]
    assert any(
        "enclose nothing are left out (1): annotations.xml, line 6" in note for note in data.notes
    )


BOX = '<box label="red" xtl="0" ytl="0" xbr="10" ybr="12" group_id="1"/>'
MASK = '<mask label="red" rle="0, 6" left="15" top="7" width="3" height="2" group_id="1"/>'


@pytest.mark.parametrize(
    ("shapes", "boxes"),
    [
        (BOX + '<polygon label="red" points="1,1;9,1;9,9" group_id="1"/>', [(0, 0, 10, 12)]),
        (BOX + MASK, [(0, 0, 18, 12)]),
        (BOX + BOX.replace("12", "30"), [(0, 0, 10, 12), (0, 0, 10, 30)]),
        (BOX + MASK.replace('id="1"', 'id="2"'), [(0, 0, 10, 12), (15, 7, 18, 9)]),
    ],
)
def test_in_cvat_an_outline_and_its_box_are_one_object(shapes, boxes):
    blank()
    write(ROOT / "annotations.xml", kit.cvat_xml(f'<image name="a">{shapes}</image>'))
    data = read(ROOT)
    assert objects_of(data) == [[(1, *box) for box in boxes]]
    assert any(note.startswith("Grouped shapes") for note in data.notes) == (len(boxes) == 1)


def test_a_kind_of_region_that_is_not_read_is_a_fault():
    blank()
    corners = [{"x": x, "y": y} for x, y in [(1, 1), (9, 1), (9, 9)]]
    regions = [region(x=1, y=1, width=9, height=9), region(kind="vectorlabels", vertices=corners)]
    write(ROOT / "a.json", json.dumps([task(regions)]))
    with pytest.raises(InputError, match="task 1: a region of the kind 'vectorlabels'"):
        read(ROOT)


def test_each_of_label_studios_regions_gives_one_box():
    blank()
    where = {"x": 10, "y": 50, "width": 20, "height": 25}
    regions = [
        region(kind="unrelated", **where),
        region(kind="labels", **where),
        region(kind="ellipselabels", x=50, y=50, radiusX=10, radiusY=10),
        region("green", "polygonlabels", points=[[10, 10], [90, 10], [50, 50]]),
        {"type": "relation", "from_id": "a", "to_id": "b"},
    ]
    write(
        ROOT / "a.json", json.dumps([task(regions), task(), task(regions[2:], was_cancelled=True)])
    )
    data = read(ROOT)
    assert objects_of(data) == [[(1, 10, 30, 30, 45), (1, 40, 24, 60, 36), (2, 10, 6, 90, 30)]]
    assert any("not yet labelled, are not used (2)" in note for note in data.notes)


def test_several_annotators_are_asked_about():
    blank()
    first, second = ([region(x=x, y=0, width=10, height=50)] for x in (10, 20))
    write(ROOT / "a.json", json.dumps([task(first, second)]))
    assert "labelled 2 times" in refusal("annotator")
    refusal("annotator", annotator=3)
    assert found(annotator=1) == [[(1, 10, 0, 20, 30)]]
    assert found(annotator="latest") == [[(1, 20, 0, 30, 30)]]


def flags(**options):
    return read(ROOT, **options).train[0][1]["is_crowd"].tolist()


def test_cvats_crowds_are_its_masks_and_count():
    kit.write_coco(ROOT / "a.json", ROOT, [0])
    document = json.loads((ROOT / "a.json").read_text())
    document["annotations"][0]["iscrowd"] = 1
    write(ROOT / "a.json", json.dumps(document))
    assert "1 box(es) are crowds, and are neither trained on nor scored." in read(ROOT).notes
    document["annotations"][0]["attributes"] = {"occluded": False}
    write(ROOT / "a.json", json.dumps(document))
    assert (flags(), flags(crowds="ignore")) == ([False, False], [True, False])
    assert any("as pycocotools would" in note for note in read(ROOT).notes)


def test_a_repeated_box_is_counted():
    blank()
    write(ROOT / "a.txt", "0 .5 .5 .1 .1\n1 .5 .5 .1 .1\n0 .5 .5 .1 .1")
    assert any(note.startswith("1 box(es) repeat another") for note in read(ROOT).notes)


def test_difficult_boxes_count_unless_they_are_to_be_ignored():
    kit.write_voc(ROOT, ROOT, [0])
    text = (ROOT / "0.xml").read_text()
    write(ROOT / "0.xml", text.replace("green</name>", "green</name><difficult> 1 </difficult>"))
    assert (flags(), flags(difficult="ignore")) == ([False, False], [True, False])


def test_boxes_that_resizing_all_but_removes_are_counted():
    blank(height=320, width=480)
    write(ROOT / "a.xml", voc_text(320, 480, [(1, 0, 0, 19, 99), (1, 0, 0, 20, 20)]))
    assert any(note.startswith("1 box(es) are under 2 pixels") for note in read(ROOT).notes)


ALIASES = "".join(f"a{index}: &a{index} [*a{index - 1}, *a{index - 1}]\n" for index in range(1, 60))


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("data.yaml", f"names: [a]\na0: &a0 [x]\n{ALIASES}train: *a59", "must be a path"),
        ("data.yaml", f"a0: &a0 [x]\n{ALIASES}names: *a59", "must list the classes"),
        ("data.yaml", "names: " + "[" * 21 + "]" * 21, "limit of 20 levels"),
        ("data.yaml", "names: [" + "a," * 200_000, "100,000 values"),
        ("data.yaml", "names: [a]\n" + "#" * 2**20, "limit of 1 MB"),
        ("a.txt", "0 .5 .5 .1 .1\n" * 10_001, "over 10,000 boxes"),
        ("a.txt", "0 .5 .5 .1 .1 " * 2**21, "limit of 16 MB"),
        ("a.json", '{"images": [], "annotations": ' + "[" * 500_000, "not valid JSON"),
        ("a.xml", "<annotation>" * 100_000, "not valid XML"),
    ],
    ids=range(9),
)
def test_label_files_past_a_limit_are_refused(file, text, words):
    blank()
    write(ROOT / "a.txt", "0 .5 .5 .1 .1" if file == "data.yaml" else "A caption.")
    write(ROOT / file, text)
    with pytest.raises(InputError, match=words):
        read(ROOT)
