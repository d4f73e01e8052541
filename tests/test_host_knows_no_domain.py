"""The host names no built-in and imports no image library. Plugins can do what built-ins do."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from pipeline_kit import command, in_empty_folder, install  # noqa: F401
from training_kit import points, small

import pipetrain
from pipetrain.diagnostics.dry_run import try_stages
from pipetrain.diagnostics.find_lr.range_test import range_test
from pipetrain.host import Host
from pipetrain.inference.inputs import read_inputs
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.pipeline.load import load_plan
from pipetrain.records.reader import read_record
from pipetrain.records.samples import THUMBNAILS

# The fixtures are imported, which ruff takes for a second definition where a test asks for one.
# ruff: noqa: F811

PACKAGE = Path(pipetrain.__file__).parent
NOT_THE_HOST = ("builtin/", "vision.py", "template/")

IMAGE_LIBRARIES = {"PIL", "torchvision", "timm", "cv2"}
MAY_IMPORT_THEM = {
    "dashboard/images.py": "it serves the images that a run has stored",
    "toolkit/images.py": "it has public helpers for plugins, which the host does not call",
}

# These are also the host's own words: a kind of task, a unit of spans, an event or a key.
COMMON_WORDS = {"auto", "classification", "regression", "tokens", "checkpoint", "progress"}
MAY_NAME_BUILT_INS = {
    "analysis/": "it gives advice on stored runs without loading their plugins",
    "dashboard/": "it has JSON keys of the same names",
    "records/": "it reads stored runs, and has groups and folders of the same names",
    "pipeline/merge.py": "it has the default tables",
    "pipeline/changes.py": "it reads stored pipelines",
    "pipeline/preprocessors.py": "it maps the class paths in stored runs to today's names",
    "pipeline/catalogue.py": 'it uses "table" for a TOML table',
    "toolkit/targets.py": "it tells data sources what the built-in tasks expect",
    "torch_utils/index_checks.py": "it names a function of torch",
    "testing/simulation/": "it names functions of torch",
}


def host_nodes(exceptions):
    for file in sorted(PACKAGE.rglob("*.py")):
        path = file.relative_to(PACKAGE).as_posix()
        if not path.startswith((*NOT_THE_HOST, *exceptions)):
            yield from ((path, node) for node in ast.walk(ast.parse(file.read_bytes())))


def imported_modules(node):
    if isinstance(node, ast.ImportFrom):
        return [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_the_host_imports_no_image_library():
    found = {
        (path, module)
        for path, node in host_nodes(MAY_IMPORT_THEM)
        for module in imported_modules(node)
        if module.partition(".")[0] in IMAGE_LIBRARIES
    }
    assert found == set()


def test_the_host_calls_none_of_the_toolkits_image_helpers():
    tree = ast.parse((PACKAGE / "toolkit/images.py").read_bytes())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    helpers = {f"pipetrain.toolkit.{name}" for name in ["images", *names]}
    found = {
        (path, module)
        for path, node in host_nodes(["toolkit/__init__.py"])
        for module in helpers.intersection(imported_modules(node))
    }
    assert found == set()


def test_the_host_names_no_built_in():
    host, names = Host(), set()
    for plugin in map(host.plugin, host.namespaces):
        names.update(plugin.preprocessors, plugin.starters, *plugin.factories.values())
    assert {"freeze", "vision.flip", "numeric_columns"} <= names
    found = {
        (path, node.value)
        for path, node in host_nodes(MAY_NAME_BUILT_INS)
        if isinstance(node, ast.Constant) and node.value in names - COMMON_WORDS
    }
    assert found == set()


@pytest.mark.parametrize("path", MAY_IMPORT_THEM | MAY_NAME_BUILT_INS)
def test_an_exception_names_a_part_of_the_package(path):
    assert (PACKAGE / path).exists()


SOUNDS = """
import numpy, pipetrain, torch

class Sounds(pipetrain.Domain):
    def sample_keys(self, dataset):
        return numpy.array([clip for _, _, clip in dataset])

    def thumbnailer(self, data):
        return lambda batch: [numpy.full((2, 5, 3), 7, "u1")] * batch.size

    def draw_samples(self, data, task, batch, *, captions, outputs, targets):
        return f"{len(captions)} {len(outputs)} {len(targets)}".encode()

    def answer_file(self, answer, source, data):
        return pipetrain.AnswerFile(".wav", b"RIFF")

class Waves(pipetrain.Task):
    def prediction_arrays(self, output, size):
        return output

@pipetrain.hookimpl
def pipetrain_tasks():
    return {"waves": Waves}

@pipetrain.hookimpl
def pipetrain_domains():
    return {"sounds": Sounds()}
