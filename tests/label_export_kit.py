"""The photos of box_kit, in the layouts that labelling tools export.

Each function writes one layout into `root`. Wherever the tool allows it, every split numbers its
photos from 0, like a video's frames.
"""

import json

import yaml
from box_kit import coco_document, photo, voc_text
from photo_kit import NAMES, save
from pipeline_kit import write

SPLITS = {"train": range(6), "valid": range(6, 9), "test": range(9, 11)}
CVAT_NAMES = {"train": "Train", "valid": "Validation", "test": "Test"}
ALL = range(11)


def yolo_text(number, form="{label} {x} {y} {width} {height}"):
    pixels, objects = photo(number)
    height, width, _ = pixels.shape
    lines = []
    for label, *corners in objects:
        x1, y1, x2, y2 = (
            corner / side for corner, side in zip(corners, [width, height] * 2, strict=True)
        )
        centre = {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2, "width": x2 - x1, "height": y2 - y1}
        box = " ".join(map(str, centre.values()))
        outline = f"{x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2}"
        lines.append(form.format(label=label, box=box, outline=outline, **centre) + "\n")
    return "".join(lines)


def write_yolo(images, labels, numbers, **form):
    """Gives the images' names."""
    for index, number in enumerate(numbers):
        save(images / f"{index}.png", photo(number)[0])
        write(labels / f"{index}.txt", yolo_text(number, **form))
    return [f"{index}.png" for index in range(len(numbers))]


def write_yaml(root, **keys):
    write(root / "data.yaml", yaml.safe_dump({"names": dict(enumerate(NAMES)), **keys}))


def cvat_yolo(root, subsets=CVAT_NAMES):
    lines = ["classes = 3", "names = data/obj.names", "backup = backup/"]
    for split, name in subsets.items():
        folder = root / f"obj_{name}_data"
        images = write_yolo(folder, folder, SPLITS[split])
        write(root / f"{name}.txt", "".join(f"data/{folder.name}/{image}\n" for image in images))
        lines.append(f"{name} = data/{name}.txt")
    write(root / "obj.data", "\n".join(lines))
    write(root / "obj.names", "\n".join(NAMES))


def cvat_ultralytics(root, subsets=CVAT_NAMES):
    for split, name in subsets.items():
        images = write_yolo(root / "images" / name, root / "labels" / name, SPLITS[split])
        write(root / f"{name}.txt", "".join(f"data/images/{name}/{image}\n" for image in images))
    write_yaml(root, path=".", **{name: f"{name}.txt" for name in subsets.values()})


def write_coco(file, images, numbers, **more):
    document = coco_document(numbers) | more
    for image in document["images"]:
        image["file_name"] = f"{numbers.index(image['id'])}.png"
        save(images / image["file_name"], photo(image["id"])[0])
    write(file, json.dumps(document))


def cvat_coco(root, subsets=CVAT_NAMES):
    for split, name in subsets.items():
        write_coco(
            root / f"annotations/instances_{name}.json", root / "images" / name, SPLITS[split]
        )


def write_voc(images, labels, numbers, names=None):
    for name, number in zip(names or range(len(numbers)), numbers, strict=True):
        pixels, objects = photo(number)
        save(images / f"{name}.png", pixels)
        write(labels / f"{name}.xml", voc_text(*pixels.shape[:2], objects))


def cvat_voc(root, subsets=CVAT_NAMES):
    for clip, (split, name) in enumerate(subsets.items()):
        names = [f"clip {clip}/{frame}" for frame in range(len(SPLITS[split]))]
        write_voc(root / "JPEGImages", root / "Annotations", SPLITS[split], names)
        write(root / f"ImageSets/Main/{name}.txt", "\n".join(names))
        write(root / f"ImageSets/Main/red_{name}.txt", "".join(f"{stem}  1\n" for stem in names))
    write(root / "labelmap.txt", "# label:color_rgb:parts:actions\nred:255,0,0::\n")


def cvat_xml(images, meta=""):
    return f"<annotations><version>1.1</version><meta>{meta}</meta>\n{images}</annotations>"


