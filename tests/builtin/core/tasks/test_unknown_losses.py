"""Under a custom loss, a score needs the outputs' form to be stated or confirmed."""

import pandas as pd
import pytest
import torch
from pipeline_kit import (
    command,
    in_empty_folder,  # noqa: F401
)
from sklearn import metrics as sk
from task_kit import Echo, echoing, scores_of, seeded, task_notes, task_of  # noqa: F401
from torch import nn
from torch.nn import functional

import pipetrain
from pipetrain import InputError

IN_ORDER = {"batch_size": 8, "shuffle": False}


def custom_step(model, losses):
    def step(batch, update):
        def objective(part):
            output = model(part.input)
            values = dict(zip("ab", losses(output, part.target), strict=False))
            return pipetrain.Outcome(values, output)

        return update(objective)

    return step


def coral(output, target):
    above = (target[:, None] > torch.arange(3)).float()
    return functional.binary_cross_entropy_with_logits(output, above)


def contrastive(distance, same):
    distance = distance[:, 0].abs()
    return (same * distance**2 + (1 - same) * (1 - distance).relu() ** 2).mean()


@pytest.mark.parametrize(
    ("labels", "width", "loss"),
    [
        ((1, 2), 3, lambda output, target: functional.cross_entropy(output, target - 1)),
        ((0, 1, 2), 3, lambda output, target: functional.cross_entropy(-output, target)),
        ((0, 1, 2) * 7 + (3,), 3, coral),
        ((5, 9, 40), 3, lambda output, target: (output[:, 0] - target).square().mean()),
        ((0, 1, 2), 3, lambda output, target: output.softmax(1).square().mean()),
        ((0, 1), 1, contrastive),
    ],
    ids=["from one", "distances", "a late top grade", "counts", "no labels", "contrastive"],
)
def test_a_loss_that_reads_the_labels_in_its_own_way_gets_no_score(labels, width, loss):
    inputs, targets = torch.randn(24, width), torch.tensor(labels).repeat(24)[:24]
    run = pipetrain.train(echoing(inputs, targets, loss, loader=IN_ORDER))
    assert "accuracy" not in run.train
    assert "Set task.outputs" in task_notes(run)
    with pytest.raises(InputError, match=r"metrics\.f1: .*Set task\.outputs"):
        pipetrain.train(echoing(inputs, targets, loss, ["f1"], loader=IN_ORDER))


@pytest.mark.parametrize("task", [{"outputs": "logits"}, {"use": "classification"}])
def test_stated_outputs_are_scored(task):
    inputs, targets = torch.randn(24, 3), torch.arange(24) % 3
    run = pipetrain.train(
        echoing(inputs, targets, lambda output, target: output.square().mean(), task=task)
    )
    assert scores_of(run)["accuracy"] == pytest.approx(sk.accuracy_score(targets, inputs.argmax(1)))


def test_predict_gives_no_classes_until_the_outputs_are_stated(capsys, tmp_path):
    rows = pd.DataFrame({"a": range(30), "kind": ["x", "y", "z"] * 10})
    rows.to_csv("rows.csv", index=False)
    (tmp_path / "own.py").write_text("def loss(output, target):\n    return output.square().mean()")
    pipeline = {
        "data": {"use": "table", "path": "rows.csv", "target": "kind"},
        "model": {"use": "mlp", "hidden": []},
        "optimizer": {"use": "adam"},
        "loss": {"use": f"{tmp_path / 'own.py'}:loss"},
    }
    run = pipetrain.train(pipeline)
    assert command(capsys, "predict", run.folder, "rows.csv", "--out", "raw.csv")[0] == 0
    assert list(pd.read_csv("raw.csv").columns[1:]) == [f"prediction_{index}" for index in range(3)]
    stated = ("--set", "task.outputs=logits", "--out", "classes.csv")
    assert command(capsys, "predict", run.folder, "rows.csv", *stated)[0] == 0
    assert set(pd.read_csv("classes.csv")["prediction"]) <= {"x", "y", "z"}


