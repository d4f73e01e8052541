"""Optional members are declared in api/, and nothing else looks for them by name."""

import ast
import copy
import pickle
import re
from pathlib import Path

import pytest
import torch

import pipetrain
from pipetrain import DatasetMethods, LossMethods, members_of
from pipetrain.api.members import has_state, is_stateful, member_names
from pipetrain.torch_utils.float32_losses import in_float32

ROOT = Path(pipetrain.__file__).parent.parent
DECLARATIONS = [getattr(pipetrain, name) for name in pipetrain.__all__ if name.endswith("Methods")]
DECLARED = {name for declaration in DECLARATIONS for name in member_names(declaration)}
# Objects of other libraries, which happen to have a member of a declared name.
FOREIGN = {
    ("sampler", "set_epoch"),
    ("getattr(loader, 'sampler', None)", "set_epoch"),
    ("source", "classes"),
}


def probes(source):
    """Each `(object, name)` for which getattr or hasattr asks by a declared name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = node.args[:2]
            if isinstance(name, ast.Constant) and name.value in DECLARED:
                yield ast.unparse(owner), name.value


def test_no_code_probes_for_a_declared_member():
    files = [*ROOT.glob("pipetrain/**/*.py"), *ROOT.glob("plugins/*/pipetrain_*/**/*.py")]
    found = {probe: file.name for file in files for probe in probes(file.read_text())}
    assert {probe: file for probe, file in found.items() if probe not in FOREIGN} == {}
    assert found.keys() >= FOREIGN


def test_the_manual_names_every_declared_member():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in DECLARED if not re.search(rf"`{name}\b|  {name} = ", manual)] == []


@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_a_subclass_inherits_no_member_from_its_declaration(declaration):
    class Component(declaration):
        pass

    assert member_names(declaration)
    assert [name for name in dir(Component) if not name.startswith("_")] == []
    view = members_of(Component(), declaration)
    assert {getattr(view, name) for name in member_names(declaration)} == {None}


@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_every_member_is_declared_with_a_decorator(declaration):
    assert not vars(declaration).get("__annotations__")


class Rows:
    takes_seeds = True

    @property
    def targets(self):
        raise RuntimeError("a costly property was read")


def test_a_view_reads_only_the_member_that_is_asked_for_and_sees_later_ones():
    rows = Rows()
    view = members_of(rows, DatasetMethods)
    assert (view.takes_seeds, view.fingerprint) == (True, None)
    rows.fingerprint = "abc"
    assert view.fingerprint == "abc"
    with pytest.raises(RuntimeError, match="costly"):
        _ = view.targets


def test_a_view_refuses_an_undeclared_name_and_any_change():
    view = members_of(Rows(), LossMethods)
    with pytest.raises(AttributeError):
        _ = view.takes_seeds
    with pytest.raises(AttributeError):
        view.ignore_index = 0


def test_a_view_sees_through_a_proxy():
    loss = in_float32(torch.nn.CrossEntropyLoss(ignore_index=7), torch.device("cpu"))
    assert members_of(loss, LossMethods).ignore_index == 7


def test_a_copy_of_a_view_shows_the_copy_of_its_component():
    """A spawned loader worker gets a pickled split, with its dataset and its view."""
    loss = torch.nn.CrossEntropyLoss()
    pair = loss, members_of(loss, LossMethods)
    for other, view in (pickle.loads(pickle.dumps(pair)), copy.deepcopy(pair)):
        other.ignore_index = 3
        assert (view.ignore_index, loss.ignore_index) == (3, -100)


def test_a_module_without_weights_can_be_saved_but_has_no_state():
    found = [
        (is_stateful(part), has_state(part)) for part in (torch.nn.ReLU(), torch.nn.PReLU(), len)
    ]
    assert found == [(True, False), (True, True), (False, False)]
