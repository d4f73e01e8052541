import numpy as np
import pytest
from dashboard_kit import saved_in
from PIL import Image
from record_kit import command, made_up, save

from pipetrain.dashboard.images import latest_images
from pipetrain.records.record import make_rows


@pytest.mark.slow
def test_a_long_run_with_many_classes_and_large_grids_makes_a_small_page(tmp_path, capsys):
    record, step = made_up(), np.arange(1, 200_001)
    noise = np.random.default_rng(0).random((12, len(step)))
    noise[0, 123_456] = 50
    extras = {f"score_{index}": values for index, values in enumerate(noise)}
    record.tables["train"] = make_rows(
        {
            "epoch": 1,
            "samples": step,
            "time": 0,
            "step": step,
            "size": 1,
            "loss": noise[0],
            **extras,
        }
    )
    record.arrays["valid/confusion"] = (1, np.ones((1000, 1000), int))
    (images := save(tmp_path / "run", record) / "images").mkdir()
    grain = (100 + 9 * noise[:9]).astype(np.uint8).reshape(600, 1000, 3)
    for number in range(6):
        Image.fromarray(grain).save(images / f"photos-{number}.png", compress_level=1)
    command(capsys, "report", tmp_path / "run", "--out", page := tmp_path / "report.html")
    saved = saved_in(page)
    assert page.stat().st_size < 7_500_000
    assert len(saved["runs"]["trial"]["images"]) == 6
    assert (
        "the 40 most confused of 1,000 classes" in saved["errors"]["trial"]["matrices"][0]["title"]
    )
    loss = saved["curves"]['["trial"]']["loss"]["curves"][0]
    assert (loss["x"][np.argmax(loss["y"])], max(loss["y"])) == (123_457, 50)


def test_the_latest_pictures_of_each_series_come_first(tmp_path):
    for name in ("inputs-9.png", "inputs-10.png", "samples-9.png", "samples-10.png", "all.gif"):
        (tmp_path / name).touch()
    (tmp_path / "a-link.png").symlink_to(tmp_path / "all.gif")
    names, more = latest_images(tmp_path)
    assert (names[:3], len(names), more) == (["all.gif", "inputs-10.png", "samples-10.png"], 5, 0)
