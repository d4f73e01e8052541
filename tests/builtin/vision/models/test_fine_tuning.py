import copy
import json
import re
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import timm
import torch
import torchvision
from image_kit import everything, pets, pipeline
from torchvision.transforms.v2.functional import normalize
from training_kit import assert_same_run, small

import pipetrain
from pipetrain import Batch, DataInfo, InputError
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
from pipetrain.builtin.vision import models
from pipetrain.builtin.vision.data import folder
from pipetrain.inference.export import export
from pipetrain.inference.predict import Predictions
from pipetrain.inference.trained_run import TrainedRun

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SMALL = "test_resnet.r160_in1k"  # Its normalisation is 0.5 and 0.5.


def info(shape=(3, 32, 32), classes=2, **stated):
    preprocess = ImagePreprocess(shape, **stated)
    names = list(map(str, range(classes)))
    return DataInfo(input_shape=shape, task="classification", classes=names, preprocess=preprocess)


def images(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def output(model, data, stored):
    return model.eval()(data.preprocess(Batch(stored, None, len(stored))).input)


def serve(monkeypatch, state):
    """Stands in for torchvision's download, and lists what was asked for."""
    urls = []
    monkeypatch.setattr(
        "torchvision.models._api.load_state_dict_from_url",
        lambda url, **_: urls.append(url) or copy.copy(state),
    )
    return urls


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(5)
    model, file = torchvision.models.resnet18().eval(), tmp_path_factory.mktemp("w") / "resnet.pth"
    torch.save(model.state_dict(), file)
    return model, file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("squeezenet1_1", {}),
        ("mnasnet0_5", {}),
        ("densenet121", {}),
        ("googlenet", {"aux_logits": True, "init_weights": False}),
    ],
)
def test_published_weights_give_what_torchvision_gives(monkeypatch, name, arguments):
    torch.manual_seed(0)
    source, stored = torchvision.models.get_model(name, **arguments), images(4, 3, 64, 64)
    for layer in source.modules():
        layer.momentum = 1.0
    source(normalize(stored / 255, *IMAGENET))  # Statistics at which the output follows the input.
    state = source.state_dict()
    if name == "densenet121":
        state = {
            re.sub(r"(layer\d+\.[a-z]+)(\d)(?!\.num)", r"\1.\2", key): weight
            for key, weight in state.items()
        }
    serve(monkeypatch, state)
    reference = torchvision.models.get_model(name, weights="DEFAULT").eval()
    data = info((3, 64, 64), classes=1000)
    built = models.model(data, name=name, pretrained=True)
    expected = reference(normalize(stored / 255, *IMAGENET))
    torch.testing.assert_close(output(built, data, stored), expected, rtol=1e-2, atol=1e-2)
    assert output(models.model(info(), name=name, pretrained=True), info(), stored).shape == (4, 2)


def test_a_version_of_the_weights_is_chosen_by_name(monkeypatch):
    urls = serve(monkeypatch, torchvision.models.mobilenet_v2().state_dict())
    models.model(info(), name="mobilenet_v2", pretrained="imagenet1k_v1")
    assert urls == [torchvision.models.MobileNet_V2_Weights.IMAGENET1K_V1.url]
    with pytest.raises(InputError, match="IMAGENET1K_V2"):
        models.model(info(), name="mobilenet_v2", pretrained="v3")


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(url, **_):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", offline)
    with pytest.raises(InputError, match=r"no route.*set `weights` to a local file"):
        models.model(info(), name="squeezenet1_1", pretrained=True)


@pytest.mark.slow
def test_grey_images_get_the_features_of_their_colour_copies(resnet):
    source, file = resnet
    data, grey = info((1, 32, 32), classes=1000), images(2, 1, 32, 32)
    found = output(models.model(data, weights=file), data, grey)
    expected = source((grey.repeat(1, 3, 1, 1) / 255 - 0.449) / 0.226)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_bytes_with_no_preprocessing_are_normalised_by_the_model(resnet):
    source, file = resnet
    model = models.model(DataInfo(input_shape=(3, 32, 32)), weights=file, outputs=1000).eval()
    stored = images(2, 3, 32, 32)
    torch.testing.assert_close(model(stored), source(normalize(stored / 255, *IMAGENET)))


@pytest.mark.slow
def test_a_stated_normalisation_wins_and_two_that_differ_are_refused(resnet, tmp_path):
    torch.save({"state_dict": timm.create_model(SMALL).state_dict()}, tmp_path / "small.pt")
    stated, unstated = info(mean=[0.1] * 3, std=[0.2] * 3), info()
    for data in (stated, unstated):
        models.timm(data, name=SMALL, weights=tmp_path / "small.pt")
    assert (stated.preprocess.mean, unstated.preprocess.mean) == ([0.1] * 3, [0.5] * 3)
    with pytest.raises(InputError, match="different normalisations"):
        models.model(unstated, weights=resnet[1])


