"""New rows are read as the training rows were, and nothing is lost from either."""

import csv
import math

import pytest
from typer.testing import CliRunner

import pipetrain
from pipetrain import Batch, InputError
from pipetrain.api.reading import reading_as
from pipetrain.builtin.core.data.synthetic import NumericColumns
from pipetrain.builtin.core.data.table import table
from pipetrain.builtin.core.data.table.preprocess import TablePreprocess
from pipetrain.builtin.core.data.table.storage import join_float64
from pipetrain.cli import app

GERMAN = "area\trooms\ty\n1.000\t2\tp\n1.025,5\t2,5\tq\n"
VERSION_1 = {"reading_version": 1}


@pytest.fixture
def write(tmp_path):
    def write(text, name="t.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.fixture
def trained(write):
    """Fits a table, and gives a function from new CSV text to each row's first value or problem."""

    def trained(text, **options):
        data = table(path=write(text), target="y", **options)
        data.preprocess.fit([Batch(*data.train.tensors, 0)])
        preprocess = TablePreprocess()
        preprocess.load_state_dict(data.preprocess.state_dict())

        def read(new, **stated):
            ((names, stored, reasons, _),) = preprocess.read(write(new, "new.csv"), **stated)
            assert names == [str(number + 1) for number in range(len(stored))]
            values = join_float64(stored[:, 0]).tolist()
            return [reason or value for reason, value in zip(reasons, values, strict=True)]

        return read

    return trained


def test_the_decimal_separator_is_kept_with_the_run(trained):
    read = trained(GERMAN)
    assert read("area\trooms\n1.500\t2\n") == [1500]
    assert read("area\trooms\n1.500\t2\n1,500\t2,5\n") == [1500, 1.5]
    assert read("area;rooms\n1.500;2\n") == [1500]
    assert read("area\trooms\n1.500\t2\n", decimal=".") == [1.5]


def test_a_lone_column_keeps_the_training_files_separator(trained):
    assert trained("area;y\n1,5;p\n2.500;q\n")("area\n2.500\n2,5\n") == [2500, 2.5]


def test_a_file_in_another_convention_is_never_misread_in_silence(trained, caplog):
    read = trained(GERMAN)
    new = "area,rooms\n12.5,2\n1.125,2\n1.125,2.5\n"
    with reading_as({"reading_version": 2}):
        assert read(new)[::2] == [12.5, 1.125]
    assert read(new, decimal=".") == [12.5, 1.125, 1.125]
    clear, ambiguous, contradicted = read(new)
    assert clear == 12.5
    assert "may have decimals or thousands" in contradicted
    assert ambiguous.startswith("row 3, column \"area\": '1.125' may have decimals or thousands")
    beside, alone = read("area\trooms\n1.125\t2.5\n1.125\t2\n")
    assert "may have decimals or thousands" in beside
    assert alone == 1125
    assert '\'1.125\' in row 3, column "area", is read with ","' in caplog.text


def test_each_row_has_its_values_or_its_reason(trained):
    read = trained("a,day,y\n$1,2024-01-01,p\n$2,2024-01-02,q\n")
    lines = {
        "1,5,2024-01-01": "row 2: 3 cells under 2 headings",
        "1,2024-01-01": 1,
        ",": "row 4: every cell is empty",
        "€3,2024-01-01": "row 5, column \"a\": '€3' is not a number",
        '"4,2024-01-01': "row 6: a cell opens a quote",
        "$5,01/02/2024": 'row 7, column "day"',
        "1e38,2024-01-01": 'row 8, column "a": 1e+38 is beyond',
        "6,today": "row 9, column \"day\": 'today' is not a date",
        "$7,": 7,
    }
    found = read("\n".join(["a,day", *lines]))
    for answer, expected in zip(found, lines.values(), strict=True):
        assert answer.startswith(expected) if isinstance(expected, str) else answer == expected


def test_a_gap_in_a_new_row_of_random_table_affects_only_that_row(write):
    ((names, values, problems, _),) = NumericColumns(["a", "b"]).read(write("a,b\n1,\n,\n3,4\n"))
    assert (names, values[2].tolist()) == (["1", "2", "3"], [3, 4])
    assert problems == [
        'row 2, column "b": the model needs a finite number here',
        "row 3: every cell is empty",
        None,
    ]


def test_a_percentage_that_lost_its_sign_is_not_taken_for_a_hundred_times_more(trained):
    *values, reason = trained("a,y\n10%,p\n20%,q\n")("a\n25%\n0.25\n25\n")
    assert values == [0.25, 0.25]
    assert "has no %" in reason


def test_validation_rows_take_the_training_files_decimal_separator_unless_they_show_their_own(
    write,
):
    def area(text):
        data = table(path=write(GERMAN), target="y", valid=write(text, "v.tsv"))
        return join_float64(data.valid.tensors[0][0, 0]).item()

    assert area("area\trooms\ty\n1.500\t2\tp\n") == 1500
    assert area("area\trooms\ty\n1.500\t2.5\tp\n") == 1.5
    with reading_as(VERSION_1):
        assert area("area\trooms\ty\n1.500\t2\tp\n") == 1.5


def test_a_stored_run_takes_the_decimal_separator_from_the_new_file_and_says_when_it_guesses(
    trained, caplog
):
    with reading_as(VERSION_1):
        read = trained(GERMAN)
        assert read("area\trooms\n1.500\t2\n1.525\t2,5\n") == [1500, 1525]
        assert not caplog.text
        assert read("area\trooms\n1.500\t2\n") == [1.5]
    assert "as no cell shows which is meant" in caplog.text


@pytest.mark.parametrize(
    "labels", [["007", "07", "7", "010"], ["9007199254740992", "9007199254740993"]]
)
def test_labels_keep_their_spelling(write, labels):
    path = write("x,y\n" + "".join(f"1,{label}\n" for label in [*labels * 2, "NA"]))
    data = table(path=path, target="y", test=write(f"y,x\n{labels[1]},1\nNA,1\n", "test.csv"))
    assert data.classes == labels
    assert data.train.tensors[1].tolist() == [*range(len(labels))] * 2
    assert data.test.tensors[1].tolist() == [1]
    assert table(path=write("x,y\n1,01\n2,02\n"), target="y", task="regression").classes is None


def test_a_stored_run_keeps_its_classes_and_inputs(write):
    path = write("patient_id,zip,y\n" + "1,01234,007\n2,20000,010\n" * 2)
    data = table(path=path, target="y")
    assert data.preprocess.state_dict()["columns"] == {"zip": "number"}
    assert "patient_id (an identifier that repeats" in "".join(data.notes)
    assert "though written like codes: zip." in "".join(data.notes)
    with reading_as(VERSION_1):
        data = table(path=path, target="y")
    assert data.classes == ["7", "10"]
    assert list(data.preprocess.state_dict()["columns"]) == ["patient_id", "zip"]


def test_stray_quotes_lose_no_rows_but_a_stored_run_keeps_its_samples(write):
    text = 'y,name,v\nhat,"Big one,1.5\ncap,b,2.5\nhat,c 24",3.5\ncap,d,4.5\n'
    assert len(table(path=write(text.replace(",", "\t")), target="y").train) == 4
    with pytest.raises(InputError, match="row 2: a quote opens here and closes in a later row"):
        table(path=write(text), target="y")
    with reading_as(VERSION_1):
        assert len(table(path=write(text), target="y").train) == 2


def test_predict_writes_one_row_for_a_name_with_a_carriage_return(write, tmp_path):
    path = write('id,x,y\n"a\rb",1,007\nc,2,010\n')
    pipeline = {
        "run": {"length": "1 step"},
        "data": {"use": "table", "path": str(path), "target": "y", "name_column": "id"},
        "model": {"use": "mlp", "hidden": []},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd", "lr": 0.1},
    }
    run, out = pipetrain.train(pipeline, out=tmp_path / "run"), tmp_path / "p.csv"
    arguments = ["predict", str(run.folder), str(path), "--out", str(out)]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    with out.open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["a\rb", "c"]
    assert math.isclose(float(rows[0]["p_007"]) + float(rows[0]["p_010"]), 1, abs_tol=1e-5)
