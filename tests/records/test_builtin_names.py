"""The readers of a record name built-in components in one module, and name only real ones."""

import ast
from pathlib import Path

import pytest

import pipetrain
from pipetrain.pipeline.catalogue import catalogue
from pipetrain.records import builtin_names as names

PACKAGE = Path(pipetrain.__file__).parent
NAMED = {
    "savers": [names.CHECKPOINT_SAVER],
    "schedules": [
        *(names.EARLY_STOP_SCHEDULE, names.EMA_SCHEDULE, names.FREEZE_SCHEDULE),
        *names.WARMUP_SCHEDULES,
    ],
    "optimizers": names.ADAPTIVE_OPTIMIZERS,
    "losses": names.LOG_LOSSES,
    "tasks": [names.MULTILABEL_TASK, *names.SINGLE_LABEL_TASKS, *names.REGRESSION_TASKS],
    "metrics": [*names.DEFAULT_METRICS, *names.HIGHER_IS_BETTER],
}
# A kind of event and one of finding, two options of `ema`, a `DataInfo.task`, and a column.
OTHER_MEANINGS = {"checkpoint", "plateau", "warmup", "decay", "regression", "tokens"}


def built_ins(*stages):
    components = catalogue("core", {}).components
    return {component.name for component in components if component.stage in stages}


@pytest.mark.parametrize("stage", NAMED)
def test_each_name_is_that_of_a_built_in(stage):
    assert set(NAMED[stage]) <= built_ins(stage)


def test_no_other_reader_names_a_built_in():
    # Metrics are left out, since their names are also those of columns and of `--json` values.
    forbidden = built_ins(*NAMED.keys() - {"metrics"}) - built_ins("metrics") - OTHER_MEANINGS
    assert {"ema", "cross_entropy", "segmentation"} <= forbidden
    mentions = [
        (path.name, node.value)
        for folder in ("analysis", "dashboard", "records")
        for path in (PACKAGE / folder).rglob("*.py")
        if path.name != "builtin_names.py"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in forbidden
    ]
    assert mentions == []
