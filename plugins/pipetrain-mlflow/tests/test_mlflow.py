"""The MLflow reporter and `mlflow-sync`, against a real `mlflow server` on loopback."""

import contextlib
import http.client
import http.server
import itertools
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
import urllib.request
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from example_kit import examples_on
from photo_kit import output_of
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from pipetrain_mlflow.settings import configure_mlflow
from search_kit import Here
from training_kit import wait_until

import pipetrain

configure_mlflow(retries=2)

from pipetrain_mlflow import names, reporter, sender  # noqa: E402

pytestmark = pytest.mark.slow

PIPELINE = """
    run.length = "3 epochs"
    data = { use = "random_table", train = 20, valid = 8, test = 8 }
    loader.batch_size = 4
    model = { use = "mlp", hidden = [4] }
    loss.use = "cross_entropy"
    optimizer = { use = "sgd", lr = 0.1 }
"""


@pytest.fixture(autouse=True)
def retries_at_once(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command_line = f"mlflow server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///runs.db"
    quiet = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", *command_line.split()],
            cwd=folder,
            env=os.environ | quiet,
            stdout=log,
            stderr=log,
        )

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health"),
        ):
            return True

    try:
        wait_until(is_up)
        yield port
    finally:
        for process in psutil.Process(server.pid).children(recursive=True):
            process.kill()
        server.kill()
        server.wait()


@pytest.fixture
def tracked(port, request):
    """The reporter's options, a client, and a function that lists this test's MLflow runs."""
    table = {
        "use": "mlflow.tracker",
        "uri": f"http://127.0.0.1:{port}",
        "experiment": request.node.name,
    }
    client = sender.MlflowClient(table["uri"])
    write("p.toml", PIPELINE)
    return (
        table,
        client,
        lambda: client.search_runs(
            [client.get_experiment_by_name(table["experiment"]).experiment_id]
        ),
    )


def history(client, mlflow_run, name):
    found = client.get_metric_history(mlflow_run.info.run_id, name)
    return [
        (metric.step, metric.value)
        for metric in sorted(found, key=lambda metric: (metric.step, metric.timestamp))
    ]


def assert_each_value_sent_once(client, mlflow_run, run):
    tables = {"train": run.train, "train_epoch": run.summary["train"]} | {
        split: run.summary[split] for split in ("valid", "test")
    }
    for series, rows in tables.items():
        for name in ("loss", "accuracy"):
            steps, values = zip(*history(client, mlflow_run, f"{series}/{name}"), strict=True)
            assert list(steps) == rows["step"].tolist()
            assert values == pytest.approx(rows[name].tolist(), rel=1e-6)
    assert mlflow_run.info.status == "FINISHED"


def test_a_resume_continues_the_same_run(tracked, capsys, monkeypatch):
    table, client, runs = tracked
    monkeypatch.setattr(sender, "_MAX_METRICS", 7)
    settings = [f"--set=reporters.m.{key}={value}" for key, value in table.items()]
    output_of(capsys, "run", "p.toml", "--dry-run", *settings)
    overrides = {"reporters.m": table | {"tags": {"team": "a"}, "every": "2 steps"}}
    pipetrain.train("p.toml", out="run", overrides=overrides, until="7 steps")
    assert [run.info.status for run in runs()] == ["SCHEDULED"]
    output_of(capsys, "tag", "run", "good")
    run = pipetrain.resume("run", overrides={"optimizer.lr": 0.2})
    output_of(capsys, "mlflow-sync", "run")
    (mlflow_run,) = runs()
    assert_each_value_sent_once(client, mlflow_run, run)
    assert mlflow_run.data.params["optimizers.main.lr"] == "0.1"
    wanted = {"pipetrain.now.optimizers.main.lr": "0.2", "team": "a", "pipetrain.tags": "good"}
    assert wanted.items() <= mlflow_run.data.tags.items()
    sent = Path(client.download_artifacts(mlflow_run.info.run_id, "pipeline.toml", "."))
    assert sent.read_bytes() == Path("run/pipeline.toml").read_bytes()


def test_an_option_that_is_changed_back_shows_its_latest_value(tracked):
    table, _, runs = tracked
    pipetrain.train("p.toml", out="run", overrides={"reporters.m": table}, until="5 steps")
    pipetrain.resume("run", overrides={"optimizer.lr": 0.2}, until="10 steps")
    pipetrain.resume("run", overrides={"optimizer.lr": 0.1})
    assert runs()[0].data.tags["pipetrain.now.optimizers.main.lr"] == "0.1"


