"""A pretrained detector is the one that torchvision builds from the same weights."""

from pathlib import Path

import pytest
import torch
from box_kit import as_voc, pipeline
from pipeline_kit import in_empty_folder  # noqa: F401
from torchvision.models import WeightsEnum, get_model

import pipetrain

pytestmark = pytest.mark.slow


def built(name, **options):
    """The detector as a run builds it, and torchvision's own with the same file as its download."""
    published = get_model(name, weights_backbone=None).state_dict()
    torch.save(published, "coco.pth")
    seen = []

    def step(run: pipetrain.RunView):
        seen.append(run.models["main"].model)
        raise StopIteration

    model = {"use": "detection.torchvision", "name": name, "weights": "coco.pth"} | options
    tables = pipeline(as_voc(Path("set")), model=model, step={"use": step})
    del tables["loss"]
    with pytest.raises(StopIteration):
        pipetrain.train(tables, out="run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: published)
        return seen[0], get_model(name, weights="DEFAULT")


def trained(model):
    return {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def norms(model):
    layers = model.named_modules()
    return {name: (type(layer), layer.eps) for name, layer in layers if hasattr(layer, "eps")}


@pytest.mark.parametrize(
    "name",
    [
        "fasterrcnn_resnet50_fpn",
        "retinanet_resnet50_fpn_v2",
        "fasterrcnn_mobilenet_v3_large_fpn",
        "ssd300_vgg16",
    ],
)
def test_the_same_layers_train_with_the_same_norms(name):
    detector, reference = built(name)
    assert trained(detector) == trained(reference)
    assert norms(detector) == norms(reference)


def test_the_whole_backbone_can_train_and_proposals_do_not_undercut_max_boxes():
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    detector, reference = built(name, freeze_first_blocks=False, max_boxes=400)
    assert all(trained(detector).values())
    assert not all(trained(reference).values())
    assert (reference.eval().rpn.post_nms_top_n(), detector.eval().rpn.post_nms_top_n()) == (
        150,
        400,
    )
