"""`escape_formula` escapes what a spreadsheet would run, and nothing else."""

import pytest

from pipetrain.toolkit import escape_formula


@pytest.mark.parametrize(
    "text", ["+", "-", "++", "+/-", "=", "-1", "+2.5e-3", "-5%", "a=b", "'a", "+ve", "- très peu"]
)
def test_signs_numbers_and_signed_words_are_not_escaped(text):
    assert escape_formula(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "=x",
        "=1",
        "-1+1",
        "+A1",
        "@SUM(A1)",
        "\t=1",
        "-\n=1",
        "'=x",
        "@ve",
        "-f()",
        "-a+b",
        "+cmd|x",
        "-s!a",
        "+A:A",
        "-$A",
        "-ve\n",
        "'-ve",
    ],
)
def test_anything_else_that_starts_like_a_formula_is_escaped(text):
    assert escape_formula(text) == f"'{text}"
