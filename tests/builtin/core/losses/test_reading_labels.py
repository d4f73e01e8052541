"""The built-in losses read and ignore labels as the task does, going by all the targets."""

import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from sklearn import metrics as sk
from task_kit import Echo, echoing, scores_of, seeded  # noqa: F401
from torch.nn import functional
from torch.utils.data import IterableDataset

import pipetrain
from pipetrain import InputError

IN_ORDER = {"batch_size": 4, "shuffle": False}


class Stream(IterableDataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        return zip(*self.tensors, strict=True)


def stored(form, shape):
    """Logits, the stored targets, the same as zeros and ones, and a mask of those that count."""
    logits, truth = torch.randn(shape), (torch.rand(shape) < 0.4).float()
    truth[:4] = 0
    counted = torch.ones(shape, dtype=torch.bool)
    if form in ("signed", "white"):
        given = (2 * truth - 1).long() if form == "signed" else (255 * truth).byte()
        return logits, given, truth, counted
    counted[4:] = torch.rand(shape)[4:] > 0.3  # The first batch has no such label.
    return logits, truth.where(counted, form), truth, counted


@pytest.mark.parametrize("source", ["tensors", "items", "stream"])
@pytest.mark.parametrize(
    ("form", "shape"),
    [
        ("signed", (24, 1)),
        ("signed", (24, 3)),
        (-1, (24, 1)),
        (-1, (24, 3)),
        (torch.nan, (24, 3)),
        ("white", (12, 1, 4, 4)),
        (255, (12, 1, 4, 4)),
    ],
)
def test_bce_equals_torchs_on_the_decoded_labels(form, shape, source):
    logits, given, truth, counted = stored(form, shape)
    pipeline = echoing(logits, given, "bce", ["accuracy"], loader=IN_ORDER)
    if source != "tensors":
        samples = (
            Stream(logits, given) if source == "stream" else list(zip(logits, given, strict=True))
        )
        pipeline["data"] = {"train": samples, "valid": samples}
    loss = functional.binary_cross_entropy_with_logits(logits[counted], truth[counted])
    expected = [loss.item(), sk.accuracy_score(truth[counted], logits[counted] > 0)]
    found = scores_of(pipetrain.train(pipeline))[["loss", "accuracy"]]
    assert list(found) == pytest.approx(expected)


@pytest.mark.parametrize("form", ["signed", "white", 255, -1, torch.nan])
def test_dice_reads_masks_as_the_task_does(form):
    logits, given, truth, counted = stored(form, (12, 1, 4, 4))
    shares, truth = logits.sigmoid() * counted, truth * counted
    both = (shares + truth).sum((1, 2, 3)) + 1
    expected = 1 - (2 * (shares * truth).sum((1, 2, 3)) + 1) / both
    run = pipetrain.train(echoing(logits, given, "dice", loader=IN_ORDER))
    assert scores_of(run)["loss"] == pytest.approx(expected.mean().item())


def test_mse_leaves_out_ignored_labels():
    scores, given, truth, counted = stored(-1, (24, 3))
    run = pipetrain.train(echoing(scores, given, "mse", ["f1"], loader=IN_ORDER))
    assert scores_of(run)["loss"] == pytest.approx((scores - truth)[counted].square().mean().item())


@pytest.mark.parametrize(("labels", "decoded"), [((-1, 1), (0, 1)), ((0, 1, -1), (0, 1, -100))])
def test_cross_entropy_takes_minus_one_for_a_class_or_for_no_label(labels, decoded):
    logits, (given, truth) = (
        torch.randn(24, 2),
        torch.tensor([labels, decoded]).repeat(1, 12)[:, :24],
    )
    data = {split: list(zip(logits, given, strict=True)) for split in ("train", "valid")}
    found = scores_of(pipetrain.train(echoing(logits, given, "cross_entropy") | {"data": data}))
    right = sk.accuracy_score(truth[truth >= 0], logits.argmax(1)[truth >= 0])
    expected = [functional.cross_entropy(logits, truth).item(), right]
    assert list(found[["loss", "accuracy"]]) == pytest.approx(expected)


@pytest.mark.parametrize("classes", [2, 4])
def test_cross_entropy_takes_255_for_white_or_for_void_pixels(classes):
    def model(data: pipetrain.DataInfo):
        assert data.num_classes == classes
        return Echo()

    logits, truth = torch.randn(12, classes, 5, 5), torch.randint(classes, (12, 5, 5))
    if classes > 2:
        truth[8:, 0] = -100
    given = truth * 255 if classes == 2 else truth.where(truth >= 0, 255)
    pipeline = echoing(logits, given.byte(), "cross_entropy", model={"use": model}, loader=IN_ORDER)
    right = sk.accuracy_score(truth[truth >= 0], logits.argmax(1)[truth >= 0])
    found = scores_of(pipetrain.train(pipeline))[["loss", "accuracy"]]
    assert list(found) == pytest.approx([functional.cross_entropy(logits, truth).item(), right])


def test_the_mse_metric_of_two_classes_is_the_brier_score():
    logits, given, truth, _ = stored("signed", (24, 1))
    brier = sk.brier_score_loss(truth[:, 0], logits[:, 0].sigmoid())
    assert scores_of(pipetrain.train(echoing(logits, given, "bce", ["mse"])))[
        "mse"
    ] == pytest.approx(brier)


def test_mixup_blends_the_classes_and_not_their_labels():
    logits, given, truth, _ = stored("signed", (24, 1))
    loader = {"batch_size": 8, "augment": [{"use": "vision.mixup"}]}
    signed, plain = (
        pipetrain.train(echoing(logits, targets, "bce", loader=loader)).train["loss"]
        for targets in (given, truth.long())
    )
    assert list(signed) == pytest.approx(list(plain))


@pytest.mark.parametrize(("early", "late"), [((-1, 1), 0), ((1,), -1), ((0, 1), 2)])
def test_a_late_label_that_contradicts_a_streams_start_stops_the_run(early, late):
    targets = torch.tensor(early).repeat(600)[:600]
    targets[-1] = late
    pipeline = echoing(torch.randn(600, 1), targets, "bce", loader={"batch_size": 100})
    pipeline["data"] = {"train": Stream(torch.randn(600, 1), targets)}
    with pytest.raises(InputError, match=rf"the target {late}, .*task\.ignore_index"):
        pipetrain.train(pipeline)
    run = pipetrain.train(pipeline | {"task": {"ignore_index": late}})
    assert len(run.train) == 6
