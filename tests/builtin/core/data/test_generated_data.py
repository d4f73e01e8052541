import pytest
import torch

from pipetrain import InputError
from pipetrain.builtin.core.data import random_images, random_table


@pytest.mark.parametrize("factory", [random_images, random_table])
def test_generated_data_follows_its_own_seed_alone(factory):
    before = torch.get_rng_state()
    first, again, other = factory(), factory(train=5, valid=0), factory(seed=1)
    assert torch.get_rng_state().equal(before)
    assert again.valid is None
    assert first.test.tensors[0].equal(again.test.tensors[0])
    assert not first.test.tensors[0].equal(first.valid.tensors[0])
    assert not first.test.tensors[0].equal(other.test.tensors[0])


@pytest.mark.parametrize("factory", [random_images, random_table])
def test_generated_classes_can_be_learnt_but_not_trivially(factory):
    data = factory()
    (inputs, labels), (unseen, true_labels) = data.train.tensors, data.test.tensors
    centres = [inputs[labels == label].float().mean(0) for label in range(len(data.classes))]
    nearest = torch.cdist(unseen.float().flatten(1), torch.stack(centres).flatten(1)).argmin(1)
    assert 0.5 < (nearest == true_labels).float().mean() < 0.95


def test_absurd_sizes_are_refused():
    with pytest.raises(InputError, match="at most"):
        random_images(train=10**12)


def test_new_rows_are_read_by_their_headings(tmp_path):
    (tmp_path / "new.csv").write_bytes(b"\xef\xbb\xbf X2 ,note,x1\r\n2,a,1\r\n\r\n-4.5,b,3e0\r\n")
    ((names, rows, problems, _),) = random_table(features=2).preprocess.read(tmp_path / "new.csv")
    assert not any(problems)
    assert (names, rows.tolist()) == (["1", "2"], [[1, 2], [3, -4.5]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x1,x2\n1,2\n1,two\n", "row 3, column \"x2\": 'two'"),
        ("x1,x2\n1,nan\n", 'row 2, column "x2"'),
        ("x1,x2\n1,5,2\n", "row 2: 3 cells under 2 headings"),
    ],
)
def test_a_bad_row_is_named(tmp_path, text, cause):
    (tmp_path / "new.csv").write_text(text)
    ((_, _, problems, _),) = random_table(features=2).preprocess.read(tmp_path / "new.csv")
    assert cause in problems[-1]


def test_a_missing_column_is_named(tmp_path):
    (tmp_path / "new.csv").write_text("x1\n1\n")
    with pytest.raises(InputError, match='no column "x2"'):
        list(random_table(features=2).preprocess.read(tmp_path / "new.csv"))
