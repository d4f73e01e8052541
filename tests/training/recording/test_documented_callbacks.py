import re
import tomllib
from pathlib import Path

import pipetrain

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/reporters.md").read_text()


def test_the_examples_run_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(code)
    tables = tomllib.loads("".join(re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)))
    overrides = {f"reporters.{name}": table for name, table in tables["reporters"].items()}
    short = {"run.length": "1 epoch", "data.train": 100}
    run = pipetrain.train(ROOT / "pipelines/quickstart.toml", overrides=overrides | short)

    printed = capsys.readouterr()
    assert "reporter_failed" not in run.events["kind"].tolist()
    assert f"train step 1: loss {run.train['loss'][0]:.2f}" in printed.out
    assert "epoch 1: the weights' norm is" in printed.err
    assert (run.folder / "csv/train.csv").exists()
    assert list(run.folder.glob("images/inputs-*.png"))