def test_an_artifact_may_be_a_folder(tracked):
    table, client, runs = tracked
    overrides = {"reporters.m": table | {"artifacts": ["checkpoints"]}}
    pipetrain.train("p.toml", out="run", overrides=overrides)
    sent = client.list_artifacts(runs()[0].info.run_id, "checkpoints")
    assert {"checkpoints/best.pt", "checkpoints/last.pt"} <= {artifact.path for artifact in sent}


def test_trials_that_start_at_once_all_reach_a_new_sqlite_file(capsys):
    table = 'reporters.m = { use = "mlflow.tracker", uri = "sqlite:///new.db" }'
    write("p.toml", f"{PIPELINE}\n    {table}\n    sweep.seeds = 2")
    output_of(capsys, "sweep", "p.toml", "--out", "sweep", "--jobs", "2")
    client = sender.MlflowClient(f"sqlite:///{Path('new.db').absolute()}")
    runs = client.search_runs([client.get_experiment_by_name("pipetrain").experiment_id])
    assert {run.info.run_name: run.info.status for run in runs} == dict.fromkeys(
        ["sweep", "001-seed0", "001-seed1"], "FINISHED"
    )


def test_a_quiet_run_that_was_not_sent_prints_a_working_sync_command(capsys, monkeypatch):
    write("p.toml", PIPELINE)
    monkeypatch.setattr(sender, "MlflowClient", Mock(side_effect=OSError("down")))
    overrides = {"reporters.m": {"use": "mlflow.tracker", "uri": "sqlite:///runs.db"}}
    pipetrain.train("p.toml", out="my run", overrides=overrides, quiet=True)
    advice = capsys.readouterr().err.partition("Send the rest with: ")[2]
    assert shlex.split(advice) == ["pipetrain", "mlflow-sync", str(Path("my run").absolute())]


def test_the_artifact_weights_is_the_checkpoint_that_was_tested(tracked):
    table, client, runs = tracked
    overrides = {"reporters.m": table | {"artifacts": ["weights"]}}
    pipetrain.train("p.toml", out="run", overrides=overrides)
    sent = client.list_artifacts(runs()[0].info.run_id, "checkpoints")
    assert [artifact.path for artifact in sent] == ["checkpoints/best.pt"]


@pytest.mark.parametrize("lr", [0.1, 0.3])
def test_steps_that_are_trained_again_are_sent_again_only_if_they_differ(tracked, lr):
    table, client, runs = tracked
    pipetrain.train("p.toml", out="run", overrides={"reporters.m": table}, until="6 steps")
    shutil.copytree("run", "before")
    pipetrain.resume("run", until="9 steps")
    # As after a kill, the server has steps from after the last checkpoint.
    shutil.rmtree("run")
    Path("before").rename("run")
    run = pipetrain.resume("run", overrides={"optimizer.lr": lr})
    (mlflow_run,) = runs()
    if lr == 0.1:
        assert_each_value_sent_once(client, mlflow_run, run)
    else:
        assert (
            list(dict(history(client, mlflow_run, "train/loss")).values())
            == run.train["loss"].tolist()
        )
        assert mlflow_run.data.tags["pipetrain.trained_again_after_step"] == "6"


@pytest.mark.parametrize("fault", ["down", "silent"])
def test_a_server_that_fails_stops_nothing_and_is_sent_the_run_later(tracked, capsys, fault):
    table, client, runs = tracked
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if fault == "silent" else free_port()
        failing = table | {"uri": f"http://127.0.0.1:{port}", "patience": 0.2}
        run = pipetrain.train("p.toml", out="run", overrides={"reporters.m": failing})
    assert "Send the rest with: pipetrain mlflow-sync" in capsys.readouterr().err
    assert run.train["loss"].tolist() == pipetrain.train("p.toml").train["loss"].tolist()
    status, _, errors = command(capsys, "mlflow-sync", "run")
    assert (status, "was not sent in full" in errors) == (1, True)
    output_of(capsys, "mlflow-sync", "run", "--uri", table["uri"])
    assert_each_value_sent_once(client, *runs(), run)


def test_a_server_that_comes_back_gets_what_it_missed(tracked, monkeypatch):
    table, client, runs = tracked
    is_back, threads, log_batch = threading.Event(), set(), sender.MlflowClient.log_batch

    def flaky(*arguments, **options):
        threads.add(threading.current_thread())
        if not is_back.is_set():
            raise ConnectionError("down")
        return log_batch(*arguments, **options)

    def restore_server(split, rows):
        if split == "test":
            is_back.set()

    monkeypatch.setattr(sender.MlflowClient, "log_batch", flaky)
    monkeypatch.setattr(reporter, "_MAX_QUEUED", 4)
    run = pipetrain.train(
        "p.toml",
        overrides={"reporters.m": table | {"every": "1 step"}, "reporters.restore": restore_server},
    )
    assert_each_value_sent_once(client, *runs(), run)
    assert threading.main_thread() not in threads


