"""What labelling tools export is read with its own splits, and no held-out photo is trained on."""

import json
import shutil
import tomllib
from pathlib import Path

import label_export_kit as kit
import pytest
from box_kit import objects_of, photo, read
from label_export_kit import SPLITS
from photo_kit import save
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from pipetrain_detection.formats import voc

import pipetrain
from pipetrain import InputError
from pipetrain.api.reading import reading_as

ROOT = Path("set")


def found(**options):
    data = read(ROOT, **options)
    return {split: sorted(objects_of(data, split)) for split in SPLITS if getattr(data, split)}


def expected(**splits):
    return {
        name: sorted(photo(number)[1] for number in numbers)
        for name, numbers in (splits or SPLITS).items()
    }


def refusal(option, **options):
    with pytest.raises(InputError) as caught:
        read(ROOT, skip_faulty=True, **options)
    assert caught.value.option == option
    return str(caught.value)


@pytest.mark.parametrize("export", kit.WITH_SPLITS + kit.WITHOUT_SPLITS)
def test_an_export_keeps_its_boxes_and_splits_and_init_knows_it(export, capsys):
    export(ROOT)
    has_splits = export in kit.WITH_SPLITS
    assert found() == (expected() if has_splits else expected(train=SPLITS["train"]))
    # VOC has masks too, so there init asks which is meant.
    kind = ["--kind", "detection.boxes"] if export is kit.voc_devkit else []
    status, _, err = command(capsys, "init", "--data", "set", *kind)
    assert status == 0, err
    written = tomllib.loads(Path("pipeline.toml").read_text())
    assert written["data"]["use"] == "detection.boxes"
    assert ("split" in written) != has_splits


@pytest.mark.parametrize("export", kit.CVAT)
def test_a_subset_with_an_unknown_name_is_asked_about(export):
    export(ROOT, {"train": "Train", "valid": "night"})
    assert "night" in refusal("splits")
    names = {"train": "Train", "valid": "night"}
    if export is kit.cvat_coco:
        names = {split: f"annotations/instances_{name}.json" for split, name in names.items()}
    assert found(splits=names) == expected(train=SPLITS["train"], valid=SPLITS["valid"])


@pytest.mark.parametrize("export", kit.CVAT)
def test_a_lone_subset_is_for_training_unless_it_is_held_out(export):
    export(ROOT, {"train": "default"})
    assert found() == expected(train=SPLITS["train"])
    shutil.rmtree(ROOT)
    export(ROOT, {"train": "Test"})
    assert "held out" in refusal("splits")


@pytest.mark.parametrize(
    "folders",
    [("photos", "holdout"), ("train", "eval"), ("train", "other"), ("a", "val"), ("a", "hold_out")],
)
def test_folders_that_may_be_held_out_are_asked_about(folders):
    for name, split in zip(folders, SPLITS, strict=False):
        kit.write_voc(ROOT / name, ROOT / name, SPLITS[split])
    refusal("splits")
    splits = dict(zip(SPLITS, folders, strict=False))
    assert found(splits=splits) == expected(train=SPLITS["train"], valid=SPLITS["valid"])


@pytest.mark.parametrize(
    "folders", [("training/train", "training/val"), ("TrainImages", "Val set"), ("train1", "VAL")]
)
def test_folders_name_their_splits_in_many_ways(folders):
    for name, split in zip(folders, SPLITS, strict=False):
        kit.write_voc(ROOT / name, ROOT / name, SPLITS[split])
    assert found() == expected(train=SPLITS["train"], valid=SPLITS["valid"])


def test_folders_of_other_names_are_all_for_training():
    for name, numbers in {"valve": range(3), "trainers": range(3, 6)}.items():
        kit.write_voc(ROOT / name, ROOT / name, numbers)
    assert found() == expected(train=range(6))


@pytest.mark.parametrize(
    "val", ["gone.txt", "/other/machine/images", "elsewhere/valid", "stale.txt"]
)
def test_a_split_that_is_not_found_stops_the_run(val):
    kit.write_yolo(ROOT / "images", ROOT / "labels", range(9))
    kit.write_yaml(ROOT, train="/this/machine/images", val=val)
    write(ROOT / "stale.txt", "old name.png")
    assert val in refusal("splits")
    write(ROOT / "mine.txt", "6.png\n7.png\n8.png")
    splits = {"train": ".", "valid": "mine.txt"}
    assert found(splits=splits) == expected(train=range(6), valid=range(6, 9))
    assert "'nowhere' is no folder" in refusal("splits", splits=splits | {"test": "nowhere"})


def test_roboflow_names_a_test_split_that_it_did_not_export():
    kit.roboflow_yolo(ROOT)
    (ROOT / "test").rename(ROOT / "renamed")
    assert "test: '../test/images'" in refusal("splits")
    shutil.rmtree(ROOT / "renamed")
    assert found() == expected(train=SPLITS["train"], valid=SPLITS["valid"])


