"""Which task a pipeline gets, what the run says of it, and the numbers that follow."""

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
from torch.utils.data import TensorDataset
from training_kit import assert_same_run, weights

import pipetrain
from pipetrain import InputError


def test_the_task_is_printed_and_stored(capsys):
    pipeline = echoing(torch.randn(8, 3), torch.arange(8) % 3, "cross_entropy")
    run = pipetrain.train(pipeline)
    assert task_of(run)["description"] == "classification, 3 classes, from logits"
    assert f"Task: {task_of(run)['description']}" in capsys.readouterr().err
    assert task_notes(run) == ""


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_several_labels_get_an_output_each_and_a_perfect_score(dtype):
    inputs = clear_of_zero(64, 4)
    model = {"use": "mlp", "hidden": []}
    pipeline = learning(inputs, (inputs > 0).to(dtype), model, "bce")
    run = pipetrain.train(pipeline)
    assert task_of(run)["description"] == "multilabel, 4 labels, from logits"
    assert scores_of(run)["f1"] == 1


def test_a_model_that_finds_no_label_fails_the_default_score():
    targets = (torch.rand(60, 12) < 0.08).float()
    run = pipetrain.train(echoing(-torch.ones(60, 12), targets, "bce"))
    assert scores_of(run)["f1"] == 0
    assert "accuracy" not in scores_of(run)


def test_one_hot_rows_are_classes_under_cross_entropy_and_labels_under_bce():
    inputs = torch.randn(32, 3)
    targets = functional.one_hot(torch.arange(32) % 3).float()
    classes = pipetrain.train(echoing(inputs, targets, "cross_entropy"))
    labels = pipetrain.train(echoing(inputs, targets, "bce", ["accuracy"]))
    right = sk.accuracy_score(targets.argmax(1), inputs.argmax(1))
    assert scores_of(classes)["accuracy"] == pytest.approx(right)
    assert scores_of(labels)["accuracy"] == pytest.approx(((inputs > 0) == targets).numpy().mean())


def test_labels_of_minus_one_and_one_are_two_classes():
    inputs = torch.randn(40, 1)
    targets = torch.where(torch.rand(40) < 0.5, -1, 1)

    def margin(output, target):
        return functional.soft_margin_loss(output[:, 0], target.float())

    run = pipetrain.train(echoing(inputs, targets, margin))
    right = sk.accuracy_score(targets, inputs[:, 0].sign())
    assert scores_of(run)["accuracy"] == pytest.approx(right)


def void_masks():
    masks = torch.randint(3, (16, 4, 4))
    inputs = functional.one_hot(masks).movedim(-1, 1).float()
    masks[:, 0] = 255
    return inputs, masks


@pytest.mark.parametrize(
    "tables",
    [
        {"loss": {"use": "cross_entropy", "ignore_index": 255}},
        {"loss": {"use": "cross_entropy", "ignore_index": 255, "weight": [1, 2, 1]}},
        {"loss": {"use": "cross_entropy", "ignore_index": 255, "weight": "balanced"}},
        {"loss": {"use": "torch.nn:CrossEntropyLoss", "ignore_index": 255}},
        {"loss": nn.CrossEntropyLoss(ignore_index=255)},
        {"loss": lambda output, target: functional.cross_entropy(output, target, ignore_index=255)},
        {"task": {"use": "segmentation", "ignore_index": 255}},
    ],
)
def test_void_pixels_count_in_no_score_and_are_no_class(tables):
    run = pipetrain.train(echoing(*void_masks(), "cross_entropy", ["iou"]) | tables)
    assert list(scores_of(run)[["accuracy", "iou"]]) == [1, 1]
    assert task_of(run)["description"].startswith("segmentation, 3 classes")


def test_a_model_is_sized_without_the_void_label():
    def model(data: pipetrain.DataInfo):
        return nn.Conv2d(3, data.num_classes, 1)

    loss = {"use": "cross_entropy", "ignore_index": 255}
    run = pipetrain.train(echoing(*void_masks(), loss, model={"use": model}))
    assert len(weights(run)["main"]["bias"]) == 3


def test_counts_under_mse_are_a_regression():
    inputs, counts = torch.randn(20, 2), torch.arange(20) * 7
    run = pipetrain.train(echoing(inputs, counts, "mse", ["mae"], {"use": "mlp", "hidden": []}))
    assert task_of(run)["use"] == "regression"
    assert "accuracy" not in run.train
    predicted = pipetrain.load_model(run.folder)(inputs).detach()
    assert scores_of(run)["mae"] == pytest.approx(sk.mean_absolute_error(counts, predicted))


def test_a_list_of_inputs_fills_optional_arguments_too():
    class Net(nn.Linear):
        def forward(self, x, targets=None):
            return super().forward(x) + 100 * functional.one_hot(targets, 3)

    pipeline = echoing(torch.randn(9, 4), torch.arange(9) % 3, "cross_entropy", model=Net(4, 3))
    run = pipetrain.train(pipeline | {"loader": {"input": [0, 1], "target": 1}})
    assert scores_of(run)["accuracy"] == 1


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(("positive", "threshold"), [("ill", 0.8), ("well", 0.3), ("ILL", None)])
def test_the_positive_class_and_its_threshold(width, positive, threshold):
    inputs, targets = torch.randn(60, width), torch.randint(2, (60,))
    names = ["f1", "precision", "recall", "auroc", "average_precision"]
    pipeline = echoing(inputs, targets, "bce" if width == 1 else "cross_entropy", names)
    samples = TensorDataset(inputs, targets)
    pipeline["data"] = pipetrain.Data(samples, samples, classes=["ill", "well"])
    pipeline["task"] = {"positive": positive} | ({"threshold": threshold} if threshold else {})
    well = inputs[:, 0].sigmoid() if width == 1 else inputs.softmax(1)[:, 1]
    true, probability = (targets == 1, well) if positive == "well" else (targets == 0, 1 - well)
    predicted = probability > (threshold or 0.5)
    expected = [
        score(true, predicted) for score in (sk.f1_score, sk.precision_score, sk.recall_score)
    ]
    expected += [sk.roc_auc_score(true, probability), sk.average_precision_score(true, probability)]
    found = scores_of(pipetrain.train(pipeline))[[*names, "accuracy"]]
    assert list(found) == pytest.approx([*expected, sk.accuracy_score(true, predicted)])


