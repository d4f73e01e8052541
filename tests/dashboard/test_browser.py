"""The page in Chromium, on runs that were really trained."""

import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from dashboard_kit import serving
from PIL import Image
from pipeline_kit import write
from record_kit import command
from search_kit import HALVING, pipeline, sweep_here
from selenium import webdriver
from selenium.common import JavascriptException
from selenium.webdriver.support.wait import WebDriverWait
from training_kit import points, small, start

import pipetrain

pytestmark = pytest.mark.slow

MARKUP = '</script><b id="made">x</b><a href="#a">&amp;%{x}</a>'
ODD = "<i>&#odd"
# The run waits at each step for which there is a file.
HOLDING = """
import pathlib, time, pipetrain
class Hold:
    def __init__(self, run: pipetrain.RunView):
        self.run = run
    def before_step(self):
        time.sleep(0.01)
        while pathlib.Path(f"hold-{self.run.step}").exists():
            time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    base = tmp_path_factory.mktemp("browser")
    with chdir(base):
        for seed in range(2):
            settings = {"run.seed": seed, "run.length": "3 epochs"}
            pipetrain.train(small(), out=f"runs/seed{seed}", overrides=settings)
        spiky = points(3000)
        spiky.tensors[0][2344], spiky.tensors[1][2344] = 60, 2
        data = {"use": lambda: pipetrain.Data(spiky, points(9, seed=1), classes=[MARKUP, "b", "c"])}
        tables = small(data=data, loader={"batch_size": 1}, model={"use": "mlp", "hidden": []})
        pipetrain.train(tables, out=f"runs/{ODD}", overrides={"optimizer.lr": 1e-4})
        with pytest.raises(pipetrain.RunFailed):
            pipetrain.train(small(), out="runs/diverged", overrides={"optimizer.lr": 1e30})
        noise = np.random.default_rng(0).integers(0, 90, (48, 32, 32, 3), dtype=np.uint8)
        for number, pixels in enumerate(noise):
            Path(folder := f"photos/kind {number % 12:02}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels + 12 * (number % 12)).save(f"{folder}/{number}.png")
        photos = {"use": "vision.folder", "root": "photos", "size": 32, "cache": "cache"}
        grid = {"grid": {"use": "vision.grid", "show": "outputs"}}
        pipetrain.train(small(data=photos, split={"valid": 12}, reporters=grid), out="runs/photos")
        pipeline(HALVING)
        sweep_here(out="runs/search")
    return base / "runs"


@pytest.fixture(scope="module")
def url(runs):
    with serving(runs) as url:
        yield url


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url, width=1300):
        size = {"width": width, "height": 1400, "deviceScaleFactor": 1, "mobile": width < 500}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.browser.get("about:blank")
        self.browser.get(url)

    def value(self, expression):
        helpers = """
            const all = (selector) => [...document.querySelectorAll(selector)];
            const texts = (selector) => all(selector).map((node) => node.textContent);
            const loss = all("[data-column=loss]")[0];
            const names = () => [...new Set(loss.data.map((trace) => trace.name).filter(Boolean))];
        """
        return self.browser.execute_script(f"{helpers} return {expression}")

    def until(self, expression):
        wait = WebDriverWait(self.browser, 60, 0.05, [JavascriptException])
        return wait.until(lambda _: self.value(expression), expression)

    def click(self, selector):
        self.until(f"all({selector!r})[0]").click()

    def point_at(self, x, y):
        """An action whose pointer is at that place in the chart of the loss."""
        self.value("loss.scrollIntoView({block: 'center'})")
        offsets = self.value(
            f"[[loss._fullLayout.xaxis, {x}], [loss._fullLayout.yaxis, {y}]]"
            ".map(([axis, value]) => axis.d2p(value) - axis._length / 2)"
        )
        area = self.value("loss.querySelector('.nsewdrag')")
        return webdriver.ActionChains(self.browser, 50).move_to_element_with_offset(area, *offsets)


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")  # Offline.
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def page(browser):
    yield (page := Page(browser))
    problem = page.value("problem.textContent")
    browser.get("about:blank")
    errors = [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
    assert (problem, errors) == ("", [])


def test_the_table_sorts_filters_tags_and_hides_and_its_address_keeps_all_that(page, url, runs):
    page.open(url)
    assert "seed* train" in page.until("names()")
    assert page.value("loss.data.some((trace) => trace.fill)")
    best = min(
        ("seed0", "seed1"),
        key=lambda name: pipetrain.open_run(runs / name).summary["valid"]["loss"].min(),
    )
    stars = "all('.chip.best').map((chip) => chip.closest('tr').dataset.key)"
    assert page.value(stars) == []  # Some of the runs have other data.
    page.open(f"{url}#filter=-photos+-odd")
    assert page.until(f"{stars}.join()") == best
    page.open(url)
    page.until("all('[data-key=diverged]').length")
    assert page.value("texts('[data-key=diverged] .status-failed')") == ["failed"]

    page.click("[data-key=photos] .edit")
    page.value("all('dialog input')[0]").send_keys(f"mine, {MARKUP}\n")
    page.until("texts('[data-key=photos] .chip').includes('mine')")
    assert pipetrain.open_run(runs / "photos").tags == ["mine", MARKUP]
    page.click("[data-key=diverged] input")
    page.until("!names().includes('diverged train')")
    page.value("all('th button').find((th) => th.textContent == 'steps')").click()
    page.value("all('[type=search]')[0]").send_keys("-tag:mine -search")
    expected = ["diverged", "seed0", "seed1", ODD]
    for _ in ("as it is", "and from its address"):
        page.until("all('#runs tbody tr').length == 4 && names().length == 4")
        keys = page.value("all('#runs tbody tr').map((row) => row.dataset.key)")
        assert (keys[0], keys[-1], sorted(keys)) == ("diverged", ODD, sorted(expected))
        assert page.value("all('#runs .off').map((row) => row.dataset.key)") == ["diverged"]
        assert page.value("all('#made, i, main a[href=\"#a\"]')") == []
        page.open(page.browser.current_url)


@pytest.mark.parametrize("is_report", [False, True])
def test_a_spike_stays_at_any_zoom_and_a_click_offers_its_replay(
    page, url, runs, capsys, is_report
):
    if is_report:
        command(capsys, "report", runs, "--out", report := runs.parent / "report.html")
        url = report.as_uri()
    page.open(url)
    page.click(f'[data-key="{ODD}"] a')
    losses = pipetrain.open_run(runs / ODD).train["loss"]
    step, height = losses.idxmax() + 1, losses.max()
    page.until("all('.matrix').length && loss.data")
    assert page.value(f"loss.data[0].x.includes({step}) && loss.data[0].x.length < 3000")
    page.point_at(step - 150, height / 2).click_and_hold().move_by_offset(60, 0).move_by_offset(
        60, 0
    ).release().perform()
    page.until("location.hash.includes('from=') && loss.data[0].x.length < 500")
    if not is_report:
        x, y = page.value("[loss.data[0].x, loss.data[0].y]")
        assert y == pytest.approx(list(losses[x[0] - 1 : x[-1]]), rel=1e-5)
    page.point_at(step, height).pause(0.4).click().perform()
    offered = page.until("texts('.offer code')[0]")
    assert shlex.split(offered) == ["pipetrain", "replay", str(runs / ODD), "--step", str(step)]
    assert page.value("texts('.matrix tbody th')[0]") == MARKUP
    assert page.value("all('#made, i')") == []
    if is_report:
        assert page.value("performance.getEntriesByType('resource')") == []


def test_a_failed_run_says_why_and_where(page, url):
    page.open(f"{url}#run=diverged")
    assert "stopped being a finite number" in page.until("texts('.finding')[0]")
    assert page.until("loss.layout.shapes")[0]["x0"] == 2


def test_photos_on_a_phone_in_the_dark(page, url, runs):
    page.open(f"{url}#run=photos&theme=dark", width=390)
    page.until("all('.cards img').length && all('img').every((img) => img.naturalWidth)")
    worst = pipetrain.open_run(runs / "photos").samples["valid"].nlargest(1, "loss")["name"].item()
    assert worst in page.value("texts('.cards figcaption')[0]")
    brightness = page.value(
        """(() => {
            const pen = new OffscreenCanvas(32, 32).getContext("2d");
            pen.drawImage(all(".cards img")[0], 0, 0);
            const values = pen.getImageData(0, 0, 32, 32).data.filter((_, index) => index % 4 < 3);
            return values.reduce((sum, value) => sum + value, 0) / values.length;
        })()"""
    )
    assert brightness == pytest.approx(np.mean(Image.open(runs.parent / "photos" / worst)), abs=3)
    assert page.value("texts('.matrix tbody th')") == [f"kind {index:02}" for index in range(12)]
    assert page.value("all('.pictures img').map((img) => img.width == img.naturalWidth)")[0]
    assert page.value("document.documentElement.scrollWidth") == 390
    assert page.until("loss.layout")["dragmode"] is False
    assert page.value("getComputedStyle(document.body).backgroundColor") == "rgb(19, 24, 29)"


def test_a_sweep_has_score_against_option_and_only_its_winners_test(page, url, runs):
    page.open(url)
    page.click("[data-key=search] a")
    page.until("texts('h2').includes('Score against each option')")
    drawn = page.until(
        "all('.chart')[0].data.flatMap(({ x, y }) => x.map((lr, row) => [lr, y[row]]))"
    )
    trials = map(pipetrain.open_run, (runs / "search/trials").iterdir())
    expected = [[run.train["lr"].iloc[0], run.summary["valid"]["loss"].min()] for run in trials]
    np.testing.assert_allclose(sorted(drawn), sorted(expected), rtol=1e-6)
    page.value("loss.scrollIntoView()")
    assert len([name for name in page.until("names()") if name.endswith("test")]) == 1


def test_no_colour_comes_twice(page, url):
    page.open(url)
    assert page.value("new Set([...Array(100).keys()].map((index) => colour(index))).size") == 100


def test_a_live_run_that_is_killed_and_resumed_draws_one_line(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("hold.py", HOLDING)
    settings = 'schedule.use = "./hold.py:Hold"\nsavers.checkpoint.every = "20 steps"\n'
    pipeline(f'run = {{ length = "500 steps", validate_every = "never" }}\n{settings}')
    Path("runs").mkdir()
    Path("hold-499").touch()
    with serving("runs") as url:
        page.open(url)
        page.until("texts('p').some((text) => text.includes('no runs here yet'))")
        with start(
            "run", "sweep.toml", "--out=runs/live", "--set=savers.checkpoint.keep=all"
        ) as run:
            try:
                first = page.until("all('td .status-running').length && loss.data[0].x.at(-1)")
                page.until(f"loss.data[0].x.at(-1) > {first}")
            finally:
                run.kill()
        page.until("all('.status-killed').length")
        reached = page.value("loss.data[0].x.at(-1)")
        for later in sorted(Path("runs/live/checkpoints").glob("step-*.pt"))[1:]:
            later.unlink()  # So that the resume goes back a long way.
        Path("runs/live/checkpoints/last.pt").unlink()
        Path("hold-499").unlink()
        pipetrain.resume(
            "runs/live", overrides={"optimizer.lr": 0.01}, until="30 steps", quiet=True
        )
        page.until("all('.status-paused').length && loss.data[0].x.length == 30")
        losses = pipetrain.open_run("runs/live").train["loss"]
        assert reached > 30
        assert page.value("loss.data[0].x") == list(range(1, 31))
        assert page.value("loss.data[0].y") == pytest.approx(list(losses), rel=1e-5)
        page.browser.get("data:text/html,<p id=problem>")