def test_a_valid_split_that_is_train_again_is_not_used():
    kit.write_yolo(ROOT / "images", ROOT / "labels", range(6))
    kit.write_yaml(ROOT, train="images", val="images")
    assert found() == expected(train=range(6))


def test_a_year_without_lists_is_asked_about():
    kit.voc_devkit(ROOT)
    shutil.rmtree(ROOT / "VOCdevkit/VOC2012/ImageSets")
    assert "VOC2012" in refusal("splits")
    lists = "VOCdevkit/VOC2007/ImageSets/Main"
    splits = {"train": [f"{lists}/trainval.txt", "VOCdevkit/VOC2012"], "valid": f"{lists}/test.txt"}
    assert found(splits=splits) == expected(train=range(9), valid=range(9, 11))


def test_coco_files_that_name_no_split_are_asked_about():
    for name, split in {"first": "train", "second": "valid"}.items():
        kit.write_coco(ROOT / f"{name}.json", ROOT / name, SPLITS[split])
    assert "'first.json', 'second.json'" in refusal("splits")
    splits = {"train": "first.json", "valid": "second.json"}
    assert found(splits=splits) == expected(train=SPLITS["train"], valid=SPLITS["valid"])


def test_the_coco_file_that_was_split_may_lie_beside_its_parts():
    kit.write_coco(ROOT / "all.json", ROOT / "images", range(9))
    whole = json.loads((ROOT / "all.json").read_text())
    for split in ("train", "valid"):
        part = {
            key: [
                entry for entry in whole[key] if entry.get("image_id", entry["id"]) in SPLITS[split]
            ]
            for key in ("images", "annotations")
        }
        write(ROOT / f"{split}.json", json.dumps(whole | part))
    assert found() == expected(train=SPLITS["train"], valid=SPLITS["valid"])


def test_labels_of_missing_photos_are_faults_and_match_no_other_photo():
    kit.roboflow_yolo(ROOT)
    shutil.rmtree(ROOT / "test/images")
    (ROOT / "valid/images/0.png").unlink()
    with pytest.raises(InputError, match=r"(?s)test/labels/1.txt: it has no.*valid/labels/0.txt"):
        read(ROOT)
    assert found(skip_faulty=True) == expected(train=SPLITS["train"], valid=[7, 8])


def test_a_missing_listed_photo_is_not_taken_from_another_split():
    kit.cvat_yolo(ROOT, {"train": "train", "valid": "valid"})
    for file in ROOT.glob("obj_valid_data/0.*"):
        file.unlink()
    assert found(skip_faulty=True) == expected(train=SPLITS["train"], valid=[7, 8])


@pytest.mark.parametrize(
    ("export", "file", "kept"),
    [
        (kit.roboflow_coco, "valid/_annotations.coco.json", 30),
        (kit.ultralytics_nested, "data.yaml", 0),
    ],
)
def test_a_file_of_splits_that_was_cut_short_stops_the_run(export, file, kept):
    export(ROOT)
    (ROOT / file).write_bytes((ROOT / file).read_bytes()[:kept])
    with pytest.raises(InputError, match=file):
        read(ROOT, skip_faulty=True)


def test_two_sets_of_labels_are_asked_about():
    kit.write_yolo(ROOT / "images", ROOT / "labels", range(6), form="{label} .5 .5 .1 .1")
    kit.write_yolo(ROOT / "images", ROOT / "checked", range(6))
    kit.write_yaml(ROOT)
    assert "checked/0.txt and labels/0.txt" in refusal("labels")
    assert found(labels="checked") == expected(train=range(6))


def test_two_yaml_files_that_disagree_are_asked_about():
    kit.roboflow_yolo(ROOT)
    (ROOT / "data.yaml").rename(ROOT / "fold.yaml")
    kit.write_yaml(ROOT, train="valid/images", val="train/images")
    assert "data.yaml and fold.yaml" in refusal("labels")
    assert found(labels="fold.yaml") == expected()


def test_windows_letter_case_and_litter_change_nothing():
    kit.roboflow_yolo(ROOT)
    (ROOT / "valid").rename(ROOT / "Valid")
    (ROOT / "train/labels").rename(ROOT / "train/Labels")
    (ROOT / "train/Labels/0.txt").rename(ROOT / "train/Labels/0.TXT")
    kit.write_yaml(
        ROOT, path="D:\\my set", train="train\\images", val="valid\\Images\\", test="test"
    )
    for name in (
        "._data.yaml",
        "train/Labels/._1.txt",
        "__MACOSX/val.txt",
        "test/labels/Thumbs.db",
    ):
        write(ROOT / name, "\0\5")
    assert found() == expected()


