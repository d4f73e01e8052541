import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
from pipetrain.testing import check_reporters, check_resume
from pipetrain.toolkit import class_color

STORED = torch.randint(256, (8, 3, 7, 7), generator=torch.Generator().manual_seed(0)).byte()
ZOOM, GAP = 8, 2


def pictures():
    samples = TensorDataset(STORED, torch.arange(8) % 2)
    return pipetrain.Data(samples, samples, preprocess=ImagePreprocess((3, 7, 7)))


def pipeline(steps, **options):
    """An autoencoder, on two batches an epoch."""
    return {
        "run": {"length": f"{steps} steps", "device": "cpu"},
        "data": {"use": pictures},
        "loader": {"batch_size": 4, "shuffle": False, "input": 0, "target": 0},
        "model": {"use": "mlp", "hidden": [4]},
        "loss": {"use": "mse"},
        "optimizer": {"use": "adam", "lr": 0.1},
        "reporters": {"grid": {"use": "vision.grid", **options}},
    }


def tiles(path):
    """The four images of a two by two grid."""
    with Image.open(path) as image:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    starts = (GAP, 2 * GAP + 7 * ZOOM)
    return torch.stack([pixels[:, y::ZOOM, x::ZOOM][:, :7, :7] for y in starts for x in starts])


def unnormalised(images):
    real = STORED.float()
    mean, std = real.mean((0, 2, 3), True), real.std((0, 2, 3), correction=0, keepdim=True)
    return (images * std + mean).clamp(0, 255)


def files(folder):
    return {file.name: file.read_bytes() for file in (folder / "images").iterdir()}


def test_inputs_are_drawn_in_their_own_colours_at_the_interval_and_the_end(tmp_path):
    pipetrain.train(pipeline(7, every="3 steps"), out=tmp_path)
    assert sorted(files(tmp_path)) == [*(f"inputs-{n:08d}.png" for n in (3, 6, 7)), "inputs.gif"]
    assert torch.equal(tiles(tmp_path / "images/inputs-00000003.png"), STORED[:4])
    assert torch.equal(tiles(tmp_path / "images/inputs-00000006.png"), STORED[4:])
    with Image.open(tmp_path / "images/inputs.gif") as animation:
        assert animation.n_frames == 3


def test_outputs_are_those_of_the_latest_training_batch(tmp_path):
    run = pipetrain.train(pipeline(3, show="outputs"), out=tmp_path)
    drawn = tiles(tmp_path / "images/outputs-00000003.png").float()
    torch.testing.assert_close(drawn, unnormalised(run.last_batch.output), rtol=0, atol=0.51)


def test_a_classifiers_answers_are_written_under_its_inputs(tmp_path):
    tables = pipeline(2, show="outputs") | {"loss": {"use": "cross_entropy"}}
    pipetrain.train(tables | {"loader": {"batch_size": 4}}, out=tmp_path)
    with Image.open(tmp_path / "images/outputs-00000002.png") as sheet:
        assert sheet.height > sheet.width
        assert sheet.crop((2, 114, 114, 128)).convert("L").getextrema()[0] < 128


@pytest.mark.slow
def test_samples_keep_one_input_even_across_a_resume(tmp_path):
    options = {"show": "samples", "every": "1 step"}
    unbroken = pipetrain.train(pipeline(5, **options), out=tmp_path / "whole")
    expected = unnormalised(pipetrain.load_model(unbroken.folder)(unbroken.last_batch.input))
    drawn = tiles(unbroken.folder / "images/samples-00000005.png").float()
    torch.testing.assert_close(drawn, expected, rtol=0, atol=0.51)

    cut = pipetrain.train(pipeline(3, **options), out=tmp_path / "cut")
    (cut.folder / "images/samples-00000009.png").write_text("from a step that was lost")
    pipetrain.resume(cut.folder, overrides={"run.length": "5 steps"})
    assert files(cut.folder) == files(unbroken.folder)


def test_a_segmentation_shows_the_photo_the_truth_and_the_answer(tmp_path):
    maps = TensorDataset(STORED / 255, STORED[:, 0].long() % 4)
    tables = pipeline(1, show="outputs") | {
        "data": {"train": maps},
        "loader": {"batch_size": 4},
        "model": torch.nn.Conv2d(3, 4, 3, padding=1),
        "loss": {"use": "cross_entropy"},
    }
    run = pipetrain.train(tables, out=tmp_path)
    picture = np.array(Image.open(tmp_path / "images/outputs-00000001.png"), float)
    # A corner of each of the first photo's cells, which the classes' names seldom reach.
    offsets = GAP + (np.arange(7) * 320 / 7).astype(int) + 4
    photo, *painted = (picture[np.ix_(offsets, offsets + 320 * panel)] for panel in range(3))
    colours = np.array([class_color(number) for number in range(4)])
    _, truth, scores = run.last_batch
    answer = torch.nn.functional.interpolate(scores, 320, mode="bilinear")[0].argmax(0)
    masks = truth[0], answer[offsets - GAP][:, offsets - GAP]
    for panel, mask in zip(painted, masks, strict=True):
        assert (np.abs(panel - 0.3 * photo - 0.7 * colours[mask]).max(2) < 2).mean() > 0.9


class Noisy(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 1)

    def example_input(self, size):
        return torch.randn(size, 3, 5, 14)


def test_a_model_may_state_its_own_input(tmp_path):
    tables = pipeline(2, show="samples", model="main", count=9) | {"model": {"use": Noisy}}
    pipetrain.train(tables, out=tmp_path)
    with Image.open(tmp_path / "images/samples-main-00000002.png") as sheet:
        assert sheet.size == (3 * 14 * 4 + 4 * GAP, 3 * 5 * 4 + 4 * GAP)


@pytest.mark.slow
@pytest.mark.parametrize("show", ["inputs", "outputs", "samples"])
def test_drawing_changes_no_training(show):
    check_reporters(pipeline(4, show=show))
    check_resume(pipeline(4, show=show))


def test_data_without_images_is_refused_before_training(tmp_path):
    tables = pipeline(1) | {"data": {"use": "random_table"}}
    with pytest.raises(pipetrain.InputError, match=r"reporters\.grid.*images have"):
        pipetrain.train(tables, out=tmp_path)
