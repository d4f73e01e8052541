"""Every example in the README, the manual and the plugins' READMEs.

Each page is followed from top to bottom in a small project, so a new example is run as soon as it
is written. `example_sections.py` prepares whatever else a section needs.
"""

import shutil
from contextlib import chdir, nullcontext
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from example_kit import PAGES, ROOT, Example, Reader, examples_on
from example_sections import PIPELINE, SECTIONS
from PIL import Image
from pipeline_kit import in_empty_folder, write  # noqa: F401
from search_kit import Here

import pipetrain
from pipetrain.cli import main

# Sections with tests of their own, and how many examples those run.
ELSEWHERE = {
    ("docs/plugins.md", "From an empty folder to a wheel"): (5, "publishing/test_docs.py"),
    ("docs/plugins.md", "Commands"): (1, "cli/test_plugin_commands.py"),
    ("docs/processes.md", "Slurm, with requeueing"): (1, "test_docs.py"),
    ("docs/processes.md", "Dividing a stream"): (1, "distributed/test_data_in_a_job.py"),
    ("docs/records.md", "Reading a record"): (2, "analysis/test_real_runs.py"),
    ("docs/analysis.md", "Analysis"): (1, "analysis/test_real_runs.py"),
    ("docs/analysis.md", "Many runs in Python"): (1, "analysis/test_real_runs.py"),
    ("docs/devices.md", "Where tensors lie"): (1, "data/loading/test_loading_for_a_gpu.py"),
    ("docs/devices.md", "Testing without a GPU"): (1, "data/loading/test_loading_for_a_gpu.py"),
    ("docs/toolkit.md", "The toolkit"): (1, "toolkit/test_toolkit_helpers.py"),
    ("docs/reporters.md", "A callback of your own"): (
        4,
        "training/recording/test_documented_callbacks.py",
    ),
    ("plugins/pipetrain-mlflow/README.md", "pipetrain-mlflow"): (
        3,
        "../plugins/pipetrain-mlflow/tests/test_mlflow.py",
    ),
    ("plugins/pipetrain-huggingface/README.md", "pipetrain-huggingface"): (
        2,
        "../plugins/pipetrain-huggingface/tests/test_huggingface.py",
    ),
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Photos, a pipeline for them, and its run in runs/first."""
    folder = tmp_path_factory.mktemp("project")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        noise = np.random.default_rng(0).integers(0, 90, (30, 20, 20, 3), dtype=np.uint8)
        for number, pixels in enumerate(noise):
            place = Path("new-photos" if number < 4 else f"photos/{('dark', 'light')[number % 2]}")
            place.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels + 150 * (number % 2)).save(place / f"{number}.png")
        pipetrain.train(write("pipeline.toml", PIPELINE), out="runs/first")
        yield folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples_on, PAGES)], ids=name_of)
def test_the_examples_run(page, project, capsys, monkeypatch):
    shutil.copytree(project, Path.cwd(), dirs_exist_ok=True)
    for shipped in ("pipelines", "plugins"):
        Path(shipped).symlink_to(ROOT / shipped)
    # Jobs of several processes are slow to start, and have their own tests.
    monkeypatch.setattr("pipetrain.cli.training.launch", lambda _, line: main([*map(str, line)]))
    monkeypatch.setattr("pipetrain.sweeps.pool.LocalExecutor", Here)
    reader = Reader(capsys)
    for heading, examples in groupby(examples_on(page), lambda example: example.heading):
        if (key := (name_of(page), heading)) not in ELSEWHERE:
            reader.settings = {}
            with SECTIONS.get(key, nullcontext)(reader):
                for example in examples:
                    reader.follow(example)
    assert not reader.uncalled, "nothing calls these; use them in a function for their section"


def test_each_listed_section_exists_and_has_the_expected_number_of_examples():
    counts = pd.Series(
        [(name_of(page), example.heading) for page in PAGES for example in examples_on(page)]
    )
    counts = counts.value_counts().to_dict()
    assert SECTIONS.keys() <= counts.keys()
    for (page, heading), (count, file) in ELSEWHERE.items():
        assert counts[page, heading] == count, f"have {file} run all under {heading}"
        assert Path(page).name in (ROOT / "tests" / file).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("toml", "[run]\nlenght = 1"),
        ("sh", "pipetrain check absent.toml"),
        ("sh", "pytest tests/absent"),
        ("sh", "make"),
        ("python", "absent()"),
        ("yaml", "a: 1"),
    ],
)
def test_a_faulty_or_unknown_example_fails(language, text, capsys):
    write("pipeline.toml", PIPELINE)
    with pytest.raises((AssertionError, NameError, pipetrain.InputError)):
        Reader(capsys).follow(Example("", language, text))
