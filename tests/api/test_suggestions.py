import pytest

from pipetrain.api.errors import suggest

KNOWN = ["lr", "weight_decay", "vision.random_crop"]


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("LR", "lr"),
        ("learning_rate", "lr"),
        ("wd", "weight_decay"),
        ("weigth_decay", "weight_decay"),
        ("random_crop", "vision.random_crop"),
    ],
)
def test_a_near_miss_gets_the_name_that_was_meant(word, meant):
    assert suggest(word, KNOWN) == f'did you mean "{meant}"?'


def test_anything_else_gets_the_choices():
    assert suggest("xyz", KNOWN) == "choose from lr, vision.random_crop, weight_decay"