@pytest.mark.parametrize(
    ("loss", "link"),
    [
        (lambda output, target: (output - target).cosh().log().mean(), torch.clone),
        (
            lambda output, target: torch.maximum(
                0.9 * (target - output), 0.1 * (output - target)
            ).mean(),
            torch.clone,
        ),
        (lambda output, target: functional.mse_loss(output.sigmoid(), target), torch.sigmoid),
        (lambda output, target: (output.exp() - target * output).mean(), torch.exp),
        (lambda output, target: functional.mse_loss(output, target.log1p()), torch.expm1),
        (lambda output, target: functional.mse_loss(output, target * 100), None),
        (lambda output, target: functional.mse_loss(output.tanh(), target), None),
    ],
    ids=["log-cosh", "pinball", "sigmoid", "poisson", "log1p", "scaled", "tanh"],
)
def test_an_error_is_recorded_only_in_the_form_that_the_loss_fits(loss, link):
    inputs, targets = torch.randn(24, 1), torch.rand(24, 1)
    pipeline = echoing(inputs, targets, loss, ["mae"])
    if link is None:
        assert task_of(pipetrain.train(pipeline | {"metrics": {}}))["use"] == "regression"
        with pytest.raises(InputError, match=r"metrics\.mae: .*Set task\.outputs"):
            pipetrain.train(pipeline)
    else:
        true = sk.mean_absolute_error(targets, link(inputs))
        assert scores_of(pipetrain.train(pipeline))["mae"] == pytest.approx(true)


@pytest.mark.parametrize(
    ("loss", "link"),
    [
        (lambda output, target: functional.mse_loss(output, target.log1p()), torch.expm1),
        (lambda output, target: (output.exp() - target * output).mean(), torch.exp),
    ],
    ids=["log1p", "poisson"],
)
@pytest.mark.parametrize("values", [(0.0, 3, 50_000), (2000.0, 5000, 9000)], ids=str)
def test_counts_on_a_log_scale_are_not_off_by_one(loss, link, values):
    inputs, counts = torch.randn(24, 1), torch.tensor(values).repeat(8)[:, None]
    run = pipetrain.train(echoing(inputs, counts, loss), out="run")
    assert task_of(run)["use"] == "regression"
    loaded = pipetrain.load_model("run", overrides={"model": Echo()})
    torch.testing.assert_close(loaded(inputs), link(inputs))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tags", "numbers", "several labels"])
def test_a_transformers_model_that_takes_its_labels_is_scored(kind):
    transformers = pytest.importorskip("transformers")
    text = torch.randint(10, (12, 6))
    labels, width, metric = {
        "tags": (text % 3, 3, "accuracy"),
        "numbers": (text[:, 0] * 1.5, 1, "mae"),
        "several labels": ((text[:, :3] > 4).float(), 3, "f1"),
    }[kind]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=10, num_hidden_layers=1, num_labels=width, **sizes)
    head = "Token" if kind == "tags" else "Sequence"
    model = getattr(transformers, f"BertFor{head}Classification")(config)
    samples = [{"input_ids": ids, "labels": label} for ids, label in zip(text, labels, strict=True)]
    metrics = ["mae"] if kind == "numbers" else []
    pipeline = echoing(text, labels, lambda output, target: output.loss, metrics, model)
    pipeline["data"] = {"train": samples, "valid": samples}
    pipeline["loader"] = {"input": ["input_ids", "labels"], "target": "labels"}
    recorded = scores_of(pipetrain.train(pipeline))[metric]
    logits = model.eval()(text).logits.detach()
    if kind == "tags":
        true = sk.accuracy_score(labels.flatten(), logits.argmax(2).flatten())
    elif kind == "numbers":
        true = sk.mean_absolute_error(labels, logits)
    else:
        true = sk.f1_score(labels, logits > 0, average="macro")
    assert recorded == pytest.approx(true)