@pytest.mark.slow
def test_init_asks_about_ambiguous_labels_and_what_it_then_writes_runs(capsys):
    kit.roboflow_yolo(ROOT, form="{label} {box} 0.9")
    status, _, err = command(capsys, "init", "--data", "set")
    assert status == 2
    assert "--set data.yolo_columns=" in err
    answer = 'data.yolo_columns=["box", "confidence"]'
    status, _, err = command(capsys, "init", "--data", "set", "--set", answer)
    assert status == 0, err
    small = {"model.encoder": "test_resnet", "model.pretrained": False, "data.size": 32}
    run = pipetrain.train("pipeline.toml", overrides={"run.length": "1 step"} | small)
    assert run.attributes["data"]["sizes"] == {"train": 6, "valid": 3, "test": 2}


def test_init_asks_about_phone_photos_though_their_folders_look_like_classes(capsys):
    for number, day in enumerate(["monday", "friday"]):
        save(ROOT / day / f"{number}.jpg", photo(number)[0], 6)
        write(ROOT / day / f"{number}.txt", "0 .5 .5 .2 .2")
    status, _, err = command(capsys, "init", "--data", "set")
    assert (status, "EXIF rotates 2 photo(s)" in err, "--set data.exif=" in err) == (2, True, True)
    assert command(capsys, "init", "--data", "set", "--set", "data.exif=stored")[0] == 0
    assert tomllib.loads(Path("pipeline.toml").read_text())["data"]["exif"] == "stored"


def test_init_takes_cvats_coco_export_of_painted_masks_for_masks(capsys):
    kit.write_coco(ROOT / "a.json", ROOT, [0])
    document = json.loads((ROOT / "a.json").read_text())
    for annotation in document["annotations"]:
        runs = {"counts": [0, 9], "size": [3, 3]}
        annotation |= {"iscrowd": 1, "segmentation": runs, "attributes": {"occluded": False}}
    write(ROOT / "a.json", json.dumps(document))
    assert "for detection.masks" in command(capsys, "init", "--data", "set")[1]


def test_each_init_reads_the_labels_once_and_sees_what_has_changed(capsys, monkeypatch):
    reads, read_voc = [], voc.read
    monkeypatch.setattr(voc, "read", lambda *given: reads.append(1) or read_voc(*given))

    def holds_some_out(out):
        assert command(capsys, "init", out, "--data", "set")[0] == 0
        return "split" in tomllib.loads(Path(out, "pipeline.toml").read_text())

    kit.write_voc(ROOT / "train", ROOT / "train", SPLITS["train"])
    assert (holds_some_out("first"), len(reads)) == (True, 1)
    kit.write_voc(ROOT / "valid", ROOT / "valid", SPLITS["valid"])
    assert (holds_some_out("second"), len(reads)) == (False, 2)


def test_the_advice_on_two_sets_of_labels_keeps_every_split():
    for split, numbers in SPLITS.items():
        kit.write_yolo(ROOT / "images" / split, ROOT / "labels" / split, numbers)
    write(ROOT / "classes.txt", "ground\nred\ngreen")
    write(ROOT / "runs/predict/labels/5.txt", "1 .5 .5 .2 .2")
    assert 'labels = ["labels"]' in refusal("labels")
    assert found(labels=["labels"]) == expected()


def test_a_table_that_holds_labelled_photos_out_stops_the_run():
    kit.write_yolo(ROOT / "images", ROOT / "labels", range(3))
    save(ROOT / "test/new.png", photo(4)[0])
    write(ROOT / "classes.txt", "ground\nred\ngreen")
    write(ROOT / "test.csv", "file\nnew.png")
    assert found() == expected(train=range(3))
    write(ROOT / "photos.csv", "file,split\n0.png,train\n1.png,val")
    assert "photos.csv seems to hold some photos out" in refusal("splits")
    assert found(splits={"train": "."}) == expected(train=range(3))


def test_a_split_among_a_tasks_fields_is_kept():
    kit.label_studio_json(ROOT)
    tasks = json.loads((ROOT / "project-7.json").read_text())
    for task in tasks:
        task["data"]["split"] = "train" if task["id"] < 4 else "val"
    write(ROOT / "project-7.json", json.dumps(tasks))
    assert found() == expected(train=range(4), valid=range(4, 6))


def test_an_indented_yaml_file_is_read_and_init_takes_its_path(capsys):
    kit.ultralytics_nested(ROOT)
    lines = ["path: .", *(ROOT / "data.yaml").read_text().splitlines()]
    (ROOT / "data.yaml").write_text("".join(f"    {line}\n" for line in lines))
    assert command(capsys, "init", "--data", "set/data.yaml")[0] == 0
    written = tomllib.loads(Path("pipeline.toml").read_text())["data"]
    assert written["root"] == "set"
    assert found(labels=written["labels"]) == expected()


def test_photos_that_share_a_label_file_are_not_taken_for_background():
    kit.write_yolo(ROOT, ROOT, range(3))
    kit.write_yaml(ROOT)
    shutil.copy(ROOT / "0.png", ROOT / "0.jpg")
    assert found(skip_faulty=True) == expected(train=[1, 2])


def test_a_stored_run_keeps_the_splits_that_it_began_with():
    kit.cvat_yolo(ROOT)
    with reading_as({"reading_version": 2}):
        assert found() == expected(train=kit.ALL)
