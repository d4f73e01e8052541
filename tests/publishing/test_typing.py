import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PLUGIN = Path(__file__).with_name("typed_plugin.py")


@pytest.mark.slow
def test_mypy_finds_each_wrong_component_and_passes_the_right_ones(tmp_path, mypy_cache):
    shutil.copy(PLUGIN, tmp_path)
    options = ["--strict", "--output=json", f"--cache-dir={mypy_cache}"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, PLUGIN.name],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    messages = map(json.loads, done.stdout.splitlines())
    found = {message["line"] for message in messages if message["severity"] == "error"}
    lines = enumerate(PLUGIN.read_text().splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, done.stdout