def test_a_sweeps_trials_are_nested(tracked, capsys, monkeypatch):
    table, _, runs = tracked
    monkeypatch.setattr("pipetrain.sweeps.pool.LocalExecutor", Here)
    settings = [f"--set=reporters.m.{key}={value}" for key, value in table.items()]
    write("p.toml", f'{PIPELINE}    sweep.values."optimizer.lr" = [0.1, 0.2]')
    output_of(capsys, "sweep", "p.toml", "--out", "search", *settings)
    assert len(output_of(capsys, "mlflow-sync", "search", "--json")) == 2
    (parent,) = (run for run in runs() if run.info.run_name == "search")
    trials = [
        run for run in runs() if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    ]
    assert sorted(trial.data.params["optimizers.main.lr"] for trial in trials) == ["0.1", "0.2"]
    assert len(runs()) == 3


@pytest.fixture
def proxy(port):
    """Forwards each request to MLflow, unless `proxy.refuse(path, body)` returns a status."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = server.refuse(self.path, body), b"refused"
            if not status:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as real:
                    real.request(self.command, self.path, body, dict(self.headers))
                    response = real.getresponse()
                    status, content = response.status, response.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.uri = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


ODD_NAMES = ["cat (young)", "cat [young]", "a//b", "a/../b", "a/", "x" * 300, "x" * 301, "猫 🐈"]
NET = """
def net(data: pipetrain.DataInfo, **options):
    return torch.nn.Linear(data.input_shape[0], data.output_size)
