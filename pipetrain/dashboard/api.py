"""The addresses that the page asks, and their answers. They are private, and may change."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from pipetrain.analysis.curves import CurveQuery
from pipetrain.api.errors import InputError
from pipetrain.dashboard import listing
from pipetrain.dashboard.charts import chart_data, chart_query
from pipetrain.dashboard.guard import Guard
from pipetrain.dashboard.images import is_saved_image
from pipetrain.dashboard.library import Library, Unknown
from pipetrain.dashboard.page import as_json, page, plotly_js
from pipetrain.dashboard.run_page import errors_page, run_page
from pipetrain.records.paths import IMAGES_FOLDER
from pipetrain.records.tags import change_tags

_MOST_BYTES = 1 << 20


class _Table(BaseModel):
    sweep: str | None = None
    sort: str | None = None
    known: str | None = None
    """The version that the page has."""


class _Run(BaseModel):
    key: str


class _Series(BaseModel):
    keys: Annotated[list[str], Field(min_length=1, max_length=1000)]
    known: str | None = None


class _Curves(BaseModel, allow_inf_nan=False):
    series: Annotated[list[_Series], Field(max_length=100)]
    column: str
    axis: Literal["step", "time"] = "step"
    range: tuple[float, float] | None = None
    points: Annotated[int, Field(ge=100, le=10_000)] = 2000


class _Marks(_Run):
    add: list[str] = []
    remove: list[str] = []
    note: str | None = None


class Answers:
    """Each method runs in a thread of the server's, and gives JSON."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._latest_table: tuple[str, str] = ("", "")

    def table(self, asked: _Table) -> str:
        library = self._library
        entries = library.refresh(asked.sweep)
        versions = [(it.key, it.version) for it in entries]
        versions += [(it.key, it.version) for it in library.sweeps.values()]
        version = str(hash((asked.sweep, asked.sort, *versions)))
        if version == asked.known:
            return as_json(None)
        if (latest := self._latest_table)[0] != version:
            if asked.sweep is None:
                table = listing.of_runs(library, entries, asked.sort)
            elif (sweep := library.sweep(asked.sweep)).problem is None:
                table = listing.of_sweep(sweep)
            else:
                raise InputError(sweep.problem)
            self._latest_table = latest = version, as_json(table | {"version": version})
        return latest[1]

    def run(self, asked: _Run) -> str:
        return as_json(run_page(self._library, self._library.run(asked.key)))

    def errors(self, asked: _Run) -> str:
        return as_json(errors_page(self._library.run(asked.key)))

    def curves(self, asked: _Curves) -> str:
        low, high = sorted(asked.range or (-math.inf, math.inf))
        query = chart_query(asked.column, axis=asked.axis, low=low, high=high, points=asked.points)
        return as_json([self._series(each, query) for each in asked.series])

    def _series(self, asked: _Series, query: CurveQuery) -> dict[str, Any] | None:
        try:
            entries = list(map(self._library.run, asked.keys))
            version = str(hash((query, *(entry.version for entry in entries))))
            if version == asked.known:
                return None
            return chart_data(entries, query) | {"version": version}
        except InputError:  # Its row says what is wrong.
            return {"curves": [], "marks": []}

    def marks(self, asked: _Marks) -> str:
        library = self._library
        marked = library.sweeps.get(asked.key) or library.run(asked.key)
        if marked.problem is not None:
            raise InputError(marked.problem)
        marks = change_tags(marked.path, asked.add, asked.remove, asked.note)
        return as_json({"tags": marks.tags, "note": marks.note})

    def image(self, request: Request) -> Response:
        asked = request.query_params
        folder, name = (
            self._library.run(asked.get("key", "")).path / IMAGES_FOLDER,
            asked.get("name", ""),
        )
        if not is_saved_image(folder, name):
            raise Unknown("There is no such image.")
        return FileResponse(folder / name)


def application(library: Library, title: str, guard: Guard) -> Starlette:
    answers = Answers(library)
    methods: dict[str, tuple[Callable[[Any], str], type[BaseModel]]] = {
        "table": (answers.table, _Table),
        "run": (answers.run, _Run),
        "errors": (answers.errors, _Run),
        "curves": (answers.curves, _Curves),
        "marks": (answers.marks, _Marks),
    }
    kept = {"Cache-Control": "max-age=3600"}
    routes = [
        Route(
            "/", lambda _: Response(page(title).encode(errors="replace"), media_type="text/html")
        ),
        Route("/plotly.js", lambda _: Response(plotly_js(), 200, kept, "text/javascript")),
        Route("/image", answers.image),
        *(
            Route(f"/api/{name}", _posted(*each), methods=["POST"])
            for name, each in methods.items()
        ),
    ]
    refusals = {Unknown: 404, InputError: 400, ValidationError: 400}
    return Starlette(
        routes=routes,
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)],
        exception_handlers={kind: partial(_refuse, status) for kind, status in refusals.items()},
    )


def _posted(
    answer: Callable[[Any], str], model: type[BaseModel]
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        # A form on another site cannot send this type, even from a browser that names no origin.
        if request.headers.get("content-type") != "application/json":
            raise InputError("The request must be JSON.")
        body = b""
        async for part in request.stream():
            if len(body := body + part) > _MOST_BYTES:
                raise InputError(f"A request may have {_MOST_BYTES:,} bytes.")
        text = await run_in_threadpool(answer, model.model_validate_json(body))
        return Response(text, media_type="application/json")

    return endpoint


def _refuse(status: int, _: Request, error: Exception) -> Response:
    return Response(as_json({"problem": str(error)}), status, media_type="application/json")
