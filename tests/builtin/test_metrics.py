import numpy as np
import pytest
import torch
from builtin.fake_run import class_data
from torch import tensor

from pipetrain import DataInfo, InputError
from pipetrain.builtin.core import metrics

SCORES = tensor([[3.0, 2, 1], [1, 3, 2], [2, 1, 3], [3, 2, 1]])


def test_accuracy_is_over_samples_not_classes():
    always_zero = tensor([[1.0, 0]]).expand(100, 2)
    assert metrics.accuracy()(always_zero, tensor([0] * 90 + [1] * 10)) == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("metric", "output", "target", "hits", "counts"),
    [
        (metrics.accuracy(), SCORES, tensor([0, 2, -100, 2]), [1, 0, 0, 0], [1, 1, 0, 1]),
        (metrics.accuracy(ignore_index=0), SCORES[:2], tensor([0, 1]), [0, 1], [0, 1]),
        (metrics.top_k(k=2), SCORES, tensor([0, 2, 1, 2]), [1, 1, 0, 0], [1] * 4),
        (metrics.top_k(), SCORES, tensor([2, 0, 1, 2]), [1] * 4, [1] * 4),
        (metrics.accuracy(), SCORES[:2], tensor([[0.6, 0.4, 0]] * 2), [1, 0], [1, 1]),
        (metrics.accuracy(), tensor([[0.1], [-2], [3]]), tensor([1, 0, 0]), [1, 1, 0], [1] * 3),
        (metrics.accuracy(), tensor([0.1, -2]), tensor([1.0, 1.0]), [1, 0], [1, 1]),
        (metrics.accuracy(), tensor([[1.0, -1, 1]]), tensor([[1, 0, 0]]), [2], [3]),
        (metrics.accuracy(), SCORES.T[None], tensor([[0, 1, -1, 1]]), [2], [3]),
    ],
    ids=["negative", "ignored", "k", "big k", "soft", "logit", "flat", "labels", "sequence"],
)
def test_accuracy_tallies_each_sample(metric, output, target, hits, counts):
    assert [each.tolist() for each in metric.tally(output, target)] == [hits, counts]


def test_errors_are_means_in_the_targets_own_units():
    class InTens:
        def restore(self, output):
            return output * 10 + 5

    output, target = tensor([[1.0], [2.0]]), tensor([2.0, 5.0])
    assert metrics.mae(DataInfo())(output, target) == 2
    assert metrics.mse(DataInfo())(output.expand(2, 3), target[:, None].expand(2, 3)) == 5
    assert metrics.mae(DataInfo(preprocess=InTens()))(output, target) == 20


def over_a_pass(metric, output, target):
    for scores, wanted in zip(output.split(1), target.split(1), strict=True):
        metric.update(scores, wanted)
    return metric.compute().numpy()


def test_class_scores_over_a_pass_equal_those_of_its_confusion_matrix():
    torch.manual_seed(0)
    output, target = torch.randn(60, 3), torch.randint(3, (60,))
    counts = np.zeros((3, 3))
    np.add.at(counts, (target.numpy(), output.argmax(1).numpy()), 1)
    precision, recall = counts.diagonal() / counts.sum(0), counts.diagonal() / counts.sum(1)
    expected = {
        metrics.confusion_matrix: counts,
        metrics.precision: precision.mean(),
        metrics.recall: recall.mean(),
        metrics.f1: (2 * precision * recall / (precision + recall)).mean(),
    }
    for factory, value in expected.items():
        assert over_a_pass(factory(class_data()), output, target) == pytest.approx(value)


def test_auroc_of_one_logit_is_the_share_of_pairs_in_order_whatever_the_batches():
    torch.manual_seed(0)
    logits, target = torch.randn(40), torch.randint(2, (40,))
    in_order = (logits[target == 1, None] > logits[target == 0]).float().mean()
    found = over_a_pass(metrics.auroc(class_data(counts=(1, 1))), logits, target)
    assert found == pytest.approx(in_order.item())


def test_each_metric_knows_its_direction():
    higher = [metrics.accuracy(), metrics.f1(class_data()), metrics.auroc(class_data())]
    assert all(metric.higher_is_better for metric in higher)
    assert metrics.mae(DataInfo()).higher_is_better is False


def test_class_scores_need_classes():
    with pytest.raises(InputError, match="classes"):
        metrics.f1(DataInfo(task="regression"))
