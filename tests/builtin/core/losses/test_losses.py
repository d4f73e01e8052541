import pytest
import torch
from builtin.fake_run import class_data, run_on
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from pipetrain import InputError
from pipetrain.builtin.core import losses


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_plain_cross_entropy_is_torchs_and_needs_no_denominator():
    loss = losses.cross_entropy(run_on(), label_smoothing=0.1)
    output, target, soft = torch.randn(5, 3), torch.tensor([0, 1, 2, 1, 0]), torch.rand(5, 3)
    expected = functional.cross_entropy(output, target, label_smoothing=0.1)
    assert loss(output, target) == loss(output, target[:, None].int()) == expected
    assert loss(output, soft) == functional.cross_entropy(output, soft, label_smoothing=0.1)
    assert not hasattr(loss, "denominator")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    labels=st.lists(st.sampled_from([0, 1, 2, 255]), min_size=1, max_size=12),
    weight=st.sampled_from([None, [0.1, 2.0, 0.5]]),
    smoothing=st.sampled_from([0.0, 0.2]),
)
def test_micro_batches_weighted_by_their_denominators_give_the_whole_batchs_loss(
    labels, weight, smoothing
):
    options = {"ignore_index": 255, "label_smoothing": smoothing}
    loss = losses.cross_entropy(run_on(), weight=weight, **options)
    target = torch.tensor([*labels, 1])
    output = torch.randn(len(target), 3)
    parts = zip(output.split(2), target.split(2), strict=True)
    total = sum(loss(scores, wanted) * loss.denominator(wanted) for scores, wanted in parts)
    expected = functional.cross_entropy(output, target, weight and torch.tensor(weight), **options)
    torch.testing.assert_close(total / loss.denominator(target), expected)


@pytest.mark.parametrize(
    "data", [class_data(target_shape=(2,)), class_data(may_ignore_targets=True)]
)
def test_data_that_may_hold_ignored_targets_gets_a_denominator(data):
    assert losses.nll(run_on(data)).denominator(torch.tensor([[0, -100], [1, 2]])) == 3


def test_balanced_weights_make_every_class_count_the_same():
    loss = losses.cross_entropy(run_on(class_data(counts=(90, 10))), weight="balanced")
    totals = [
        loss.denominator(torch.full((count,), label)).item() for label, count in enumerate((90, 10))
    ]
    assert totals == pytest.approx([50, 50])


def test_a_weight_is_needed_for_each_class():
    with pytest.raises(InputError, match="2 weights for 3 classes"):
        losses.cross_entropy(run_on(), weight=[1.0, 2.0])


@pytest.mark.parametrize(
    ("loss", "theirs"),
    [
        (losses.mse(run_on()), torch.nn.MSELoss()),
        (losses.l1(run_on()), torch.nn.L1Loss()),
        (losses.huber(run_on(), delta=0.3), torch.nn.HuberLoss(delta=0.3)),
        (
            losses.bce(run_on(), pos_weight=3.0),
            torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0])),
        ),
    ],
)
def test_a_column_of_outputs_is_never_broadcast(loss, theirs):
    output, target = torch.randn(4), torch.tensor([0, 1, 1, 0])
    expected = theirs(output, target.float())
    assert loss(output[:, None], target) == loss(output, target[:, None]) == expected
    with pytest.raises(InputError, match=r"\(4, 4\) and the data's target \(4,\)"):
        loss(torch.randn(4, 4), target)


@pytest.mark.parametrize(
    ("output", "target", "cause"),
    [
        (torch.zeros(4, 1), torch.zeros(4).long(), "bce"),
        (torch.zeros(4), torch.zeros(4), '"mse" for a regression'),
        (torch.zeros(4, 3), torch.zeros(4), "integers"),
        (torch.zeros(4, 7, 3), torch.zeros(4, 6).long(), "each class of each target"),
        (torch.zeros(4, 3), None, "NoneType"),
    ],
)
def test_cross_entropy_explains_what_does_not_fit(output, target, cause):
    with pytest.raises(InputError, match=cause):
        losses.cross_entropy(run_on())(output, target)


def test_a_regression_loss_on_classes_names_the_loss_to_use():
    with pytest.raises(InputError, match="cross_entropy"):
        losses.mse(run_on())(torch.zeros(4, 3), torch.zeros(4).long())
