"""The examples and links in the README and the manual."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pipeline_kit import command, in_empty_folder, overlay, write  # noqa: F401
from training_kit import events, small

import pipetrain

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]


def blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )


def run_commands(capsys, block):
    for line in block.splitlines():
        status, _, errors = command(capsys, *shlex.split(line, comments=True)[1:])
        assert status == 0, f"{line}\n{errors}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_from_photos_to_predictions_and_on_through_the_manual(capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    noise = np.random.default_rng(0).integers(0, 90, (30, 20, 20, 3), dtype=np.uint8)
    for number, pixels in enumerate(noise):
        folder = Path("new-photos" if number < 4 else f"photos/{('dark', 'light')[number % 2]}")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels + 150 * (number % 2)).save(folder / f"{number}.png")
    write("pipeline.toml", blocks("README.md", "toml")[0])
    for block in (blocks("README.md", "sh")[2], *blocks("docs/using.md", "sh")):
        run_commands(capsys, block)
    for block in blocks("docs/resume.md", "sh"):
        run_commands(capsys, block.replace("20 epochs", "21 epochs"))
    answers = Path("answers.csv").read_text().splitlines()[1:]
    assert len(answers) == 26
    assert all(row.startswith(row.split(",")[1]) for row in answers)
    assert pipetrain.open_run("runs/first").train["epoch"].max() == 21


def test_the_python_examples_of_the_training_page():
    names = {}
    for block in blocks("docs/training.md", "python"):
        exec(block, names)
    assert names["run"].summary["valid"]["accuracy"].iloc[-1] > 0.9
    run = pipetrain.train(
        small(run={"length": "99 epochs"}, schedule={"use": names["StopWhenSure"], "accuracy": 0.7})
    )
    assert events(run, "stop") == [{"reason": "it is accurate enough"}]
    assert run.train["largest_logit"].notna().all()


@pytest.mark.parametrize(
    "block", [*blocks("docs/training.md", "toml"), *blocks("docs/resume.md", "toml")]
)
def test_the_tables_in_the_manual_train(block):
    overrides = {"run.length": "3 steps"}
    if "encoder" in block:
        head = {"use": "torch.nn:Linear", "in_features": 1, "out_features": 1}
        block = f'drop = ["model", "loss", "optimizer"]\n{block}'
        overrides |= {"data": {"use": "random_table", "task": "regression"}}
        overrides |= {"models.encoder": head | {"in_features": 10}, "models.decoder": head}
    run = pipetrain.train(overlay(block.replace('"backbone"', '"body"')), overrides=overrides)
    assert (run.status, len(run.train)) == ("finished", 3)


def test_the_shell_examples_for_clusters_parse():
    for block in blocks("docs/processes.md", "sh"):
        assert subprocess.run(["bash", "-n"], input=block, text=True).returncode == 0
