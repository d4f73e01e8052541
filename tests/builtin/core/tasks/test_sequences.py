"""The class axis, the shift and the padding of a sequence."""

import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from sklearn import metrics as sk
from task_kit import (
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


def test_a_context_as_long_as_the_vocabulary_needs_its_class_axis_stated():
    text, model = torch.randint(5, (24, 6)), nn.Embedding(5, 5)
    pipeline = learning(text[:, :-1], text[:, 1:], model, "cross_entropy")
    with pytest.raises(pipetrain.InputError, match=r"task\.class_axis: .* \[24, 5, 5\]"):
        pipetrain.train(pipeline)
    run = pipetrain.train(pipeline | {"task": {"class_axis": -1}})
    true = functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
    assert scores_of(run)["loss"] == pytest.approx(true.item(), rel=1e-5)


@pytest.mark.parametrize("axis", [1, -1])
def test_the_class_axis_can_be_stated(axis):
    inputs, targets = torch.randn(8, 5, 5), torch.randint(5, (8, 5))
    run = pipetrain.train(echoing(inputs, targets, "cross_entropy", task={"class_axis": axis}))
    true = functional.cross_entropy(inputs.movedim(axis, 1), targets)
    assert (scores_of(run)["loss"], task_notes(run)) == (pytest.approx(true.item()), "")


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("axis", [1, -1])
def test_a_custom_loss_shows_the_axis_and_the_shift(axis, shift):
    inputs, targets = torch.randn(8, 5, 5), torch.randint(5, (8, 5))

    def lined_up(output, target):
        scores = output.movedim(axis, 1)
        return (scores[:, :, :-1], target[:, 1:]) if shift else (scores, target)

    def loss(output, target):
        return functional.cross_entropy(*lined_up(output, target))

    run = pipetrain.train(echoing(inputs, targets, loss, ["perplexity"]))
    scores, wanted = lined_up(inputs, targets)
    expected = [(scores.argmax(1) == wanted).float().mean(), loss(inputs, targets).exp()]
    found = scores_of(run)[["accuracy", "perplexity"]]
    assert list(found) == pytest.approx(list(map(float, expected)), rel=1e-5)


@pytest.mark.slow
def test_a_transformers_language_model_gets_the_perplexity_of_its_own_loss():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model, text = transformers.GPT2LMHeadModel(config), torch.randint(11, (12, 8))
    samples = [{"input_ids": row, "labels": row} for row in text]
    pipeline = echoing(text, text, lambda output, target: output.loss, ["perplexity"], model)
    pipeline["data"] = {"train": samples, "valid": samples}
    pipeline["loader"] = {"input": ["input_ids", "labels"], "target": "labels", "batch_size": 5}
    run = pipetrain.train(pipeline)
    reference = model.eval()(input_ids=text, labels=text)
    right = (reference.logits[:, :-1].argmax(2) == text[:, 1:]).float().mean()
    assert scores_of(run)["perplexity"] == pytest.approx(reference.loss.exp().item(), rel=1e-5)
    assert scores_of(run)["accuracy"] == pytest.approx(right.item())


@pytest.mark.parametrize("pad", [0, 4, 5])
def test_padding_that_a_loss_masks_by_hand_counts_in_no_score(pad):
    inputs, targets = torch.randn(16, 7, 5), torch.randint(1, 4, (16, 7))
    targets[8:, 5:] = pad  # The first batch has none.

    def loss(output, target):
        return functional.cross_entropy(output[target != pad], target[target != pad])

    loader = {"batch_size": 4, "shuffle": False}
    run = pipetrain.train(echoing(inputs, targets, loss, loader=loader))
    right = sk.accuracy_score(targets[targets != pad], inputs.argmax(2)[targets != pad])
    assert scores_of(run)["accuracy"] == pytest.approx(right)
    assert f"ignoring the label {pad}" in task_of(run)["description"]


def test_targets_that_repeat_the_input_are_refused_until_the_shift_is_stated():
    text, model = torch.randint(9, (32, 6)), nn.Embedding(9, 9)
    pipeline = learning(text, text.clone(), model, "cross_entropy")
    with pytest.raises(pipetrain.InputError, match=r"set task\.shift = true"):
        pipetrain.train(pipeline)
    run = pipetrain.train(pipeline | {"task": {"shift": True}})
    true = functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
    assert (scores_of(run)["loss"], task_notes(run)) == (pytest.approx(true.item(), rel=1e-5), "")
    assert scores_of(pipetrain.train(pipeline | {"task": {"shift": False}}))["accuracy"] == 1


ZERO_FOR_CLASS_2 = torch.tensor([1.0, 2, 0])


def weighted_by_hand(output, target):
    losses = functional.cross_entropy(output, target, reduction="none")
    return (losses * ZERO_FOR_CLASS_2[target]).mean()


@pytest.mark.parametrize("positions", [(7,), (4, 5)], ids=["sequence", "mask"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: functional.cross_entropy(output, target, ZERO_FOR_CLASS_2),
        lambda output, target: functional.nll_loss(output.log_softmax(1), target, ZERO_FOR_CLASS_2),
        weighted_by_hand,
    ],
    ids=["cross_entropy", "nll_loss", "by hand"],
)
def test_a_class_with_the_weight_0_is_not_taken_for_padding(loss, positions):
    inputs, targets = torch.randn(16, 3, *positions), torch.randint(3, (16, *positions))
    pipeline, is_right = echoing(inputs, targets, loss), (inputs.argmax(1) == targets).float()
    with pytest.raises(pipetrain.InputError, match=r"task\.ignore_index: .* the label 2"):
        pipetrain.train(pipeline)
    for task, scored in (
        ({"ignore_index": 2}, is_right[targets != 2]),
        ({"ignore_index": -100}, is_right),
        ({"strict": False}, is_right),
    ):
        run = pipetrain.train(pipeline | {"task": task})
        assert scores_of(run)["accuracy"] == pytest.approx(scored.mean().item())


def test_torchs_weight_shows_a_class_that_the_first_batch_lacks():
    inputs, targets = torch.randn(16, 3, 7), torch.randint(2, (16, 7))
    targets[8:, -1] = 2
    loss, loader = nn.CrossEntropyLoss(ZERO_FOR_CLASS_2), {"batch_size": 4, "shuffle": False}
    with pytest.raises(pipetrain.InputError, match=r"task\.ignore_index: .* loss's ignore_index"):
        pipetrain.train(echoing(inputs, targets, loss, loader=loader))
    is_right = (inputs.argmax(1) == targets).float()
    run = pipetrain.train(echoing(inputs, targets, loss, task={"ignore_index": -100}))
    assert scores_of(run)["accuracy"] == pytest.approx(is_right.mean().item())
    loss.ignore_index = 2
    run = pipetrain.train(echoing(inputs, targets, loss))
    assert scores_of(run)["accuracy"] == pytest.approx(is_right[targets != 2].mean().item())


@pytest.mark.parametrize("padded", [slice(5, None), slice(2)], ids=["right", "left"])
def test_padding_that_a_loss_multiplies_by_a_mask_needs_no_key(padded):
    inputs, targets = torch.randn(16, 3, 7), torch.randint(1, 3, (16, 7))
    targets[::2, padded] = 0

    def loss(output, target):
        return (functional.cross_entropy(output, target, reduction="none") * (target != 0)).mean()

    run = pipetrain.train(echoing(inputs, targets, loss))
    right = (inputs.argmax(1) == targets)[targets != 0].float().mean()
    assert scores_of(run)["accuracy"] == pytest.approx(right.item())


def test_void_pixels_that_a_loss_skips_need_no_key():
    inputs, targets = torch.randn(16, 3, 4, 5), torch.randint(3, (16, 4, 5))

    def loss(output, target):
        return functional.cross_entropy(output, target, reduction="none")[target != 0].mean()

    run = pipetrain.train(echoing(inputs, targets, loss))
    right = (inputs.argmax(1) == targets)[targets != 0].float().mean()
    assert scores_of(run)["accuracy"] == pytest.approx(right.item())
