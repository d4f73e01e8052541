import json
import subprocess
import sys

import pytest
from pipeline_kit import command, in_empty_folder, overlay, write  # noqa: F401


def test_a_valid_pipeline_passes_without_its_data(capsys):
    path = overlay('[data]\nuse = "vision.dataset"\nname = "MNIST"\nroot = "nowhere"')
    assert command(capsys, "check", path) == (0, "p.toml: ok\n", "")


def test_every_pipeline_is_checked_and_mistakes_exit_2(capsys):
    paths = overlay("run.seed = -1", "a.toml"), overlay(name="b.toml"), "c.toml"
    status, out, err = command(capsys, "check", *paths)
    assert (status, out) == (2, "b.toml: ok\n")
    first, second = err.splitlines()
    assert first == "a.toml:2: run.seed: must be at least 0, not -1"
    assert second.startswith("c.toml: cannot read")


def test_json_holds_the_mistakes_and_nothing_that_local_code_prints(capsys):
    write("net.py", "print('hello')\ndef net(): ...")
    path = overlay('model.use = "./net.py:net"')
    status, out, _ = command(capsys, "check", path, "--json", "--set", "run.seed=-1")
    assert status == 2
    assert json.loads(out) == [
        {
            "pipeline": "p.toml",
            "ok": False,
            "mistakes": ["--set: run.seed: must be at least 0, not -1"],
        }
    ]


@pytest.mark.slow
def test_checking_and_listing_built_ins_import_nothing_heavy():
    path = overlay('loader.augment = [{ use = "vision.flip" }]\nschedule.use = "one_cycle"')
    script = f"""
import sys
from pipetrain.cli import main
for arguments in (["check", "{path}"], ["plugins", "core"], ["plugins", "vision"], ["--help"]):
    try:
        main(arguments)
    except SystemExit as end:
        assert end.code == 0
print(sorted({{"torch", "h5py", "pandas"}} & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-1] == "[]"
