import sys

import pytest
from pipeline_kit import (  # noqa: F401
    VALID_PLUGIN,
    in_empty_folder,
    install,
    mistake,
    overlay,
)

from pipetrain.host import Host
from pipetrain.pipeline.load import load_plan

# ruff: noqa: F811

WIDE = '[model]\nuse = "acme.wide"\ndepth = 2'


def test_a_plugin_is_found_through_its_entry_point(install):
    install("acme-nets", "acme", VALID_PLUGIN)
    plan = load_plan(overlay(WIDE))
    assert plan.sections["models"]["main"].options == {"depth": 2, "width": 512}
    assert plan.plugins["acme"] == "acme-nets 1.2"


def test_an_installed_plugin_is_inert_until_named(install, tmp_path):
    alone = load_plan(overlay())
    module = install("acme-nets", "acme", VALID_PLUGIN)
    install("bad-nets", "bad", "open('imported', 'w').close(); raise SystemExit(1)")
    beside = load_plan(overlay())
    assert (beside.resolved, beside.plugins) == (alone.resolved, alone.plugins)
    assert "acme" not in mistake(overlay('model.use = "wide"'))
    assert module not in sys.modules
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        (VALID_PLUGIN.replace("_models", "_model"), 'did you mean "pipetrain_models"?'),
        (VALID_PLUGIN.replace("@pipetrain.hookimpl", ""), "lacks the decorator"),
        (VALID_PLUGIN.replace('{"wide": wide}', "[wide]"), "must return {name: factory}"),
        (VALID_PLUGIN.replace("return {", "{"), "must return {name: factory}, not None"),
        ("\nimport json\n\njson.loads('')", "acme_nets.py:3)"),
    ],
    ids=["import", "misspelt hook", "undecorated hook", "return type", "no return", "place"],
)
def test_a_broken_plugin_is_named_with_its_distribution(install, source, cause):
    install("acme-nets", "acme", source)
    found = mistake(overlay(WIDE))
    assert found.startswith('p.toml:3: model.use: the plugin "acme" (acme-nets 1.2) is broken')
    assert cause in found


def test_a_missing_plugin_is_named():
    assert 'no installed plugin has the namespace "acme"' in mistake(overlay(WIDE))


def test_two_claims_to_one_namespace_name_both_distributions(install):
    install("acme-nets", "acme", VALID_PLUGIN)
    install("other-nets", "acme", VALID_PLUGIN)
    assert "acme-nets and other-nets both claim" in mistake(overlay(WIDE))


def test_no_plugin_can_take_a_built_in_namespace(install):
    module = install("acme-nets", "core", VALID_PLUGIN)
    assert load_plan(overlay()).plugins["core"].startswith("pipetrain ")
    assert [bool(plugin.problem) for plugin in Host().claimants("core")] == [False, True]
    assert module not in sys.modules
