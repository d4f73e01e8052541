import math
import tomllib
from pathlib import Path

import pytest
import torch
from PIL import Image
from pipetrain_gan.losses import discriminator_loss, generator_loss
from pipetrain_gan.networks import Discriminator, Generator

import pipetrain

PIPELINE = Path(__file__).parents[1] / "pipelines" / "fashion-dcgan.toml"
IMAGES = torch.rand(8, 1, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1


def images():
    return {"train": torch.utils.data.TensorDataset(IMAGES, torch.zeros(8))}


def pipeline(steps):
    """The shipped pipeline, on one batch of generated images at a constant learning rate."""
    tables = tomllib.loads(PIPELINE.read_text())
    del tables["schedule"]
    return tables | {
        "run": {"length": f"{steps} steps", "device": "cpu"},
        "data": {"use": images},
        "loader": {"batch_size": 8, "target": False, "shuffle": False},
        "reporters": {"samples": tables["reporters"]["samples"] | {"every": "2 steps", "count": 4}},
    }


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 48), (1, 8, 8)])
def test_the_networks_fit_the_images(shape):
    data = pipetrain.DataInfo(input_shape=shape)
    generated = Generator(data, latent_size=5, width=2)(torch.randn(3, 5))
    assert generated.shape == (3, *shape)
    assert Discriminator(data, width=2)(generated).shape == (3,)


@pytest.mark.parametrize("shape", [(1, 27, 27), (10,), None])
def test_other_inputs_are_refused(shape):
    with pytest.raises(pipetrain.InputError, match="a DCGAN needs"):
        Generator(pipetrain.DataInfo(input_shape=shape))


def test_the_losses_are_those_of_the_original_gan_paper():
    real, fake = torch.tensor([0.8]).logit(), torch.tensor([0.3]).logit()
    assert discriminator_loss()((real, fake), None) == pytest.approx(-math.log(0.8 * 0.7))
    assert generator_loss()(fake, None) == pytest.approx(-math.log(0.3))


def test_training_equals_a_plain_torch_loop(tmp_path):
    rows = pipetrain.train(pipeline(4), out=tmp_path / "run").train

    torch.manual_seed(0)
    data = pipetrain.DataInfo(input_shape=(1, 8, 8))
    generator, discriminator = Generator(data, width=16), Discriminator(data, width=16)
    generator_optimizer, discriminator_optimizer = (
        torch.optim.Adam(network.parameters(), 1e-3, (0.5, 0.999))
        for network in (generator, discriminator)
    )
    bce, real_labels = torch.nn.BCEWithLogitsLoss(), torch.ones(8)

    def minimise(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return pytest.approx(loss.item(), rel=1e-4)

    assert len(rows) == 4
    for row in rows.itertuples():
        real, fake = discriminator(IMAGES), discriminator(generator(torch.randn(8, 64)).detach())
        assert row.real_score == pytest.approx(real.sigmoid().mean().item(), rel=1e-4)
        assert row.loss_discriminator == minimise(
            bce(real, real_labels * 0.9) + bce(fake, real_labels * 0), discriminator_optimizer
        )
        assert row.loss_generator == minimise(
            bce(discriminator(generator(torch.randn(8, 64))), real_labels), generator_optimizer
        )


@pytest.mark.slow
def test_grids_come_at_their_interval_and_a_resume_writes_the_same_images(tmp_path):
    pipetrain.train(pipeline(5), out=tmp_path / "whole")
    pipetrain.train(pipeline(2), out=tmp_path / "cut")
    (tmp_path / "cut/images/samples-00000003.png").write_text("from a step that was lost")
    pipetrain.resume(tmp_path / "cut", overrides={"run.length": "5 steps", "data.use": images})
    whole, cut = (
        {file.name: file.read_bytes() for file in (tmp_path / name / "images").iterdir()}
        for name in ("whole", "cut")
    )
    assert sorted(whole) == [*(f"samples-{step:08d}.png" for step in (2, 4, 5)), "samples.gif"]
    assert cut == whole
    with Image.open(tmp_path / "whole/images/samples-00000005.png") as grid:
        assert grid.size == (118, 118)


def test_a_missing_table_is_named(tmp_path):
    tables = pipeline(1)
    del tables["losses"]["generator"]
    with pytest.raises(pipetrain.InputError, match=r"\[losses\.generator\]"):
        pipetrain.train(tables, out=tmp_path / "run")