def test_weights_that_do_not_fit_are_refused(resnet, tmp_path):
    (tmp_path / "text.pth").write_text("hello")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pth")
    torch.save([1, 2], tmp_path / "list.pth")
    for file, message in [
        (resnet[1], r"does not fit this model: conv1.weight is not in the model.*and \d+ more"),
        (tmp_path / "absent.pth", "there is no file"),
        (tmp_path / "text.pth", "is damaged"),
        (tmp_path / "module.pth", "more than weights"),
        (tmp_path / "list.pth", "no state dict"),
    ]:
        with pytest.raises(InputError, match=message):
            models.model(info(), name="squeezenet1_1", weights=file)
    with pytest.raises(InputError, match="replaces the first layer"):
        models.model(info(), weights=resnet[1], small_images=True)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("resnet18.a1_1k", "resnet18.a1_in1k"), ("timm/resnet18.a1_in1k", "hf-hub:timm/resnet18")],
)
def test_a_wrong_timm_name_gets_a_suggestion(name, advice):
    with pytest.raises(InputError, match=f"try {advice}"):
        models.timm(info(), name=name)


def test_a_timm_transformer_is_built_for_the_datas_size():
    data = info((1, 32, 48))
    model = models.timm(data, name="test_vit", pretrained=False)
    assert output(model, data, images(2, 1, 32, 48)).shape == (2, 2)


@pytest.mark.slow
def test_the_example_keeps_the_backbone_frozen_and_then_trains_it(resnet, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    example = Path(__file__).parents[4] / "pipelines" / "finetune.toml"
    overrides = {
        "data.root": str(pets(tmp_path / "photos")),
        "data.size": 32,
        "model.weights": str(resnet[1]),
        "run.device": "cpu",
    }

    def moved():
        state = pipetrain.load_model(tmp_path / "run", checkpoint="last").state_dict()
        body = {key: weight for key, weight in resnet[0].state_dict().items() if "fc" not in key}
        return {not state[key].equal(weight) for key, weight in body.items()}

    overrides |= {"run.length": "1 epoch", "schedules.rate.over": "6 epochs"}
    pipetrain.train(example, out=tmp_path / "run", overrides=overrides)
    assert moved() == {False}
    pipetrain.resume(tmp_path / "run", overrides={"run.length": "3 epochs"})
    assert moved() == {True}


@pytest.mark.slow
def test_predict_and_export_keep_the_normalisation_and_need_no_first_weights(tmp_path):
    root, file = pets(tmp_path / "photos"), tmp_path / "first.safetensors"
    safetensors.torch.save_file(timm.create_model(SMALL).state_dict(), file)
    model = {"use": "vision.timm", "name": SMALL, "weights": str(file)}
    pipetrain.train(pipeline(root, size=32, model=model), out=tmp_path / "run")
    file.unlink()

    export(TrainedRun.open(tmp_path / "run", "last", None), tmp_path / "out.safetensors", None)
    with safetensors.safe_open(tmp_path / "out.safetensors", "pt") as exported:
        about = json.loads(exported.metadata()["pipetrain"])["preprocess"]
    assert (about["mean"], about["std"]) == ([0.5] * 3, [0.5] * 3)

    plain = timm.create_model(SMALL, num_classes=2, checkpoint_path=tmp_path / "out.safetensors")
    stored, _ = everything(folder(root=root, size=32, cache=tmp_path / "cache").train)
    expected = plain.eval()(stored / 127.5 - 1).softmax(1)[:, 1]
    rows = Predictions(TrainedRun.open(tmp_path / "run", "last", None), root, None)
    assert [row["p_dog"] for row in rows] == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_resume_needs_the_first_weights_only_if_it_has_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = timm.create_model(SMALL)
    torch.save(source.state_dict(), "first.pth")
    data = torch.utils.data.TensorDataset(images(8, 3, 32, 32), torch.arange(8) % 2)
    model = {"use": "vision.timm", "name": SMALL, "weights": "first.pth"}
    tables = small(data={"train": data}, model=model, run={"length": "2 steps"})
    unbroken = pipetrain.train(tables, out="whole")
    for out in ("lost", "paused"):
        pipetrain.train(tables, out=out, until="1 step")
    for checkpoint in Path("lost/checkpoints").iterdir():
        checkpoint.write_bytes(b"damaged")
    assert_same_run(pipetrain.train(tables, out="lost", resume=True), unbroken, splits=["train"])

    Path("first.pth").unlink()
    assert_same_run(pipetrain.train(tables, out="paused", resume=True), unbroken, splits=["train"])
    assert not pipetrain.load_model("paused").training
