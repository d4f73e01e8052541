from pipeline_kit import command, in_empty_folder, write  # noqa: F401

from pipetrain import Span
from pipetrain.pipeline.load import load_plan


def test_init_writes_a_sound_pipeline_into_a_new_folder(capsys):
    assert command(capsys, "init", "new/folder")[0] == 0
    assert load_plan("new/folder/pipeline.toml").run.length == Span("5 epochs")


def test_init_never_overwrites(capsys):
    path = write("pipeline.toml", "mine")
    status, _, err = command(capsys, "init")
    assert (status, path.read_text()) == (2, "mine")
    assert "already exists" in err
