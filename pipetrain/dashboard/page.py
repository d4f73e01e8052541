"""The one page of the dashboard and the report, put together from the files in `web/`."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from pipetrain.analysis.formatting import json_safe

# In the order in which they need each other.
_SCRIPTS = ("dom", "view", "source", "charts", "marks", "runs", "sweep", "errors", "run", "main")
_NONE = "'none'"


def page(title: str, saved: dict[str, Any] | None = None) -> str:
    """With `saved` answers it needs no server, and holds plotly.js too."""
    script = "\n".join(['"use strict";', *(_text(f"{name}.js") for name in _SCRIPTS)])
    plotly = None if saved is None else plotly_js()
    own = "'self'" if saved is None else ""
    scripts = " ".join(map(_digest, filter(None, [script, plotly])))
    policy = (
        f"default-src 'none'; script-src {own} {scripts}; style-src 'unsafe-inline'; "
        f"img-src {own} data: blob:; connect-src {own or _NONE}; "
        "base-uri 'none'; form-action 'none'"
    )
    template = jinja2.Environment(autoescape=True).from_string(_text("page.html"))
    answers = as_json(saved).replace("<", "\\u003c")
    return template.render(
        title=title,
        policy=policy,
        style=_text("style.css"),
        script=script,
        plotly=plotly,
        saved=answers,
    )


def as_json(value: Any) -> str:
    return json.dumps(json_safe(value), allow_nan=False, default=str, separators=(",", ":"))


@cache
def plotly_js() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())


def _text(name: str) -> str:
    return (files(__package__) / "web" / name).read_text("utf-8")


def _digest(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