def cvat_images(root, subsets=CVAT_NAMES):
    entries = []
    for split, name in subsets.items():
        for index, number in enumerate(SPLITS[split]):
            pixels, objects = photo(number)
            save(root / f"images/{name}/{index}.png", pixels)
            shapes = "".join(
                f'<box label="{NAMES[label]}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
                for label, x1, y1, x2, y2 in objects
            )
            size = 'height="{}" width="{}"'.format(*pixels.shape)
            entries.append(f'<image name="{index}.png" subset="{name}" {size}>{shapes}</image>')
    write(root / "annotations.xml", cvat_xml("".join(entries)))


def darknet(root):
    """One folder, lists from another machine, and a `valid` that is called test.txt."""
    images = write_yolo(root / "data/obj", root / "data/obj", ALL)
    for split, name in zip(SPLITS, ("train", "test", "final"), strict=True):
        lines = (f"C:\\darknet\\data\\obj\\{images[number]}\r\n" for number in SPLITS[split])
        write(root / f"data/{name}.txt", "".join(lines))
    keys = "train  = data/train.txt\nvalid= data/test.txt\ntest = data/final.txt\neval=coco\n"
    write(root / "data/obj.data", f"classes= 3\n{keys}names = data/obj.names\n")
    write(root / "data/obj.names", "\n".join(NAMES))


def lists_alone(root):
    images = write_yolo(root / "JPEGImages", root / "labels", ALL)
    for split, numbers in SPLITS.items():
        write(
            root / f"2007_{split}.txt",
            "".join(f"/x/JPEGImages/{images[number]}\n" for number in numbers),
        )
    write(root / "classes.txt", "\n".join(NAMES))


def roboflow_yolo(root, **form):
    for split, numbers in SPLITS.items():
        write_yolo(root / split / "images", root / split / "labels", numbers, **form)
    write_yaml(root, train="../train/images", val="../valid/images", test="../test/images")
    write(root / "README.roboflow.txt", "It has 11 images, as of 1 2 3 4.")


def roboflow_darknet(root):
    for split, numbers in SPLITS.items():
        write_yolo(root / split, root / split, numbers)
        write(root / split / "_darknet.labels", "\n".join(NAMES))


def roboflow_keras(root):
    for split, numbers in SPLITS.items():
        lines = []
        for index, number in enumerate(numbers):
            pixels, objects = photo(number)
            save(root / split / f"a {index}.png", pixels)
            words = (",".join(map(str, (*corners, label))) for label, *corners in objects)
            lines.append(" ".join([f"a {index}.png", *words]))
        write(root / split / "_annotations.txt", "\n".join(lines))
        write(root / split / "_classes.txt", "\n".join(NAMES))


def roboflow_oriented(root):
    for split, numbers in SPLITS.items():
        for index, number in enumerate(numbers):
            pixels, objects = photo(number)
            save(root / split / f"images/{index}.png", pixels)
            lines = (
                f"{x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2} {NAMES[label]} 0"
                for label, x1, y1, x2, y2 in objects
            )
            write(root / split / f"labelTxt/{index}.txt", "\n".join(lines))
    write_yaml(
        root, path="../datasets/x", train="train/images", val="valid/images", test="test/images"
    )


def roboflow_coco(root):
    # Its first category is the project, which may have a class's name.
    categories = [
        {"id": 10 * index, "name": name} for index, name in enumerate(["red", *NAMES[1:]])
    ]
    for split, numbers in SPLITS.items():
        file = root / split / "_annotations.coco.json"
        write_coco(file, root / split, numbers, categories=categories)


def roboflow_voc(root):
    for split, numbers in SPLITS.items():
        write_voc(root / split, root / split, numbers)


def ultralytics_absolute(root):
    folders = {"train": root, "valid": root / "holdout", "test": root / "later"}
    for split, folder in folders.items():
        write_yolo(folder / "images", folder / "labels", SPLITS[split])
    train, val, test = (str((folder / "images").resolve()) for folder in folders.values())
    write_yaml(root, train=train, val=val, test=test)


def ultralytics_lists(root):
    for name, numbers in {"a": range(3), "b": range(3, 6), "c": range(6, 9), "d": (9, 10)}.items():
        write_yolo(root / "images" / name, root / "labels" / name, numbers)
    write(root / "lists/c.txt", "".join(f"./../images/c/{index}.png\n" for index in range(3)))
    train, test = ["images/a", "images\\b\\"], ["images/d/0.png", "images/d/1.png"]
    write_yaml(root, path="/content/my set", train=train, val="lists/c.txt", test=test)