@pytest.mark.parametrize("largest", [1, 4])
@pytest.mark.parametrize(
    "loss", [nn.PoissonNLLLoss(), lambda output, target: (output.exp() - target * output).mean()]
)
def test_sparse_counts_are_not_several_labels(loss, largest):
    inputs, counts = torch.randn(40, 3), (torch.rand(40, 3) < 0.2).long()
    counts[-1, 0] = largest
    run = pipetrain.train(echoing(inputs, counts, loss, ["mae"], loader=IN_ORDER))
    assert scores_of(run)["mae"] == pytest.approx(sk.mean_absolute_error(counts, inputs.exp()))


@pytest.mark.parametrize("micro_batch_size", [8, 3])
@pytest.mark.parametrize(
    ("losses", "is_confirmed"),
    [
        (
            lambda output, target: [functional.cross_entropy(output, target, label_smoothing=0.1)],
            True,
        ),
        (
            lambda output, target: [
                functional.cross_entropy(output, target),
                50 * output[:, 0].square().mean(),
            ],
            True,
        ),
        (lambda output, target: [functional.cross_entropy(-output, target)], False),
    ],
    ids=["smoothed", "with another term", "distances"],
)
def test_a_custom_step_is_confirmed_by_its_first_batch(losses, is_confirmed, micro_batch_size):
    inputs, targets, model = torch.randn(24, 3), torch.arange(24) % 3, Echo()
    step = custom_step(model, losses)
    loader = IN_ORDER | {"micro_batch_size": micro_batch_size}
    run = pipetrain.train(echoing(inputs, targets, "mse", model=model, step=step, loader=loader))
    right = pytest.approx(sk.accuracy_score(targets, inputs.argmax(1)))
    assert scores_of(run).get("accuracy") == (right if is_confirmed else None)


def with_a_hopeless_class(loss, in_custom_step):
    """The model is sure and right about the labels 0 and 1, and sure and wrong about 2."""
    targets, model = torch.tensor([0, 1, 2, 0, 1, 0, 1, 0] * 3), Echo()
    inputs = 5.0 * functional.one_hot(targets)
    inputs[targets == 2] = torch.tensor([30.0, 0, 0])
    if not in_custom_step:
        return echoing(inputs, targets, loss, loader=IN_ORDER)
    step = custom_step(model, lambda output, target: [loss(output, target)])
    return echoing(inputs, targets, "mse", model=model, step=step, loader=IN_ORDER)


@pytest.mark.parametrize(
    ("loss", "in_custom_step"),
    [
        (
            lambda output, target: functional.cross_entropy(
                output, target, torch.tensor([1.0, 1, 0])
            ),
            False,
        ),
        (
            lambda output, target: functional.nll_loss(
                output.softmax(1).clamp(min=1e-7).log(), target
            ),
            True,
        ),
    ],
    ids=["weight 0", "clipped probabilities"],
)
def test_a_class_without_a_gradient_is_not_left_out_of_the_score_unasked(loss, in_custom_step):
    pipeline = with_a_hopeless_class(loss, in_custom_step)
    with pytest.raises(InputError, match=r"task\.ignore_index: .* the label 2"):
        pipetrain.train(pipeline)
    for label, accuracy in ((2, 1), (-100, 7 / 8)):
        run = pipetrain.train(pipeline | {"task": {"ignore_index": label}})
        assert scores_of(run)["accuracy"] == accuracy


@pytest.mark.parametrize("in_custom_step", [False, True])
def test_the_ignore_index_that_a_loss_passes_to_torch_needs_no_key(in_custom_step):
    def loss(output, target):
        return functional.cross_entropy(output, target, ignore_index=2)

    assert scores_of(pipetrain.train(with_a_hopeless_class(loss, in_custom_step)))["accuracy"] == 1


def test_a_class_that_a_custom_step_merges_is_not_taken_for_padding():
    targets, model = torch.tensor([0, 1, 2, 0] * 4 + [3] * 8), Echo()
    step = custom_step(
        model, lambda output, target: [functional.cross_entropy(output, target.clamp(max=2))]
    )
    pipeline = echoing(torch.randn(24, 3), targets, "mse", model=model, step=step, loader=IN_ORDER)
    with pytest.raises(InputError, match=r"task\.ignore_index: .* the label 3"):
        pipetrain.train(pipeline)
