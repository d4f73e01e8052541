"""The outputs' form is guessed from the model's last operation and from the loss."""

import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from sklearn import metrics as sk
from task_kit import (
    Echo,
    clear_of_zero,
    echoing,
    learning,
    scores_of,
    seeded,  # noqa: F401
    task_notes,
    task_of,
)
from torch import nn
from torch.nn import functional

import pipetrain


class Hidden(torch.autograd.Function):
    """Hides a final sigmoid from autograd's graph, as torch.compile does."""

    forward = staticmethod(lambda context, inputs: inputs.sigmoid())
    backward = staticmethod(lambda context, gradient: gradient)


@pytest.mark.parametrize("activation", [torch.sigmoid, Hidden.apply])
@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: functional.binary_cross_entropy(output[:, 0], target.float()),
        lambda output, target: (output[:, 0] - target).square().mean(),
        "mse",
    ],
    ids=["bce", "by hand", "mse"],
)
def test_a_model_may_end_in_a_sigmoid(activation, loss):
    inputs = clear_of_zero(40, 1)
    run = pipetrain.train(
        echoing(inputs, (inputs[:, 0] > 0).long(), loss, ["accuracy"], Echo(activation))
    )
    assert (scores_of(run)["accuracy"], task_of(run)["outputs"]) == (1, "probabilities")


def test_logits_that_happen_to_lie_between_0_and_1_stay_logits():
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.full((1, 1), 0.1), "bias": torch.full((1,), 0.5)})
    inputs = clear_of_zero(40, 1).clamp(-2, 2)

    def hinge(output, target):
        return (1 - output[:, 0] * (2 * target - 1)).relu().mean()

    run = pipetrain.train(learning(inputs, (inputs[:, 0] > 0).long(), model, hinge))
    assert (scores_of(run)["accuracy"], task_of(run)["outputs"]) == (1, "logits")


def test_stated_outputs_make_the_built_in_loss_right():
    inputs, targets = torch.randn(9, 3), torch.arange(9) % 3
    pipeline = echoing(inputs, targets, "cross_entropy", model=Echo(nn.Softmax(1)))
    run = pipetrain.train(pipeline | {"task": {"outputs": "probabilities"}})
    assert scores_of(run)["loss"] == pytest.approx(functional.cross_entropy(inputs, targets).item())
    assert task_notes(run) == ""


def test_embeddings_get_no_accuracy():
    def contrastive(output, target):
        return functional.cross_entropy(output @ output.T, torch.arange(len(output)))

    run = pipetrain.train(echoing(torch.randn(16, 8), torch.arange(16) % 3, contrastive))
    assert "accuracy" not in run.train
    assert "Set task.outputs" in task_notes(run)


def test_the_part_of_a_tuple_is_the_one_that_the_loss_uses():
    inputs, targets = torch.randn(30, 3), torch.arange(30) % 3
    model = Echo(lambda inputs: (-inputs, inputs))

    def loss(output, target):
        return functional.cross_entropy(output[1], target)

    run = pipetrain.train(echoing(inputs, targets, loss, model=model))
    assert scores_of(run)["accuracy"] == pytest.approx(sk.accuracy_score(targets, inputs.argmax(1)))
    both = pipetrain.train(echoing(inputs, targets, "cross_entropy", model=model))
    assert "in part 0 of the output" in task_of(both)["description"]
    stated = pipetrain.train(
        echoing(inputs, targets, "cross_entropy", model=model, task={"output": 1})
    )
    assert scores_of(stated)["loss"] == scores_of(run)["loss"]


@pytest.mark.parametrize(
    "loss",
    [
        nn.MultiMarginLoss(),
        lambda output, target: -(output.softmax(1) * functional.one_hot(target, 3)).sum(1).mean(),
        lambda output, target: functional.cross_entropy(
            output, target, torch.tensor([1.0, 5.0, 0.2])
        ),
        lambda output, target: functional.cross_entropy(output / 0.1, target, label_smoothing=0.2),
    ],
    ids=["margin", "by hand", "weighted", "temperature"],
)
def test_other_custom_losses_keep_their_accuracy(loss):
    inputs, targets = torch.randn(24, 3), torch.arange(24) % 3
    run = pipetrain.train(echoing(inputs, targets, loss))
    assert scores_of(run)["accuracy"] == pytest.approx(sk.accuracy_score(targets, inputs.argmax(1)))
    assert task_notes(run) == ""


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), nn.PoissonNLLLoss()])
def test_whole_numbers_under_a_regression_loss_are_predicted_as_numbers(loss):
    inputs, targets = torch.randn(20, 2), torch.arange(20) % 2
    run = pipetrain.train(echoing(inputs, targets, loss, ["mae"], {"use": "mlp", "hidden": []}))
    answers = pipetrain.load_model(run.folder)(inputs).detach()
    assert task_of(run)["use"] == "regression"
    assert scores_of(run)["mae"] == pytest.approx(sk.mean_absolute_error(targets, answers))


def test_outputs_fitted_to_minus_one_and_one_have_their_threshold_at_zero():
    inputs, targets = torch.randn(40, 1), 2.0 * (torch.arange(40) % 2) - 1
    run = pipetrain.train(echoing(inputs, targets, "mse", ["accuracy"], Echo(torch.tanh)))
    assert scores_of(run)["accuracy"] == pytest.approx(sk.accuracy_score(targets, inputs.sign()))


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("task", [{}, {"ignore_index": 9}])
def test_pos_weight_weights_the_positive_class(positive, task):
    inputs, targets = torch.randn(30, 1), torch.arange(30) % 2
    loss, task = {"use": "bce", "pos_weight": 8}, task | {"positive": positive}
    losses = functional.binary_cross_entropy_with_logits(
        inputs[:, 0], 1.0 * targets, reduction="none"
    )
    true = (losses * torch.where(targets == positive, 8, 1)).mean()
    run = pipetrain.train(echoing(inputs, targets, loss, task=task))
    assert scores_of(run)["loss"] == pytest.approx(true.item())


@pytest.mark.parametrize(
    "loss",
    [
        "mse",
        lambda output, target: (output[:, 0] - target).square().mean(),
        lambda output, target: functional.l1_loss(output[:, 0], target.float()),
    ],
    ids=["mse", "by hand", "l1"],
)
def test_outputs_fitted_to_0_and_1_are_cut_at_a_half_and_keep_their_order_beyond_them(loss):
    inputs, targets = torch.randn(60, 1), torch.arange(60) % 2
    run = pipetrain.train(echoing(inputs, targets, loss, ["accuracy", "auroc"]))
    expected = [sk.accuracy_score(targets, inputs > 0.5), sk.roc_auc_score(targets, inputs)]
    assert list(scores_of(run)[["accuracy", "auroc"]]) == pytest.approx(expected)


@pytest.mark.parametrize("logarithms", [True, False])
def test_a_poisson_loss_has_its_outputs_scored_as_counts(logarithms):
    inputs, counts = torch.rand(40, 1) + 0.5, torch.poisson(torch.full((40, 1), 3.0))
    run = pipetrain.train(echoing(inputs, counts, nn.PoissonNLLLoss(logarithms), ["mae"]))
    true = sk.mean_absolute_error(counts, inputs.exp() if logarithms else inputs)
    assert scores_of(run)["mae"] == pytest.approx(true)


def test_a_summed_loss_gets_a_warning():
    run = pipetrain.train(echoing(torch.randn(12), torch.randn(12), nn.MSELoss(reduction="sum")))
    assert "depend on the batch size" in task_notes(run)