def ultralytics_nested(root):
    """Train's folder has the others in it."""
    for split, name in zip(SPLITS, ("", "b", "c"), strict=True):
        write_yolo(root / "images" / name, root / "labels" / name, SPLITS[split])
    write_yaml(root, train="images", val="images/b", test="images/c")


def voc_devkit(root):
    years = {
        "VOC2007": {"train": range(3), "val": range(6, 8), "test": range(9, 11)},
        "VOC2012": {"train": range(3, 6), "val": [8]},
    }
    for name, lists in years.items():
        year = root / "VOCdevkit" / name
        lists["trainval"] = [*lists["train"], *lists["val"]]
        numbers = sorted({number for listed in lists.values() for number in listed})
        write_voc(year / "JPEGImages", year / "Annotations", numbers)
        save(year / "SegmentationClass/0.png", photo(0)[0])
        for split, listed in lists.items():
            stems = [str(numbers.index(number)) for number in listed]
            write(year / f"ImageSets/Main/{split}.txt", "\n".join(stems))
            write(
                year / f"ImageSets/Main/train_{split}.txt",
                "".join(f"{stem} -1\n" for stem in stems),
            )


def regions(number):
    """Label Studio's results."""
    pixels, objects = photo(number)
    height, width, _ = pixels.shape
    size = {"original_width": width, "original_height": height}
    return [
        size
        | {"type": "rectanglelabels", "from_name": "label", "to_name": "image"}
        | {
            "value": {"x": 100 * x1 / width, "y": 100 * y1 / height, "rotation": 0}
            | {"width": 100 * (x2 - x1) / width, "height": 100 * (y2 - y1) / height}
            | {"rectanglelabels": [NAMES[label]]}
        }
        for label, x1, y1, x2, y2 in objects
    ]


def label_studio_json(root, minimal=False):
    """The photos are the user's own, without the code that an upload's name is given."""
    tasks = []
    for number in SPLITS["train"]:
        save(root / f"photos/my {number}.png", photo(number)[0])
        data = {"image": f"/data/upload/7/0a1b2c3{number}-my_{number}.png"}
        if minimal:
            found = [{**region, **region["value"]} for region in regions(number)]
            tasks.append(data | {"id": number, "annotation_id": number + 1, "label": found})
        else:
            tasks.append({"id": number, "data": data, "annotations": [{"result": regions(number)}]})
    write(root / "project-7.json", json.dumps(tasks))


def label_studio_json_min(root):
    label_studio_json(root, minimal=True)


def label_studio_yolo(root):
    for number in SPLITS["train"]:
        save(root / f"images/{number}.png", photo(number)[0])
        write(root / f"labels/0a1b2c3{number}-{number}.txt", yolo_text(number))
    categories = [{"id": index, "name": NAMES[index]} for index in (2, 0, 1)]
    write(root / "classes.txt", "\n".join(category["name"] for category in categories))
    notes = {"categories": categories, "info": {"contributor": "Label Studio"}}
    write(root / "notes.json", json.dumps(notes))


def label_studio_coco(root):
    info = {"contributor": "Label Studio"}
    write_coco(root / "result.json", root / "images", SPLITS["train"], info=info)


def label_studio_voc(root):
    write_voc(root / "images", root / "Annotations", SPLITS["train"])
    save(root / "images/not yet labelled.png", photo(20)[0])
    for file in root.glob("Annotations/*"):
        owner = "<owner><name>Label Studio</name></owner>"
        file.write_text(file.read_text().replace("<size>", f"{owner}<size>"))


CVAT = [cvat_yolo, cvat_ultralytics, cvat_coco, cvat_voc, cvat_images]
WITH_SPLITS = [
    *CVAT, darknet, lists_alone, roboflow_yolo, roboflow_darknet, roboflow_keras, roboflow_oriented,
    roboflow_coco, roboflow_voc, ultralytics_absolute, ultralytics_lists, ultralytics_nested,
    voc_devkit,
]  # fmt: skip
WITHOUT_SPLITS = [
    label_studio_json, label_studio_json_min, label_studio_yolo, label_studio_coco, label_studio_voc
]  # fmt: skip
