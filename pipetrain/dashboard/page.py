"""The one page of the dashboard and the report, put together from the files in `web/`."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from pipetrain.analysis.formatting import json_safe

# In dependency order.
_SCRIPTS = ("dom", "view", "source", "charts", "tags", "runs", "sweep", "errors", "run", "main")
_NONE = "'none'"


def page(title: str, saved: dict[str, Any] | None = None) -> str:
    """The HTML. With `saved` responses it is a report, which needs no server."""
    script = "\n".join(['"use strict";', *(_web_file(f"{name}.js") for name in _SCRIPTS)])
    plotly = None if saved is None else plotly_js()
    origin = "'self'" if saved is None else ""
    scripts = " ".join(map(_digest, filter(None, [script, plotly])))
    policy = (
        f"default-src 'none'; script-src {origin} {scripts}; style-src 'unsafe-inline'; "
        f"img-src {origin} data: blob:; connect-src {origin or _NONE}; "
        "base-uri 'none'; form-action 'none'"
    )
    template = jinja2.Environment(autoescape=True).from_string(_web_file("page.html"))
    saved_json = as_json(saved).replace("<", "\\u003c")
    return template.render(
        title=title,
        policy=policy,
        style=_web_file("style.css"),
        script=script,
        plotly=plotly,
        saved=saved_json,
    )


def as_json(value: Any) -> str:
    return json.dumps(json_safe(value), allow_nan=False, default=str, separators=(",", ":"))


@cache
def plotly_js() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())


def _web_file(name: str) -> str:
    return (files(__package__) / "web" / name).read_text("utf-8")


def _digest(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
