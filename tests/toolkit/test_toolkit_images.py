import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms.v2.functional import normalize

import pipetrain
from pipetrain import DataInfo, InputError
from pipetrain.toolkit import adopt_normalization, first_images, image_grid

MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]


def test_a_third_partys_model_gets_built_in_images_normalised_as_it_asks(tmp_path):
    seen = []

    def pretrained(data: DataInfo):
        model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, data.num_classes))
        adopt_normalization(model, data, MEAN, STD)
        model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
        return model

    images = torch.tensor([10, 100, 200], dtype=torch.uint8)[:, None, None].expand(8, 3, 4, 4)
    np.savez(tmp_path / "data.npz", x=images.numpy(), y=np.arange(8) % 2)
    pipeline = {
        "run": {"length": "1 step"},
        "data": {"use": "arrays", "path": str(tmp_path / "data.npz")},
        "model": {"use": pretrained},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd"},
    }
    pipetrain.train(pipeline, out=tmp_path / "run")
    torch.testing.assert_close(seen[-1][0], normalize(images[0] / 255, MEAN, STD))


def test_with_other_data_the_model_normalises_bytes_and_leaves_floats():
    model, images = nn.Identity(), torch.arange(48, dtype=torch.uint8).view(1, 3, 4, 4)
    adopt_normalization(model, DataInfo(input_shape=(3, 4, 4)), MEAN, STD)
    torch.testing.assert_close(model(images), normalize(images / 255, MEAN, STD))
    assert model(images.float()).equal(images.float())
    with pytest.raises(InputError, match="takes images"):
        adopt_normalization(model, DataInfo(input_shape=(5,)), MEAN, STD)


def test_images_are_found_inside_an_input():
    images = torch.zeros(2, 3, 4, 4)
    assert first_images({"mask": torch.zeros(2, 5, 4, 4), "pair": (None, images)}) is images
    assert first_images([torch.zeros(2, 3)]) is None


def test_a_grid_shows_each_image_and_marks_what_is_not_finite():
    images = torch.tensor([0.0, 0.2, torch.nan]).view(3, 1, 1, 1).expand(3, 1, 8, 8)
    colours = {colour for _, colour in image_grid(images, DataInfo()).getcolors()}
    assert colours == {(0, 0, 0), (51, 51, 51), (255, 0, 255), (255, 255, 255)}


def test_captions_tell_accented_letters_apart():
    grids = [
        image_grid(torch.zeros(1, 3, 8, 8), DataInfo(), captions=[[letter]]) for letter in "öéж"
    ]
    assert len({grid.tobytes() for grid in grids}) == 3
