import math

import pytest

from pipetrain import Monitor


def test_a_monitor_reads_its_own_split_alone():
    assert Monitor("loss").read("valid", {"loss": 0.5}) == 0.5
    assert Monitor("loss").read("train", {"loss": 0.5}) is None
    assert Monitor("min train.loss").read("train", {"loss": 0.5}) == 0.5


@pytest.mark.parametrize(
    ("text", "value", "best", "by", "improves"),
    [
        ("max score", 2, 1, 0, True),
        ("min score", 2, 1, 0, False),
        ("min score", 1, 1, 0, False),
        ("min score", 0.9, 1, 0.2, False),
        ("min score", 9, None, 0, True),
        ("min score", math.nan, None, 0, False),
        ("max score", math.inf, 1, 0, False),
    ],
)
def test_improvement_follows_the_direction(text, value, best, by, improves):
    assert Monitor(text).improves(value, best, by) is improves


def test_the_test_split_cannot_be_monitored():
    with pytest.raises(ValueError, match="names no metric"):
        Monitor("test.loss")
