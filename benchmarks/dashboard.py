"""Times the dashboard: listing many runs, zooming a long one, and following a live one.

python benchmarks/dashboard.py

It needs Chromium and its driver. The peer for a zoom is reading the column with h5py.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter

import h5py
import numpy as np
import psutil
from analysis import write_run
from selenium import webdriver

import pipetrain
from pipetrain.records.reader import read_record
from pipetrain.records.writer import Writer

RUNS, ZOOMS = 1000, 60
PIPELINE = """
drop = ["reporters.progress"]
run.length = "{length}"
run.threads = 1
data = {{ use = "random_table", train = 6400, valid = 640, test = 0 }}
model.use = "mlp"
loss.use = "cross_entropy"
optimizer = {{ use = "adam", lr = 0.001 }}
"""


@contextmanager
def dashboard(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "pipetrain", "dashboard", folder, "--no-open", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1], psutil.Process(server.pid)
        finally:
            server.terminate()


def ask(url: str, name: str, **question: object):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}api/{name}", json.dumps(question).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def listing(folder: Path, browser: webdriver.Chrome) -> None:
    (pipeline := folder / "p.toml").write_text(PIPELINE.format(length="10 epochs"))
    record = read_record(pipetrain.train(pipeline, out=folder / ".first", quiet=True).folder)
    text = record.attributes["pipeline"]
    for number in range(RUNS):
        (run := folder / f"run-{number}").mkdir()
        record.attributes["pipeline"] = text.replace("lr = 0.001", f"lr = {(number + 1) / 1e6}")
        record.tables["summary/valid"]["loss"] = np.random.default_rng(number).random(10)
        Writer(run, record).close("finished")
    with dashboard(folder) as (url, _):
        start = perf_counter()
        while ask(url, "table")["unread"]:
            pass
        print(f"Indexing {RUNS:,} runs: {perf_counter() - start:.1f} s")
        for title, is_changed in (("unchanged", False), ("after a change", True)):
            seconds = []
            for repeat in range(3):
                browser.get("about:blank")
                if is_changed:
                    ask(url, "tags", key="run-0", note=str(repeat))
                start = perf_counter()
                browser.get(url)
                laid_out = "return document.body.offsetHeight && window.runs?.rows.length"
                while (browser.execute_script(laid_out) or 0) <= RUNS:
                    time.sleep(0.02)
                seconds.append(perf_counter() - start)
            print(f"Opening the page until all are listed, {title}: {median(seconds):.2f} s")
        browser.get("about:blank")


def zooming(folder: Path, rows: int) -> None:
    write_run(folder, rows)
    random = np.random.default_rng(0)
    with dashboard(folder) as (url, server):

        def zoom(low: float, high: float) -> float:
            start = perf_counter()
            [answer] = ask(
                url, "curves", series=[{"keys": ["."]}], column="loss", range=[low, high]
            )
            assert answer["curves"]
            return perf_counter() - start

        ask(url, "table")
        first, widths = zoom(0, rows), np.geomspace(100, rows, ZOOMS)
        seconds = [
            zoom(low, low + width) for width in widths for low in [random.uniform(0, rows - width)]
        ]
        memory = server.memory_info().rss / 2**20
    start = perf_counter()
    with h5py.File(folder / "stats.h5") as file:
        file["train"]["loss"]
    peer = perf_counter() - start
    print(
        f"{rows:,} rows: first view {first:.2f} s; a zoom {median(seconds) * 1000:.0f} ms, at most "
        f"{max(seconds) * 1000:.0f}, or {max(seconds) / peer:.2f} of h5py's {peer:.2f} s; "
        f"{memory:.0f} MiB"
    )


def following(folder: Path, browser: webdriver.Chrome) -> None:
    """The page is open for every other five seconds, so that a drift in speed cancels out."""
    (pipeline := folder / "p.toml").write_text(PIPELINE.format(length="45 seconds"))
    command = [sys.executable, "-m", "pipetrain", "run", pipeline, "--out", folder / "live"]
    last = "return document.querySelector('[data-column=loss]')?.data?.[0]?.x.at(-1)"
    seen, turns = [], []
    with dashboard(folder) as (url, _), subprocess.Popen(command, stderr=subprocess.DEVNULL):
        while not (folder / "live/stats.h5").exists():
            time.sleep(0.001)
        began = time.time()
        for turn in range(8):
            browser.get(f"{url}#run=live" if turn % 2 else "about:blank")
            time.sleep(1)
            start = time.time()
            while time.time() < start + 4:
                step = browser.execute_script(last)
                seen += [(time.time() - began, step)] if step else []
                time.sleep(0.2)
            turns.append((start - began, time.time() - began))
        browser.get("about:blank")
    train = pipetrain.open_run(folder / "live").train.set_index("step")
    ages = [seen_at - train["time"][step] for seen_at, step in seen]
    print(f"The newest step on the page is {median(ages):.2f} s old, and at most {max(ages):.2f} s")
    speeds = [train["time"].between(*turn).sum() / (turn[1] - turn[0]) for turn in turns]
    print(f"While it is watched, a run has {sum(speeds[1::2]) / sum(speeds[::2]):.2f} of its speed")


def main(folder: Path) -> None:
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1300,900"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    places = [folder / name for name in ("many", "live", "long", "longer")]
    for place in places:
        place.mkdir()
    with webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver"))
    ) as browser:
        listing(places[0], browser)
        following(places[1], browser)
    zooming(places[2], 10**6)
    zooming(places[3], 10**7)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
