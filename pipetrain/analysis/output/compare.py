"""What `compare` prints."""

from collections.abc import Sequence

from pipetrain.analysis.comparison.differences import Comparison
from pipetrain.analysis.formatting import number
from pipetrain.analysis.output.terminal import format_table, paragraph
from pipetrain.analysis.run.options import option_text


def comparison_text(result: Comparison) -> str:
    rows: list[Sequence[str]] = [["", *result.runs]]
    same = []
    for title, differences in (
        ("options", result.options),
        ("versions", result.versions),
        ("data", result.data),
    ):
        if differences:
            rows += [[key, *map(option_text, values)] for key, values in differences.items()]
            rows.append([])
        else:
            same.append(title)
    rows.append(["weights", *map(str, result.weights)])
    for name in result.metrics:
        if any(name in weights.metrics for weights in result.weights):
            rows.append([name, *(number(weights.metrics.get(name)) for weights in result.weights)])
    sentences = [f"No difference in: {', '.join(same)}."] if same else []
    sentences += [fork.sentence() for fork in result.forks]
    sentences += [difference.sentence(result.runs[0]) for difference in result.partings]
    return "\n".join([format_table(rows), "", *map(paragraph, [*sentences, *result.notes])])
