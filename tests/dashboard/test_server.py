"""What the server answers, and to whom."""

import json
import shutil
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import h5py
import pytest
from dashboard_kit import ask, fetch, serving
from PIL import Image
from record_kit import as_json, command, made_up, save, with_tables


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Runs to serve, beside a run and a picture that are none of the dashboard's business."""
    base = tmp_path_factory.mktemp("server")
    runs, outside = base / "runs", save(base / "private", made_up("private"))
    Image.new("RGB", (2, 2)).save(base / "private.png")
    save(runs / "deep/er/a", made_up("a", valid_loss=0.5))
    save(runs / "b", made_up("b", lr=0.1, valid_loss=0.2))
    save(runs / "other loss", with_tables(made_up(valid_loss=0.1), '[losses.main]\nuse = "l1"'))
    (runs / "b/images").mkdir()
    Image.new("RGB", (3, 3)).save(runs / "b/images/own.png")
    (runs / "b/images/link.png").symlink_to(base / "private.png")
    (runs / "b/texts").mkdir()
    for step in (9, 10):
        (runs / f"b/texts/samples-{step}.txt").write_text(f"<b>{step}</b>")
    (runs / "b/texts/link.txt").symlink_to(base / "private.png")
    (runs / "deep/er/a/images").symlink_to(base)
    (runs / "linked").symlink_to(outside)
    for name in ("cut", "linked file", "stored elsewhere"):
        (runs / name).mkdir()
    (runs / "cut/stats.h5").write_bytes((outside / "stats.h5").read_bytes()[:5000])
    (runs / "linked file/stats.h5").symlink_to(outside / "stats.h5")
    with h5py.File(shutil.copy(outside / "stats.h5", runs / "stored elsewhere"), "r+") as file:
        elsewhere = [(str(base / "private.png"), 0, 16)]
        file.create_dataset("arrays/confusion", (4, 4), "u1", external=elsewhere).attrs["step"] = 1
    return runs


@pytest.fixture(scope="module")
def url(folder):
    with serving(folder) as url:
        yield url


def test_the_table_matches_show_and_a_damaged_run_spoils_only_its_row(url, folder, capsys):
    table = ask(url, "table")
    keys = ["other loss", "b", "deep/er/a"]
    assert [row["key"] for row in table["rows"]] == keys
    shown = as_json(capsys, "show", *(folder / key for key in reversed(keys)))["runs"]
    for row, run in zip(table["rows"], shown, strict=True):
        assert row["metrics"]["valid.loss"][0] == run["ranked"]["metrics"]["valid.loss"]
    first, second, third = (row["comparable_sets"] for row in table["rows"])
    assert first["valid.loss"] != second["valid.loss"] == third["valid.loss"]
    assert first["valid.accuracy"] == second["valid.accuracy"]
    assert [run["key"] for run in table["damaged"]] == ["cut", "linked file", "stored elsewhere"]
    assert ask(url, "table", known=table["version"]) is None


@pytest.mark.parametrize(
    "path",
    [
        "/image?key=b&name=link.png",
        "/image?key=b&name=../../../private.png",
        "/image?key=b&name={base}/private.png",
        "/image?key=deep/er/a&name=private.png",
        "/image?key=../private&name=private.png",
        "/image?key=b&name=%00.png",
        "/b/stats.h5",
    ],
)
def test_nothing_outside_the_folder_is_served(url, folder, path):
    assert fetch(url, "/image?key=b&name=own.png")[0] == 200
    assert fetch(url, path.format(base=folder.parent))[0] == 404


def test_a_runs_own_texts_are_shown_newest_first(url):
    assert [text["text"] for text in ask(url, "run", key="b")["texts"]] == ["<b>10</b>", "<b>9</b>"]


@pytest.mark.parametrize("key", ["../private", "linked", "linked file", "stored elsewhere"])
def test_no_run_outside_the_folder_is_read_or_tagged(url, folder, key):
    for name in ("run", "errors", "tags"):
        assert fetch(url, f"/api/{name}", {"key": key, "note": "x"})[0] in (400, 404)
    assert ask(url, "curves", series=[{"keys": [key]}], column="loss")[0]["curves"] == []
    assert not list(folder.parent.rglob("marks.json"))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "site.example"}, 403),
        ({"origin": "http://site.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"sec_fetch_site": "cross-site"}, 403),
        ({"sec_fetch_site": "same-site"}, 403),
        ({"content_type": "text/plain"}, 400),
        ({"host": "localhost:9", "origin": "http://localhost:9"}, 200),
    ],
)
def test_other_sites_are_refused_and_a_tunnel_is_not(url, headers, status):
    assert fetch(url, "/api/table", {}, **headers)[0] == status


def test_an_address_that_is_not_loopback_needs_the_token(folder, monkeypatch):
    # It says that it is another address, and stays on loopback.
    monkeypatch.setattr("ipaddress.IPv4Address.is_loopback", False)
    with serving(folder) as url:
        assert [fetch(url, path)[0] for path in ("/", "/?token=%C3%A9", "/plotly.js")] == [403] * 3
        status, _, headers = fetch(url, f"/?{urlsplit(url).query}", host="lab.example")
        assert (status, headers["location"], "HttpOnly" in headers["set-cookie"]) == (
            303,
            "/",
            True,
        )
        assert (
            fetch(url, "/api/table", {}, cookie=headers["set-cookie"].partition(";")[0])[0] == 200
        )


def test_mistakes_are_explained(url, folder, capsys):
    status, body, _ = fetch(url, "/api/curves", {"series": [], "column": "loss", "points": 10**9})
    assert (status, "points" in json.loads(body)["problem"]) == (400, True)
    assert "is not a folder" in command(capsys, "dashboard", folder / "absent", status=2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = f"--port={taken.getsockname()[1]}"
        assert "already in use" in command(capsys, "dashboard", folder, flag, status=2)


@pytest.mark.slow
def test_the_command_serves_without_torch_and_ends_at_ctrl_c(folder):
    code = "import sys; sys.modules['torch'] = None; from pipetrain.cli import main; main()"
    line = [sys.executable, "-c", code, "dashboard", folder, "--no-open", "--port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, **pipes) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert ask(url, "run", key="b")["steps"] == 1000
            assert ask(url, "errors", key="b")["matrices"][0]["names"] == ["cat", "dog"]
        finally:
            process.send_signal(2)
        assert (process.communicate()[1], process.returncode) == ("", 0)