"""

CLIPS = """
import torch

def clips():
    def split(numbers):
        return [(torch.randn(4), number % 3, number) for number in numbers]
    return {"train": split(range(16)), "valid": split(range(13, 24))}
"""


@pytest.mark.parametrize("is_used", [True, False])
def test_a_plugins_domain_is_asked_only_if_the_pipeline_uses_that_plugin(install, capsys, is_used):
    install("acme-sounds", "sounds", SOUNDS)
    Path("clips.py").write_text(CLIPS)
    task = {"use": "sounds.waves" if is_used else "auto"}
    tables = small(data={"use": "./clips.py:clips"}, model={"use": "mlp"}, task=task)
    run = pipetrain.train(tables, out="run")

    # Only the keys show that three clips are in both splits.
    assert run.summary["valid"]["size"].iloc[-1] == (8 if is_used else 11)
    samples = read_record(Path("run")).samples
    assert (THUMBNAILS in samples) == is_used
    command(capsys, "replay", "run", "--step", "1", "--out", "batch.png")
    assert Path("batch.png").exists() == is_used
    if is_used:
        assert (samples[THUMBNAILS][1]["pixels"] == 7).all()
        assert Path("batch.png").read_bytes() == b"8 8 8"
        np.save("new.npy", np.zeros((1, 4), np.float32))
        command(capsys, "predict", "run", "new.npy", "--out", "answers")
        assert Path("answers/0.wav").read_bytes() == b"RIFF"


def test_a_hook_that_gives_a_class_in_place_of_a_domain_is_explained(install):
    install("acme-sounds", "sounds", SOUNDS.replace("Sounds()}", "Sounds}"))
    assert "pipetrain_domains must return {name: Domain()}" in Host().plugin("sounds").problem


def test_a_warm_start_renumbers_the_classes_under_a_datasets_own_key():
    seen = []

    def data(classes):
        samples = [(torch.zeros(4), {"kinds": torch.tensor(0)})] * 8
        return pipetrain.Data(samples, task="classification", classes=classes, class_key="kinds")

    def loss(output, target):
        seen.append(target["kinds"][0].item())
        return output.square().mean()

    def train(out, classes, **overrides):
        tables = small(data=data(classes), model=torch.nn.Linear(4, 2), loss=loss)
        pipetrain.train(tables, out=out, overrides=overrides)
        return seen[-1]

    assert train("parent", ["cat", "dog"]) == 0
    assert train("child", ["dog", "cat"], **{"run.weights": "parent"}) == 1


@pytest.mark.parametrize("shows_progress", [True, False])
def test_a_quiet_run_leaves_out_any_reporter_that_shows_progress(shows_progress):
    calls = []

    class Bar:
        def report(self, split, rows):
            calls.append(split)

    Bar.shows_progress = shows_progress
    pipetrain.train(small(reporters={"bar": {"use": Bar}}), quiet=True)
    assert bool(calls) != shows_progress


@pytest.mark.parametrize("freezes_parameters", [True, False])
def test_find_lr_keeps_any_schedule_that_freezes_parameters(freezes_parameters):
    calls = []

    class Thaw:
        def before_step(self):
            calls.append(1)

    Thaw.freezes_parameters = freezes_parameters
    range_test(load_plan(small(schedule={"use": Thaw})), [1e-3, 1e-2, 1e-1])
    assert len(calls) == (3 if freezes_parameters else 0)


@pytest.mark.parametrize("scores_each_class", [True, False])
def test_a_dry_run_counts_the_outputs_for_any_loss_that_scores_each_class(scores_each_class):
    class Loss(torch.nn.CrossEntropyLoss):
        pass

    Loss.scores_each_class = scores_each_class
    error = try_stages(load_plan(small(model=torch.nn.Linear(4, 5), loss={"use": Loss}))).error
    assert ("gives 5 outputs" in str(error)) == scores_each_class


@pytest.mark.parametrize("keeps_shape", [True, False])
def test_predict_reshapes_flat_rows_for_any_preprocessor_that_keeps_the_shape(keeps_shape):
    class Halve:
        def __call__(self, batch):
            return batch._replace(input=batch.input / 2)

    Halve.keeps_shape = keeps_shape
    squares = [(inputs.view(2, 2), label) for inputs, label in points(8)]
    pipetrain.train(small(data=pipetrain.Data(squares, preprocess=Halve())), out="run")
    np.save("new.npy", points(3).tensors[0])
    trained = TrainedRun.open("run", None, None)
    trained.build_model(None)
    (samples,) = read_inputs(Path("new.npy"), trained)
    assert samples.input.shape == ((3, 2, 2) if keeps_shape else (3, 4))
