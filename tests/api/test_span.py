import pytest

from pipetrain import Span


@pytest.mark.parametrize(
    ("text", "count", "unit"),
    [
        ("200 steps", 200, "steps"),
        ("1 Iteration", 1, "steps"),
        (" 3  BATCHES ", 3, "steps"),
        ("0.5 epoch", 0.5, "epochs"),
        ("1e6 samples", 1_000_000, "samples"),
        ("10 minutes", 600, "seconds"),
        ("2h", 7200, "seconds"),
    ],
)
def test_a_span_reads_in_any_spelling(text, count, unit):
    span = Span(text)
    assert (span.count, span.unit, span.never) == (count, unit, False)
    assert Span(str(span)) == span


def test_never_is_endless():
    assert Span("Never").never


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5", "a number and a unit"),
        ("-1 steps", "a number and a unit"),
        ("5 epocs", 'did you mean "epochs"'),
        ("1,5 epochs", "ambiguous"),
        ("0 steps", "more than zero"),
        ("1e999 steps", "finite"),
        ("1.5 steps", "whole number"),
    ],
)
def test_a_bad_span_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        Span(text)
