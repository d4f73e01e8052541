import numpy as np
import pytest
import torch
from pipeline_kit import command, in_empty_folder  # noqa: F401
from torch.utils.data import TensorDataset
from training_kit import assert_resumes_exactly, small

import pipetrain
from pipetrain import InputError
from pipetrain.builtin.vision.models.whitened_cnn import Whitening

MODEL = {"use": "vision.fast_cnn", "blocks": [[8], [8, 8]]}


def images(count, channels=3, side=9):
    """Neighbouring pixels are correlated, as in photos."""
    noise = torch.rand(count, channels, side, side, generator=torch.Generator().manual_seed(count))
    return (noise + noise.roll(1, 2) + noise.roll(1, 3)) / 3


def test_whitened_patches_have_no_mean_and_the_identity_for_their_covariance():
    layer, photos = Whitening(3), images(200)
    layer.fit(photos)
    positive, negative = layer(photos).chunk(2, dim=1)
    values = (positive - negative).movedim(1, -1).reshape(-1, 12).numpy()
    assert np.abs(values.mean(0)).max() < 1e-4
    np.testing.assert_allclose(np.cov(values.T), np.eye(12), atol=0.01)


@pytest.mark.parametrize("photos", [images(9, 1).expand(-1, 3, -1, -1), torch.ones(9, 3, 4, 4)])
def test_grey_or_blank_photos_do_not_blow_colour_up(photos):
    layer = Whitening(3)
    layer.fit(photos)
    assert layer(images(5)).max() < 200


@pytest.mark.parametrize("target_shape", [(), (2, 3)])
def test_a_regression_resumes_exactly_and_is_rebuilt_without_its_data(target_shape, capsys):
    data = TensorDataset(images(24), torch.randn(24, *target_shape))
    run = assert_resumes_exactly(
        small(data={"train": data}, model=MODEL, loss={"use": "mse"}, optimizer={"use": "muon"})
    )
    model = pipetrain.load_model(run.folder)
    assert model.whitening.weight.any()
    assert model(images(2)).reshape(2, -1).shape == (2, np.prod(target_shape, dtype=int))
    assert command(capsys, "export", run.folder, "--out", "model.pt2")[0] == 0
    exported = torch.export.load("model.pt2").module()
    torch.testing.assert_close(exported(images(5)), model(images(5)))


def test_images_of_one_row_are_refused():
    data = TensorDataset(torch.rand(8, 1, 1, 5), torch.arange(8) % 2)
    with pytest.raises(InputError, match="2 by 2 pixels or more"):
        pipetrain.train(small(data={"train": data}, model=MODEL))
