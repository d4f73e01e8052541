import random
from pathlib import Path

import pytest
import tomli
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from pipeline_kit import BASE, mistake, mistakes, overlay, write

from pipetrain.pipeline.lines import key_lines
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.mistakes import PipelineError

TRICKY = '''\
# a = 1 in a comment
text = """
[fake]
x = "1" \\""" """""
'odd.key' . "b\\u0041" = 1979-05-27 07:32:00Z  # [not] a table
[[run.stage]]
items = [
  1.5e+3, # ]

  { use = 'a]', deep = [
     "x" ] },
]
[[run.stage]]
[run.stage.inner]
table = {
  a = 1,
  b.c = \'\'\'two
lines\'\'\', d = [],
}
[run]
'''


def test_every_key_is_found_on_its_line():
    assert tomli.loads(TRICKY)
    lines = key_lines(TRICKY)
    first, second = ("run", "stage", 0, "items"), ("run", "stage", 1, "inner", "table")
    assert ("fake",) not in lines
    assert lines["odd.key", "bA"] == 5
    assert [lines[*first, 0], lines[*first, 1, "use"], lines[*first, 1, "deep", 0]] == [8, 10, 11]
    assert [lines[*second, "a"], lines[*second, "b", "c"], lines[*second, "d"]] == [16, 17, 18]
    assert lines["run",] == 20


def paths_in(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for name, item in items:
        yield (*path, name)
        if isinstance(item, dict | list):
            yield from paths_in(item, (*path, name))


WORDS = st.text("ab.\"'\\#[]{}=,\n é", max_size=5)
VALUES = st.recursive(
    WORDS | st.integers() | st.floats() | st.datetimes(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.dictionaries(WORDS, VALUES, max_size=4), st.booleans())
def test_the_scanner_sees_the_same_keys_as_tomli(document, multiline):
    text = tomli_w.dumps(document, multiline_strings=multiline)
    assert set(key_lines(text)) == set(paths_in(tomli.loads(text)))


def test_a_file_saved_on_windows_reads_like_a_clean_one():
    clean = load_plan(write("p.toml", BASE)).resolved
    Path("p.toml").write_bytes(BASE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_plan("p.toml").resolved == clean
    assert load_plan("p.toml").locate("losses.main.use") == "p.toml:6: loss.use"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x = \u201cadam\u201d", "curly quotes"),
        ("x\xa0= 1", "non-breaking space"),
        ("lr = 0,001", "with a point"),
        ("lr = .001", "a digit on each side"),
        ("x = True", "lower case"),
        ("x = None", "leave the key out"),
        ("x = adam", "text in quotes"),
        ("x = 5 epochs", "text in quotes"),
        ("x = (1, 2)", "square brackets"),
        ("lr: 0.1", "equals sign"),
        ('x = "C:\\Users\\me"', "single quotes"),
        ('use = "sgd"', "only once"),
    ],
)
def test_a_syntax_error_names_its_line_and_cause(line, cause):
    found = mistake(write("p.toml", f"{BASE}{line}\n"))
    assert found.startswith("p.toml:9: ")
    assert cause in found


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (BASE.encode("utf-16"), "UTF-16"),
        (BASE.encode("utf-16-le"), "UTF-16"),
        (f"{BASE}# é".encode("cp1252"), "p.toml:9: this is not UTF-8"),
        (BASE.replace("\n", "\r").encode(), "carriage return"),
        (b"#" * (2**20 + 1), "at most 1 MiB"),
        (b"x = " + b"[" * 40 + b"]" * 40, "nested"),
        (b"x = " + b"[" * 100_000, "nested"),
        (b"x." * 100_000 + b"x = 1", "nested"),
        (b"x = " + b"9" * 100_000, "digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_with_the_cause(content, cause):
    Path("p.toml").write_bytes(content)
    assert cause in mistake("p.toml")


def test_a_missing_file_is_named():
    assert mistake("no.toml").startswith("no.toml: cannot read this file")
    assert mistake(write("p.toml", 'extends = "no.toml"')).startswith(
        'p.toml:1: extends: cannot read "no.toml"'
    )


def test_a_dict_that_holds_itself_is_refused():
    pipeline = {}
    pipeline["model"] = pipeline
    assert "nested" in mistake(pipeline)


def test_a_flood_of_mistakes_is_cut_short():
    found = mistakes(overlay("".join(f"key{number} = 1\n" for number in range(5000))))
    assert len(found) == 101
    assert found[-1] == "stopped after 100 mistakes"


@pytest.mark.slow
def test_any_value_anywhere_gives_a_plan_or_a_mistake_and_never_a_crash():
    keys = [
        *("run", "run.length", "run.weights", "split.valid", "loader", "loader.augment", "data"),
        *("loader.input", "loader.collate", "model", "models", "model.use", "model.hidden"),
        *("model.hidden.0", "optimizer.params", "optimizer.groups", "optimizer.betas", "step"),
        *("schedule", "schedule.optimizer", "metrics", "metrics.accuracy", "drop", "extends"),
        *("savers.checkpoint.monitor", "step.weights", "step.updates", "step.use", ""),
    ]
    values = [
        *(0, -1, 1.5, 10**30, float("nan"), True, None, "", "x", "a:b", "x.py:", "\0", "~no/x"),
        *([], [[]], [1, "a"], [None], [{}], {}, {"use": 1}, {"use": {}}, {"use": "one_cycle"}),
        *({"ref": 1}, {"ref": "model"}, {"ref": ""}, {"match": 1}, {"0": 1}, object(), "\udc80"),
    ]
    chance, path = random.Random(0), overlay()
    planned = 0
    for _ in range(150):
        changes = {chance.choice(keys): chance.choice(values) for _ in range(chance.randint(1, 2))}
        as_text = [f"{key}={value}" for key, value in changes.items()]
        source, overrides = chance.choice(
            [(path, changes), (path, as_text), (tomli.loads(BASE) | changes, ())]
        )
        try:
            resolved = load_plan(source, overrides).resolved
        except PipelineError:
            continue
        planned += 1
        assert tomli.loads(tomli_w.dumps(resolved).encode().decode()) == resolved
    assert planned
