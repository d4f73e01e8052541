from pathlib import Path

import pytest

from pipetrain.testing import check_device, check_plugin

PIPELINE = Path(__file__).parents[1] / "pipelines" / "fashion-dcgan.toml"


@pytest.mark.slow
def test_the_plugin_passes_the_test_kit():
    smaller = {
        "data": {"use": "random_images", "train": 32, "valid": 8, "test": 0, "size": 8},
        "loader.batch_size": 8,
        "models.generator.width": 2,
        "models.discriminator.width": 2,
    }
    check_plugin("gan", PIPELINE, overrides=smaller)
    check_device(PIPELINE, overrides=smaller)
