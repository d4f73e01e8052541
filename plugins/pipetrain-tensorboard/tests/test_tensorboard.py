import io

import numpy as np
import pytest
import torch
from google.protobuf import text_format
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.projector import ProjectorConfig

import pipetrain
from pipetrain.testing import check_device, check_plugin

BOARD = {"use": "tensorboard.writer"}


def pipeline(steps, **options):
    return {
        "run": {"length": f"{steps} steps", "device": "cpu"},
        "data": {"use": "random_images", "train": 32, "valid": 8, "test": 8, "size": 8},
        "loader": {"batch_size": 8},
        "model": {"use": "mlp", "hidden": [5]},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam"},
        "schedule": {"use": "warmup", "over": "6 steps"},
        "reporters": {"board": BOARD | options},
    }


def read(run, name):
    return EventAccumulator(str(run.folder / "tensorboard" / name)).Reload()


def assert_scalars_equal_the_record(run):
    tables = {"batches": run.train, **run.summary}
    for name, table in tables.items():
        board = read(run, name)
        for column in {"loss", "accuracy", "lr"} & set(table):
            points = [(event.step, event.value) for event in board.Scalars(column)]
            assert points == list(zip(table["step"], table[column], strict=True)), (name, column)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return pipetrain.train(pipeline(8), out=tmp_path_factory.mktemp("board") / "run")


@pytest.mark.slow
def test_the_plugin_passes_the_test_kit():
    check_plugin("tensorboard", pipeline(8))
    check_device(pipeline(8))


def test_scalars_equal_the_record(run):
    assert_scalars_equal_the_record(run)


def test_histograms_are_of_the_weights_after_each_epoch(run):
    board = read(run, "batches")
    for name, parameter in pipetrain.load_model(run.folder).named_parameters():
        last = board.Histograms(f"weights/main/{name}")[-1]
        assert (last.step, last.histogram_value.num) == (8, parameter.numel())
        assert last.histogram_value.max == parameter.max().item()
        assert f"gradients/main/{name}" in board.Tags()["histograms"]


def test_the_inputs_are_drawn_as_a_grid(run):
    images = read(run, "batches").Images("inputs")
    assert [image.step for image in images] == [4, 8]
    assert Image.open(io.BytesIO(images[-1].encoded_image_string)).size == (32, 32)


def test_the_graph_and_the_parameter_count_are_written(run):
    board = read(run, "model")
    assert sum(node.op == "aten::linear" for node in board.Graph().node) == 2
    text = board.Tensors("parameters/text_summary")[0].tensor_proto.string_val[0].decode()
    assert f"| {64 * 5 + 5 + 5 * 10 + 10} |" in text


def test_embeddings_are_the_last_layers_inputs(run):
    folder = run.folder / "tensorboard/model/00008/samples"
    points = torch.from_numpy(np.loadtxt(folder / "tensors.tsv", dtype="f4"))[-8:]
    model = pipetrain.load_model(run.folder)
    head = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]
    torch.testing.assert_close(head(points), model(run.last_batch.input))
    labels = (folder / "metadata.tsv").read_text().split()[-8:]
    assert labels == [str(label) for label in run.last_batch.target.tolist()]


@pytest.mark.slow
def test_extending_a_finished_run_drops_its_final_summaries(tmp_path):
    pipetrain.train(pipeline(6), out=tmp_path)
    assert_scalars_equal_the_record(pipetrain.resume(tmp_path, overrides={"run.length": "9 steps"}))


@pytest.mark.slow
def test_steps_trained_twice_are_shown_once(tmp_path):
    saver = {"savers.checkpoint.every": "2 steps", "savers.checkpoint.keep": "all"}
    pipetrain.train(pipeline(8), out=tmp_path, overrides=saver)
    for file in (tmp_path / "checkpoints").iterdir():
        if file.name != "step-00000002.pt":
            file.unlink()
    run = pipetrain.resume(tmp_path, overrides={"run.length": "9 steps", "optimizer.lr": 0.1})
    assert_scalars_equal_the_record(run)
    assert [image.step for image in read(run, "batches").Images("inputs")] == [4, 8]


@pytest.mark.slow
def test_a_reporter_added_on_a_resume_catches_up(tmp_path):
    pipetrain.train(pipeline(4) | {"reporters": {}}, out=tmp_path)
    overrides = {"run.length": "8 steps", "reporters.board": BOARD}
    assert_scalars_equal_the_record(pipetrain.resume(tmp_path, overrides=overrides))


class Untraceable(torch.nn.Linear):
    def forward(self, images):
        if torch.jit.is_tracing():
            raise RuntimeError("no tracing")
        return super().forward(images.flatten(1))


def test_a_model_that_cannot_be_traced_keeps_its_curves(tmp_path, capsys):
    run = pipetrain.train(pipeline(8) | {"model": Untraceable(64, 10)}, out=tmp_path)
    assert capsys.readouterr().err.count("TensorBoard gets no graph") == 1
    assert_scalars_equal_the_record(run)


def test_each_extra_can_be_turned_off(tmp_path):
    off = {"histograms": "never", "images": "never", "embeddings": 0, "graph": False}
    run = pipetrain.train(pipeline(4, **off), out=tmp_path)
    tags = read(run, "batches").Tags()
    assert tags["images"] == tags["histograms"] == []
    assert not read(run, "model").Tags()["graph"]
    assert not list(tmp_path.rglob("*.tsv"))


@pytest.mark.parametrize("part", ["figures.add_histograms", "embeddings.RecentSamples.add"])
def test_a_failing_figure_does_not_stop_the_other_summaries(part, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(f"pipetrain_tensorboard.{part}", lambda *_: 1 / 0)
    run = pipetrain.train(pipeline(8), out=tmp_path / "run")
    assert_scalars_equal_the_record(run)
    assert read(run, "batches").Tags()["images"] == ["inputs"]
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_embedding_tables_with_odd_names_can_be_projected(tmp_path):
    names = ['the "shop"', "the 'shop'", "x" * 300]
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(10))
    model[0].tables = torch.nn.ModuleDict({name: torch.nn.Embedding(3, 2) for name in names})
    run = pipetrain.train(pipeline(4) | {"model": model}, out=tmp_path / "run")
    folder = run.folder / "tensorboard" / "model"
    listed = text_format.Parse((folder / "projector_config.pbtxt").read_text(), ProjectorConfig())
    files = {folder / embedding.tensor_path for embedding in listed.embeddings}
    assert (len(files), all(file.is_file() for file in files)) == (len(names) + 1, True)
