"""Seeded files from Python's csv module: valid ones are read, and stray quotes lose no row."""

import csv
import io
import random

import pytest

from pipetrain import Batch, InputError, read_table
from pipetrain.api.reading import reading_as
from pipetrain.builtin.core.data.table import table

PLAIN = [["1", "20", "-3"], ["1.5", "2.25"], ["red", "blue"], ["2024-02-01", "2023-12-31"]]
PROSE = [
    ["Feb 1, 2024", "Mar 12, 2023"],
    ["Smith, J", "Lee, Ann", "Bo"],
    ['24" wide', 'say "hi"', "ok"],
    ["12 High St, Leeds", "3 Rue A, 75001", "PO Box 4"],
    ["good, really", "no; never", "fine"],
]
LIKE_ROWS = [["1,5", "2,25"], ["1,2", "3,4,5", "7"], ["p\tq", "r;4"]]
SEEDS = range(150)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return read_table(tmp_path / "t.csv", {"a": "verbatim"}, others="verbatim", **options)

    return read


def written(rows, separator, quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO(newline="")
    header = list("abcd")[: len(rows[0])]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([header, *rows])
    return text.getvalue()


def valid_file(rng, families):
    """The text and the rows of a file in which a fifth of the cells have a line break."""

    def cell(family):
        first, second = rng.choice(family), rng.choice(family)
        return rng.choice([first] * 12 + [f"{first}\n", f"\n{first}", f"{first}\n{second}"])

    columns = rng.choices(families, k=rng.randint(2, 4))
    rows = [[cell(family) for family in columns] for _ in range(rng.randint(1, 8))]
    return written(rows, rng.choice(",,;\t"), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])), rows


def file_with_stray_quotes(rng):
    """The text and the rows of a file with two quotes that seem to enclose several rows."""
    columns = rng.choices(PLAIN, k=rng.randint(2, 4))
    rows = [[rng.choice(family) for family in columns] for _ in range(rng.randint(6, 12))]
    position = rng.randrange(len(columns))
    opening, closing = sorted(rng.sample(range(len(rows)), 2))
    rows[opening][position], rows[closing][position] = "<Big one", "24>"
    if rng.random() < 0.5:
        rows[opening][position - 1] = "Smith, J" if position else rows[opening][-1]
    text = written(rows, rng.choice(",;"))
    quotes = str.maketrans("<>", '""')
    return text.translate(quotes), [[cell.translate(quotes) for cell in row] for row in rows]


def test_a_valid_file_of_prose_is_read(read):
    for seed in SEEDS:
        text, rows = valid_file(random.Random(seed), PLAIN + PROSE)
        assert read(text).to_numpy().tolist() == rows, text


def test_a_valid_file_whose_cells_look_like_rows_is_read_or_names_the_key(read):
    refused = []
    for seed in SEEDS:
        text, rows = valid_file(random.Random(seed), LIKE_ROWS)
        assert read(text, multiline=True).to_numpy().tolist() == rows, text
        try:
            found = read(text)
        except InputError as error:
            refused.append(error.option)
        else:
            assert found.to_numpy().tolist() == rows or "`multiline`" in found.attrs["notes"][0]
    assert set(refused) == {"multiline"}
    assert len(refused) < len(SEEDS) / 10


def test_stray_quotes_never_swallow_rows_in_silence(read):
    pointed_out = 0
    for seed in SEEDS:
        text, rows = file_with_stray_quotes(random.Random(seed))
        assert read(text, multiline=False).to_numpy().tolist() == rows, text
        try:
            message = read(text).attrs["notes"][0]
            pointed_out += 1
        except InputError as error:
            message = str(error)
        assert "multiline" in message
    assert pointed_out < len(SEEDS) / 20


@pytest.mark.parametrize("cell", ["Feb 1, 2024\n", "Feb 1, 2024\nMar 2, 2024", "2,5\n"])
def test_a_comma_on_each_line_does_not_make_rows(read, cell):
    assert read(written([[cell, "1,5"]], ",")).to_numpy().tolist() == [[cell, "1,5"]]


def test_lines_between_tabs_that_may_be_rows_stop_a_new_run_and_stay_rows_in_a_stored_one(read):
    text = written([["one\ttwo\nthree", "four"]], "\t")
    with pytest.raises(InputError, match="multiline = true"):
        read(text)
    with reading_as({"reading_version": 2}):
        assert read(text).to_numpy().tolist() == [['"one', "two"], ['three"', "four"]]


def test_the_run_keeps_the_key_for_new_rows_and_predict_may_change_it(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text('name,v,y\n"a,1,p\nb",2,q\nc,3,p\nd,4,q\n')
    data = table(path=path, target="y", columns=["v"], multiline=True)
    assert len(data.train) == 3
    data.preprocess.fit([Batch(*data.train.tensors, 0)])
    for stated, count in (({}, 3), ({"multiline": False}, 4)):
        (rows,) = data.preprocess.read(path, **stated)
        assert len(rows[0]) == count
