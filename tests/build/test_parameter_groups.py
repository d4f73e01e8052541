"""Choosing parameters by the type of their layer."""

import pytest
from torch import nn

from pipetrain import InputError
from pipetrain.build.parameter_groups import parameter_groups


class PreNorm(nn.Sequential):
    pass


class Tight(nn.LayerNorm):
    pass


@pytest.fixture
def model():
    block = PreNorm(Tight(4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4, bias=False)))
    return nn.Sequential(nn.Linear(4, 4), nn.LazyBatchNorm1d(), block)


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        ("type:LayerNorm", ["2.0"]),
        ("type:Tight", ["2.0"]),
        ("type:BatchNorm1d", ["1"]),
        ("type:*Norm*", ["1", "2.0"]),
        ("type:Linear", ["0", "2.1"]),
    ],
)
def test_a_type_matches_the_own_parameters_of_its_layers(model, pattern, layers):
    groups = [{"match": [pattern], "weight_decay": 0}]
    rest, matched = parameter_groups({"main": model}, {"groups": groups})
    expected = [
        parameter for name in layers for parameter in model.get_submodule(name).parameters()
    ]
    assert list(map(id, matched["params"])) == list(map(id, expected))
    assert len(rest["params"]) + len(expected) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("pattern", "said"),
    [("nn.Linear", 'write "type:Linear"'), ("type:PreNorm", "type:Linear, .*type:Tight")],
)
def test_a_pattern_that_matches_nothing_is_shown_the_types(model, pattern, said):
    with pytest.raises(InputError, match=said):
        parameter_groups({"main": model}, {"params": [pattern]})
