"""What must hold for any file, tried on seeded random ones."""

import csv
import io
import itertools
import random
from collections import Counter

import pandas as pd
import pytest

from pipetrain import InputError, read_table
from pipetrain.tables import fast_path

FAMILIES = [
    ["1", "20", "-3", "+4", "007", "0", "-0", "12345678901234567"],
    ["1.5", ".5", "2.", "-1e3", "1.25E-2", "3", "0.1", "1.234"],
    ["1.234", "2.500", "12", "999.999"],
    ["1,5", "2.500", "1.234,5", "1,234", "7", "1 234.567"],
    ["$1", "$2.5", "(3)", "4-", "5%", "€6"],
    ["2024-02-01", "1999-12-31 23:59", "2024-02-29T01:02:03.5", "2001-01-01 00:00:00"],
    ["red", "Red", "dark  blue", "é", "e\u0301", "TRUE", "<1h", "東京", "a%", "a"],
    ["red", "3rd", "4", "5 kg", "6 kg", "7 kg", "Feb 1, 2024", "NA"],
    ["Mar 2024", "Q1 2024", "2024-03", "Mon, 1 Feb 2024", "31/12/2012 1:05 PM", "01/02/2012"],
    ["PT1H", "P1DT2S", "1:30", "0:01:30", "1:23.4", "2 days", "5m"],
]
ODD = [
    *("", " ", "NA", "nan", "inf", "1e999", "0x1F", "1_0", " 5 ", "\uff14", "\x1f", "\x00", "-"),
    *("2024-02-30", "2024-01-01T00:00:00+02:00", "2024-01-01 24:00", "9999-12-31", "01/02/2024"),
    *("2024-01-01T00:00:00.123456789", "today", "Total", "a", "\ufeffa", 'x"y', "x\ny", "x,y;z\t"),
]
NAMES = ["a", "b", "c"]


def random_cells(rng, family, count, odd):
    return [rng.choice(ODD if rng.random() < odd else family) for _ in range(count)]


def written(rows, separator, ending="\n", quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(rows)
    return text.getvalue()


def random_file(rng):
    """A mostly valid file, with now and then an odd cell, an odd line or a stray character."""
    names, count, odd = NAMES[: rng.randint(1, 3)], rng.randint(1, 6), rng.choice([0, 0, 0.15])
    columns = [random_cells(rng, rng.choice(FAMILIES), count, odd) for _ in names]
    rows = [names, *zip(*columns, strict=True)]
    if rng.random() < 0.25:
        extra = [[], [" "] * len(names), names, ["Title"], ["Total", "1", "2"][: len(names)]]
        rows.insert(rng.randint(0, len(rows)), rng.choice(extra))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    text = written(rows, rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"]), quoting)
    if rng.random() < 0.2:
        offset = rng.randint(0, len(text))
        text = text[:offset] + rng.choice('" ,\n\r\ufeff') + text[offset:]
    kinds = ["auto"] * 8 + ["number", "date", "category", "text"]
    options = {"decimal": ",", "missing": ["1", "red"], "date_format": "%d/%m/%Y"}
    return (
        text,
        {name: rng.choice(kinds) for name in names},
        {name: value for name, value in options.items() if rng.random() < 0.1},
    )


def outcome(path, kinds, **options):
    try:
        table = read_table(path, kinds, **options)
    except InputError as error:
        return str(error), error.option
    dtypes = [(str(dtype), list(getattr(dtype, "categories", ()))) for dtype in table.dtypes]
    return repr(table.to_dict()), dtypes, str(table.index.dtype), table.attrs


def test_pyarrow_gives_the_results_and_errors_of_the_general_rules(tmp_path, monkeypatch):
    shortcuts, taken = ["columns", "numbers", "dates", "mostly_words", "lacks_points"], Counter()

    def counting(name, shortcut):
        def counted(*arguments):
            result = shortcut(*arguments)
            taken[name] += result is not None and result is not False
            return result

        return counted

    for name in shortcuts:
        monkeypatch.setattr(fast_path, name, counting(name, getattr(fast_path, name)))
    path, rng = tmp_path / "t.csv", random.Random(0)
    for _ in range(200):
        text, kinds, options = random_file(rng)
        options["by_row"] = rng.random() < 0.3
        path.write_bytes(text.encode())
        quick = outcome(path, kinds, **options)
        with monkeypatch.context() as patch:
            for name in shortcuts:
                patch.setattr(fast_path, name, lambda *_: None)
            assert quick == outcome(path, kinds, **options), text
    assert all(taken[name] >= 10 for name in shortcuts), taken


def test_pyarrow_parses_numbers_as_python_does():
    for characters in itertools.product(["", *"1+-.ex"], repeat=4):
        cell = "".join(characters)
        if (values := fast_path.numbers(pd.Series([cell], dtype="str"))) is not None:
            assert values.item() == float(cell)


@pytest.mark.parametrize("seed", range(12))
def test_a_new_rows_values_do_not_depend_on_the_other_rows(tmp_path, seed):
    path, rng = tmp_path / "t.csv", random.Random(seed)
    kinds = {"a": "number", "b": "number", "c": "date", "d": "category"}
    first = rng.choice([["1.5", "2"], ["1,5", "2"], ["1", "2"], ["$1", "2.5%"], ["1.5", "2,5"]])
    path.write_text(written([kinds, [*first, "2024-01-01", "red"]], rng.choice(",;\t")))
    like, separator = read_table(path, kinds).attrs["form"], rng.choice(",;\t")

    def answers(rows):
        path.write_bytes(
            written([["k", *kinds], *(["k", *row] for row in rows)], separator).encode()
        )
        table = read_table(path, kinds, like=like, by_row=True)
        problems = table.attrs["problems"]
        return [
            problems[row].removeprefix(f"row {row}") if row in problems else repr(values)
            for row, *values in table.itertuples()
        ]

    numbers = [cell for family in FAMILIES[1:5] for cell in family]
    families = [numbers, numbers, FAMILIES[5], FAMILIES[6]]
    rows = list(zip(*(random_cells(rng, family, 8, 0.1) for family in families), strict=True))
    assert answers(rows) == [answer for row in rows for answer in answers([row])]
