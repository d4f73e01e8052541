"""One HTML page about some runs, which needs no other file and no network."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2
from plotly.offline import get_plotlyjs

from pipetrain.analysis import wording
from pipetrain.analysis.options import option_text, options, telling
from pipetrain.analysis.overview import metric_names, overviews
from pipetrain.analysis.report import charts
from pipetrain.analysis.report.images import saved_images
from pipetrain.stats.run import Run, path_of, record_of

_IMAGE_BYTES = 1_500_000
_MOST_EVENTS = 100


def render(runs: Sequence[Run]) -> str:
    summaries, records = overviews(runs), [record_of(run) for run in runs]
    named = {summary.name: record for summary, record in zip(summaries, records, strict=True)}
    curves, left_out = charts.curve_charts(named)
    sections = {
        **curves,
        "Where the time went": [charts.time_chart(summaries)],
        "Confusion": charts.confusion_charts(named),
    }
    details = [
        {
            "overview": summary,
            "facts": summary.facts(),
            "pipeline": run.attributes.get("pipeline", ""),
            "attributes": {
                key: value for key, value in run.attributes.items() if key != "pipeline"
            },
            "events": [event for event in record.events if event["kind"] != "checkpoint"],
            "images": saved_images(path_of(run) / "images", _IMAGE_BYTES // len(runs)),
        }
        for run, summary, record in zip(runs, summaries, records, strict=True)
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": wording.number, "option": option_text}
    template = environment.from_string((files(__name__) / "page.html").read_text("utf-8"))
    return template.render(
        runs=details,
        metrics=metric_names(summaries),
        options=telling([options(run) for run in runs]),
        sections=sections,
        columns_left_out=left_out,
        most_events=_MOST_EVENTS,
        plotly=get_plotlyjs(),
    )
