import shutil

import numpy as np
import pytest
from PIL import Image
from record_kit import STEP, command, healthy_loss, made_up, save
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from pipetrain.analysis.report.images import saved_images
from pipetrain.cli import main
from pipetrain.stats.record import make_rows

MARKUP = '</script><b id="made">x</b><a href="#a">&amp;</a>'


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Two runs in Chromium. One has a spike, a picture, and markup wherever a user can put text."""
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its driver")
    folder = tmp_path_factory.mktemp("report")
    odd = made_up(MARKUP, loss=np.where(STEP == 640, 8, healthy_loss(1)), **{MARKUP: 1})
    odd.attributes["pipeline"] += f"note = '{MARKUP}'\n"
    odd.attributes["data"] = {"classes": [MARKUP, "dog"]}
    runs = [str(save(folder / "a", made_up("plain"))), str(save(folder / "b", odd))]
    (folder / "b" / "images").mkdir()
    Image.new("RGB", (8, 6)).save(folder / "b" / "images" / "<i>-1.png")
    with pytest.raises(SystemExit, match="0"):
        main(["report", *runs, "--out", str(folder / "report.html")])
    options = webdriver.ChromeOptions()
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--window-size=1300,1400",
    ):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")  # As if offline.
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.get((folder / "report.html").as_uri())
        yield browser


def find(page, selector):
    return page.find_elements("css selector", selector)


def test_every_chart_and_picture_is_drawn_without_the_network(page):
    assert len(find(page, ".chart")) == len(find(page, ".chart .cartesianlayer")) > 6
    assert len(find(page, ".chart")[0].find_elements("css selector", ".scatterlayer .trace")) == 6
    assert len(find(page, ".heatmaplayer image")) == 2
    assert find(page, "figure > img")[0].get_property("naturalWidth") == 8
    assert "8 at step 640" in find(page, ".finding")[0].text
    assert page.execute_script("return performance.getEntriesByType('resource')") == []
    assert [entry for entry in page.get_log("browser") if entry["level"] == "SEVERE"] == []


def test_names_stay_text(page):
    assert find(page, "#made, a, i") == []
    assert find(page, "h1")[0].text == f"plain, {MARKUP}"
    for selector in (".legendtext", ".xtick text", ".ytick text", "figcaption", "pre"):
        texts = [each.get_property("textContent") for each in find(page, selector)]
        assert any(MARKUP in text for text in texts), selector


def test_a_chart_answers_hovering_and_dragging(page):
    chart = find(page, ".chart")[0]
    area = chart.find_element("css selector", ".nsewdrag")
    page.execute_script("arguments[0].scrollIntoView({block: 'center'})", chart)
    x, y = page.execute_script(
        "const {xaxis, yaxis} = arguments[0]._fullLayout;"
        "return [xaxis.d2p(640) - xaxis._length / 2, yaxis.d2p(8) - yaxis._length / 2]",
        chart,
    )
    webdriver.ActionChains(page).move_to_element_with_offset(area, x, y).perform()
    WebDriverWait(page, 20).until(lambda _: "640: 8" in chart.text)
    webdriver.ActionChains(page).drag_and_drop_by_offset(area, 150, 0).perform()
    span = "const [low, high] = arguments[0].layout.xaxis.range; return high - low"
    WebDriverWait(page, 20).until(lambda _: page.execute_script(span, chart) < 300)


def test_a_long_run_with_many_classes_makes_a_small_page(tmp_path, capsys):
    record = made_up()
    step = np.arange(1, 200_001)
    noise = np.random.default_rng(0).random((12, len(step)))
    extras = {f"score_{index}": values for index, values in enumerate(noise)}
    record.tables["train"] = make_rows({"step": step, "size": 1, "loss": noise[0], **extras})
    record.arrays["valid/confusion"] = (1, np.ones((1000, 1000), int))
    command(capsys, "report", save(tmp_path / "run", record), "--out", tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 7_500_000
    assert "the 40 most confused of 1000 classes" in (tmp_path / "report.html").read_text()


def test_the_latest_pictures_of_each_series_are_chosen(tmp_path):
    for name in ("inputs-9.png", "inputs-10.png", "samples-9.png", "samples-10.png", "all.gif"):
        (tmp_path / name).write_bytes(bytes(10))
    (tmp_path / "a-link.png").symlink_to(tmp_path / "all.gif")
    images = saved_images(tmp_path, budget=35)
    assert list(images.sources) == ["all.gif", "inputs-10.png", "samples-10.png"]
    assert images.left_out == 2
