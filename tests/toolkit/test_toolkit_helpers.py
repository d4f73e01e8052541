import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn
from torch.nn.functional import cross_entropy
from training_kit import small

import pipetrain
from pipetrain import InputError, Monitor, toolkit, vision

PAGE = (Path(__file__).parents[2] / "docs" / "toolkit.md").read_text(encoding="utf-8")


def test_importing_the_toolkit_loads_no_large_library():
    libraries = "{'torch', 'numpy', 'pandas', 'pydantic', 'PIL', 'filelock'}"
    program = f"import sys, pipetrain.toolkit; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_the_page_lists_exactly_the_public_names():
    for part, module in zip(PAGE.split("## Photos"), (toolkit, vision), strict=True):
        assert sorted(re.findall(r"^\| `(\w+)", part, re.MULTILINE)) == sorted(module.__all__)
        assert all(getattr(module, name) for name in module.__all__)


def test_the_saver_on_the_page_keeps_weights(tmp_path):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    pipetrain.train(small(savers={"best": {"use": names["BestWeights"]}}), out=tmp_path / "run")
    assert list(torch.load(tmp_path / "run" / "weights.pt")) == ["main"]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Count", 1, 0),
        ("Whole", 0, -1),
        ("Seed", 2**63 - 1, 2**63),
        ("Finite", -1, math.nan),
        ("Positive", 1e-9, 0),
        ("NonNegative", 0, math.inf),
        ("Probability", 1, 1.01),
        ("BelowOne", 0, 1),
    ],
)
def test_option_types_keep_to_their_bounds(name, good, bad):
    option = TypeAdapter(getattr(toolkit, name))
    assert option.validate_python(good) == good
    with pytest.raises(ValidationError):
        option.validate_python(bad)


def test_best_follows_the_monitored_split_and_is_restored_only_for_the_same_monitor():
    best = toolkit.Best(Monitor("min loss"), min_delta=0.1)
    assert not best.update([("train", {"loss": 0.0}), ("valid", {"loss": math.nan})])
    assert best.update([("valid", {"loss": 1.0}), ("valid", {"loss": 2.0})])
    assert not best.update([("valid", {"loss": 0.95})])
    assert best.state_dict() == {"min valid.loss": 1.0}
    for monitor, restored in [("min loss", 1.0), ("max loss", None), ("min train.loss", None)]:
        other = toolkit.Best(Monitor(monitor))
        other.load_state_dict(best.state_dict())
        assert other.value == restored


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("body", ["main.body.0.bias"]),
        ("bod", []),
        ("*.bias", ["main.body.0.bias", "head.bias"]),
        ("main.head", ["main.head.weight"]),
        ("head", ["head.bias"]),
    ],
)
def test_a_pattern_matches_submodules_and_a_models_name_matches_only_that_model(pattern, matched):
    names, models = ["main.body.0.bias", "main.head.weight", "head.bias"], ["main", "head"]
    assert [name for name in names if toolkit.matches_pattern(pattern, name, models)] == matched


def test_an_input_is_unpacked_unless_forward_takes_it_whole():
    class Difference(nn.Module):
        def forward(self, left, right):
            return left - right

    assert toolkit.caller(Difference())((5, 3)) == 2
    assert toolkit.caller(Difference())({"right": 5, "left": 3}) == -2
    assert toolkit.caller(nn.Identity())((5, 3)) == (5, 3)


@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 2.0, 3.0])])
@pytest.mark.parametrize("target", [torch.tensor([0, 2, 255, 2]), torch.full((4, 3), 1 / 3)])
def test_the_denominator_is_what_torch_divides_by(weight, target):
    output = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    options = {"weight": weight, "ignore_index": -100 if target.is_floating_point() else 255}
    total = cross_entropy(output, target, reduction="sum", **options)
    mean = total / toolkit.cross_entropy_denominator(target, **options)
    torch.testing.assert_close(mean, cross_entropy(output, target, **options))


def test_labels_are_ordered_and_encoded_and_an_unknown_label_is_named_by_its_row(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("y\na\n10\n2\n10\n")
    labels = pipetrain.read_table(path, {"y": "category"})["y"]
    assert toolkit.list_classes(labels) == ["2", "10", "a"]
    assert toolkit.list_classes(labels, by_number=False) == ["10", "2", "a"]
    assert toolkit.encode_labels(labels, ["2", "10", "a"], path).tolist() == [2, 1, 0, 1]
    with pytest.raises(InputError, match=r"""rows\.csv: row 4, column "y": '2' is not a class"""):
        toolkit.encode_labels(labels, ["10", "a"], path)


def test_loose_names_differ_only_where_the_words_do():
    names = ["Floor Area", "floor_area", "FLOOR-AREA", "floor area 2"]
    assert [toolkit.loose_name(name) for name in names] == ["floorarea"] * 3 + ["floorarea2"]
