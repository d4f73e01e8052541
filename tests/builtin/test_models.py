import pytest
import torch
import torchvision
from builtin.fake_run import class_data
from torch import nn

from pipetrain import DataInfo, InputError
from pipetrain.builtin.core.models import cnn, mlp, tabm
from pipetrain.builtin.vision.models import model as vision_model


def tiny_classifier(data, **options):
    return vision_model(data, name="squeezenet1_1", **options)


def test_mlp_is_the_plain_stack_of_layers():
    torch.manual_seed(0)
    ours = mlp(class_data(input_shape=(2, 3)), hidden=[5, 4], activation="tanh")
    torch.manual_seed(0)
    layers = [nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)]
    inputs = torch.randn(7, 2, 3)
    assert ours(inputs).equal(nn.Sequential(nn.Flatten(), *layers)(inputs))


def test_mlp_adds_batch_norm_and_dropout_to_each_hidden_layer():
    body = mlp(class_data(), hidden=[5, 4], batch_norm=True, dropout=0.5).body
    assert [type(layer) for layer in body] == [nn.Linear, nn.BatchNorm1d, nn.ReLU, nn.Dropout] * 2


@pytest.mark.parametrize("factory", [mlp, cnn, tabm, tiny_classifier])
@pytest.mark.parametrize("target_shape", [(), (1,), (2, 3)])
def test_regression_gives_the_targets_shape_and_bytes_are_scaled(factory, target_shape):
    data = DataInfo(input_shape=(1, 20, 23), task="regression", target_shape=target_shape)
    model = factory(data).eval()
    images = torch.randint(256, (2, 1, 20, 23), dtype=torch.uint8)
    assert model(images).shape == (2, *target_shape)
    assert model(images).equal(model(images / 255))


@pytest.mark.parametrize("size", [(1, 1), (3, 70), (33, 33), (224, 224)])
def test_cnn_takes_any_size_and_stays_small(size):
    model = cnn(class_data(input_shape=(3, *size)))
    assert model(torch.rand(2, 3, *size)).shape == (2, 3)
    assert sum(parameter.numel() for parameter in model.parameters()) < 600_000


def test_without_a_target_the_outputs_must_be_stated():
    data = DataInfo(input_shape=(4,))
    assert mlp(data, outputs=2)(torch.rand(3, 4)).shape == (3, 2)
    with pytest.raises(InputError, match="outputs"):
        mlp(data)


def test_cnn_refuses_rows():
    with pytest.raises(InputError, match=r"shape \(4,\)"):
        cnn(class_data())


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "googlenet"])
def test_classifiers_fit_the_channels_and_classes(name):
    model = vision_model(class_data(input_shape=(1, 32, 32)), name=name)
    assert model.training
    assert model(torch.rand(2, 1, 32, 32)).shape == (2, 3)


@pytest.mark.slow
def test_the_small_image_stem_keeps_the_resolution_and_torchvisions_keys():
    model = vision_model(class_data(input_shape=(3, 8, 8)), small_images=True)
    assert model.maxpool(model.conv1(torch.rand(1, 3, 8, 8))).shape[2:] == (8, 8)
    assert model.state_dict().keys() == torchvision.models.resnet18().state_dict().keys()


@pytest.mark.parametrize(
    ("name", "cause"), [("resnet_18", "closest are resnet18"), ("squeezenet1_0", "8x8 images")]
)
def test_a_classifier_that_cannot_be_built_says_why(name, cause):
    with pytest.raises(InputError, match=cause):
        vision_model(class_data(input_shape=(3, 8, 8)), name=name)