"""


class ByClass:
    def update(self, output, target):
        pass

    def compute(self):
        return {name: float(number) for number, name in enumerate(ODD_NAMES)}

    def reset(self):
        pass


def test_mlflow_accepts_every_sanitised_name():
    from mlflow.utils.validation import _validate_metric

    odd = [
        "".join(characters)
        for size in range(6)
        for characters in itertools.product("a./(", repeat=size)
    ]
    odd += ["a\n", "\udc80", "x" * 241 + "/..", "x" * 240 + "/.(" * 9, *ODD_NAMES]
    for name in odd:
        _validate_metric(names.key_for(name), 0.0, 0, 0)
    assert len(set(map(names.key_for, odd))) == len(set(odd))
    assert names.key_for("valid/top 5.é-x") == "valid/top 5.é-x"


def test_odd_names_are_all_sent_and_kept_apart(tracked, capsys):
    table, client, runs = tracked
    write("own.py", "import torch, pipetrain\n" + NET)
    odd = {name: str(number) for number, name in enumerate([*ODD_NAMES, "", "..", "a.b"])}
    overrides = {
        "model": {"use": "./own.py:net", "a": {"b": "nested"}, **odd},
        "metrics.by_class": ByClass(),
        "reporters.m": table | {"tags": odd | {"pipetrain.sent": "x"}, "artifacts": ["odd/*"]},
    }
    run = pipetrain.train("p.toml", out="run", overrides=overrides)
    files = ["a#1.txt", "a?1.txt", "a%201.txt", "a 1.txt", "%2e%2e", "é.txt", "a\nb.txt"]
    files = files if sys.platform != "win32" else files[2:-1]
    for name in files:
        write(Path("run/odd", name), name)
    write("run/marks.json", "{")
    output_of(capsys, "mlflow-sync", "run")
    (mlflow_run,) = runs()
    assert_each_value_sent_once(client, mlflow_run, run)
    metrics = [
        value for key, value in mlflow_run.data.metrics.items() if key.startswith("valid/by_class")
    ]
    assert sorted(metrics) == list(range(len(ODD_NAMES)))
    params = [
        value for key, value in mlflow_run.data.params.items() if key.startswith("models.main.")
    ]
    assert sorted(params) == sorted([*odd.values(), "nested", "./code/own.py:net"])
    assert set(odd.values()) <= set(mlflow_run.data.tags.values())
    sent = Path(client.download_artifacts(mlflow_run.info.run_id, "odd", "."))
    assert sorted(map(Path.read_text, sent.iterdir())) == sorted(files)


@pytest.mark.parametrize("status", [400, 500])
def test_what_the_server_refuses_is_named_and_can_be_sent_later(tracked, proxy, capsys, status):
    table, client, runs = tracked
    refused = [b'"key": "train/accuracy"', b"run.seed", b'"team"', b"/pipeline.toml"]
    proxy.refuse = lambda path, body: (
        any(text in path.encode() + body for text in refused) and status
    )
    tracker = table | {"uri": proxy.uri, "tags": {"team": "a", "kept": "b"}, "every": "5 steps"}
    run = pipetrain.train("p.toml", out="run", overrides={"reporters.m": tracker})
    assert (
        "MLflow has this run, except for the param run.seed and 3 more" in capsys.readouterr().err
    )
    (mlflow_run,) = runs()
    assert (mlflow_run.info.status, mlflow_run.data.tags["kept"]) == ("FINISHED", "b")
    assert len(history(client, mlflow_run, "train/loss")) == len(run.train)
    assert "run.length" in mlflow_run.data.params
    assert [artifact.path for artifact in client.list_artifacts(mlflow_run.info.run_id)] == [
        "log.jsonl"
    ]
    assert command(capsys, "mlflow-sync", "run")[0] == 1

    refused.clear()
    output_of(capsys, "mlflow-sync", "run")
    (mlflow_run,) = runs()
    assert_each_value_sent_once(client, mlflow_run, run)
    assert (mlflow_run.data.tags["team"], mlflow_run.data.params["run.seed"]) == ("a", "0")
    assert not [key for key in mlflow_run.data.tags if "refused" in key]


def test_any_one_request_may_be_refused(tracked, proxy, capsys):
    table, client, _ = tracked
    run = pipetrain.train("p.toml", out="run", overrides={"run.length": "1 epoch"})
    for refused in itertools.count():
        count, status = itertools.count(), (403, 429)[refused % 2]
        proxy.refuse = lambda *_: next(count) == refused and status  # noqa: B023
        name = f"{table['experiment']}{refused}"
        output_of(capsys, "mlflow-sync", "run", "--uri", proxy.uri, "--experiment", name)
        found = client.search_runs([client.get_experiment_by_name(name).experiment_id])
        assert_each_value_sent_once(client, *found, run)
        assert len(client.list_artifacts(found[0].info.run_id)) == 2
        if next(count) <= refused:
            break
    assert refused > 10


def test_a_busy_server_is_retried_without_using_the_global_random_generator(tracked, proxy, capsys):
    table, client, runs = tracked
    run, statuses = pipetrain.train("p.toml", out="run"), {}
    proxy.refuse = lambda path, _: next(statuses.setdefault(path, iter([429, 503])), None)
    state = random.getstate()
    output_of(capsys, "mlflow-sync", "run", "--uri", proxy.uri, "--experiment", table["experiment"])
    assert random.getstate() == state
    assert_each_value_sent_once(client, *runs(), run)


def test_a_run_that_cannot_be_read_stops_no_other(tracked, capsys):
    table, client, runs = tracked
    run = pipetrain.train("p.toml", out="run")
    write("broken/stats.h5", "cut short")
    flags = ["--uri", table["uri"], "--experiment", table["experiment"]]
    status, _, errors = command(capsys, "mlflow-sync", "broken", "run", *flags)
    assert (status, "broken" in errors) == (2, True)
    assert_each_value_sent_once(client, *runs(), run)


def test_a_run_at_the_file_systems_root_with_an_empty_summary_is_sent(tracked, monkeypatch):
    table, _, runs = tracked
    run = pipetrain.train("p.toml", out="run")
    run.summary["valid"] = run.summary["valid"][["step", "epoch", "size", "time"]]
    monkeypatch.setattr(pipetrain, "open_run", lambda _: run)
    settings = sender.Settings(table["uri"], table["experiment"], artifacts=())
    at_the_root = sender.Sender(Path("/output"), settings)
    at_the_root.catch_up()
    at_the_root.finish("finished")
    (mlflow_run,) = runs()
    assert (mlflow_run.info.status, "test/loss" in mlflow_run.data.metrics) == ("FINISHED", True)


def test_the_readmes_examples_work(tracked, capsys):
    table, client, _ = tracked
    texts = [
        example.text.replace("http://127.0.0.1:5000", table["uri"])
        for example in examples_on(Path(__file__).parents[1] / "README.md")
    ]
    _, reporters, syncing = texts
    runs = [
        pipetrain.train("p.toml", overrides=tomllib.loads(reporters)),
        pipetrain.train("p.toml", out="runs/first"),
    ]
    output_of(capsys, *syncing.split()[1:])
    found = client.search_runs([client.get_experiment_by_name("photos").experiment_id])
    for mlflow_run, run in zip(found, runs, strict=True):
        assert_each_value_sent_once(client, mlflow_run, run)