@pytest.mark.parametrize(
    ("classes", "first_share", "positive", "message"),
    [
        (["+ve", "-ve"], 0.8, 0, '"+ve" as the positive one,'),
        (["fraud", "legit"], 0.2, 0, '"fraud" as the positive one (the rarer)'),
        (["ham", "spam"], 0.8, 1, '"spam" as the positive one (the rarer)'),
        (["No", "Yes"], 0.2, 1, '"Yes" as the positive one,'),
        (["TRUE", "false"], 0.8, 0, '"TRUE" as the positive one,'),
        (["cancer", "no cancer"], 0.8, 0, '"cancer" as the positive one,'),
        (["+", "-"], 0.8, 0, '"+" as the positive one,'),
        (["0.0", "1.0"], 0.2, 1, '"1.0" as the positive one,'),
    ],
)
def test_two_classes_are_scored_for_the_positive_class(classes, first_share, positive, message):
    inputs, targets = torch.randn(60, 2), (torch.arange(60) >= 60 * first_share).long()
    pipeline = echoing(inputs, targets, "cross_entropy", ["f1", "average_precision"])
    samples = TensorDataset(inputs, targets)
    run = pipetrain.train(pipeline | {"data": pipetrain.Data(samples, samples, classes=classes)})
    true, probability = targets == positive, inputs.softmax(1)[:, positive]
    expected = [sk.f1_score(true, probability > 0.5), sk.average_precision_score(true, probability)]
    assert list(scores_of(run)[["f1", "average_precision"]]) == pytest.approx(expected)
    assert message in task_of(run)["description"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"task": {"positive": "cat"}}, 'no class "cat"'),
        ({"task": {"threshold": 0.3}}, "needs two classes, and the data has 3"),
        (
            {"task": {"ignore_index": 2}, "loss": {"use": "cross_entropy", "ignore_index": 1}},
            "the loss ignores 1",
        ),
        ({"task": {"use": "regression"}, "metrics": {"f1": {"use": "f1"}}}, "needs classes"),
        ({"task": {"output": "x"}, "model": Echo(wrap="dict")}, "has no 'x'"),
    ],
)
def test_contradictory_options_are_refused(tables, message):
    pipeline = echoing(torch.randn(9, 3), torch.arange(9) % 3, "cross_entropy") | tables
    with pytest.raises(InputError, match=message):
        pipetrain.train(pipeline)


def test_guessing_the_task_changes_no_bit_of_training():
    def run(**tables):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        inputs = torch.randn(64, 4)
        pipeline = learning(inputs, inputs[:, :3].argmax(1), model, "cross_entropy", **tables)
        return pipetrain.train(pipeline | {"run": {"length": "2 epochs"}})

    def accuracy(output, target):
        return (output.argmax(1) == target).float().mean()

    without_task, with_task = run(task=pipetrain.Task(), metrics={"own": accuracy}), run()
    torch.testing.assert_close(weights(with_task), weights(without_task), rtol=0, atol=0)
    assert list(with_task.train["accuracy"]) == list(without_task.train["own"])
    assert_same_run(with_task, run(task={"use": "classification", "outputs": "logits"}))


def test_a_diverged_model_is_never_right():
    inputs, targets = torch.randn(8, 3), torch.zeros(8).long()
    pipeline = echoing(inputs, targets, "cross_entropy", ["f1", "top_k", "confusion_matrix"])
    pipeline["model"] = Echo(
        lambda output: output if torch.is_grad_enabled() else output * torch.nan
    )
    run = pipetrain.train(pipeline)
    assert list(scores_of(run)[["accuracy", "f1", "top_k"]]) == [0, 0, 0]
    assert not run.arrays["valid/confusion_matrix"].any()


def test_a_label_that_is_nan_counts_in_no_score():
    inputs, targets = torch.randn(40, 3), torch.randint(2, (40, 3)).float()
    targets[::4, 1] = torch.nan

    def loss(output, target):
        known = ~target.isnan()
        return functional.binary_cross_entropy_with_logits(output[known], target[known])

    right = ((inputs > 0) == targets)[~targets.isnan()].numpy().mean()
    run = pipetrain.train(echoing(inputs, targets, loss, ["accuracy"]))
    assert scores_of(run)["accuracy"] == pytest.approx(right)


@pytest.mark.parametrize("form", ["0 and 255", "floats"])
def test_masks_in_other_libraries_formats_are_scored(form):
    inputs = torch.randn(8, 1 if form == "0 and 255" else 3, 6, 6)
    classes = (inputs > 0).long() if form == "0 and 255" else inputs.argmax(1, keepdim=True)
    masks = (classes * 255).byte() if form == "0 and 255" else classes.float()
    inputs[:2] *= -1

    def overlap(output, target):
        if form == "0 and 255":
            return -(output.sigmoid() * target / 255).sum() / (output.sigmoid().sum() + 1)
        return -output.softmax(1).gather(1, target.long()).mean()

    crop = {"augment": [{"use": "vision.flip"}]}
    run = pipetrain.train(echoing(inputs, masks, overlap, loader=crop))
    assert (task_of(run)["use"], scores_of(run)["accuracy"]) == ("segmentation", 0.75)
