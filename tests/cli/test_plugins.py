import json
import re

import pytest
from pipeline_kit import VALID_PLUGIN, command, install  # noqa: F401

# ruff: noqa: F811


def test_a_component_is_listed_with_its_options_types_defaults_and_origin(capsys, install):
    install("acme-nets", "acme", VALID_PLUGIN)
    status, out, _ = command(capsys, "plugins", "acme.wide")
    assert status == 0
    assert out.splitlines()[-6:] == [
        "models",
        "  acme.wide  (acme-nets 1.2)  A wide net.",
        "      More words.",
        "      depth: integer (required)",
        "      width: integer = 512",
        "          The size of each layer.",
    ]


@pytest.mark.parametrize(
    ("section", "meaning"),
    [
        ("Args:\n        width (int): How wide: 1 or more.", "How wide: 1 or more."),
        ("Parameters\n    ----------\n    width : int\n        How wide.", "How wide."),
        (":param width: How wide.", "How wide."),
        ("Args:\n        a faulty line\n    :param", ""),
    ],
)
def test_an_options_meaning_reaches_the_listing_and_the_schema(capsys, install, section, meaning):
    install("acme-nets", "acme", re.sub(r"(?s)Args:.*layer\.", section, VALID_PLUGIN))
    [wide] = json.loads(command(capsys, "plugins", "acme.wide", "--json")[1])["components"]
    assert [option["meaning"] for option in wide["options"]] == ["", meaning]
    schema = json.loads(command(capsys, "schema")[1])["definitions"]["models.acme.wide"]
    assert schema["properties"]["width"].get("description", "") == meaning


def test_a_broken_plugin_is_shown_as_broken_beside_the_rest(capsys, install):
    install("bad-nets", "bad", "1 / 0")
    status, out, _ = command(capsys, "plugins")
    assert status == 0
    assert "bad  (bad-nets 1.2)  BROKEN: ZeroDivisionError" in out
    assert "cross_entropy" in out


@pytest.mark.parametrize(
    ("name", "field", "values"),
    [
        ("vision", "namespace", {"vision"}),
        ("losses", "stage", {"losses"}),
        ("loss", "stage", {"losses"}),
        ("mse", "stage", {"losses", "metrics"}),
    ],
)
def test_a_name_picks_a_namespace_stage_or_component(capsys, name, field, values):
    _, out, _ = command(capsys, "plugins", name, "--json")
    assert {component[field] for component in json.loads(out)["components"]} == values


def test_an_unknown_name_gets_a_suggestion(capsys):
    status, _, err = command(capsys, "plugins", "cros_entropy")
    assert status == 2
    assert 'did you mean "cross_entropy"?' in err
