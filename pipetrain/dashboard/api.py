"""The routes that the page requests, and their handlers. They are private, and may change."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import asdict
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
from pipetrain.dashboard.guard import AccessGuard
from pipetrain.dashboard.images import is_saved_image
from pipetrain.dashboard.page import as_json, page, plotly_js
from pipetrain.dashboard.registry import NotFound, Registry
from pipetrain.dashboard.run_page import errors_page, run_page
from pipetrain.records.paths import IMAGES_FOLDER
from pipetrain.records.tags import change_tags

_MAX_BYTES = 1 << 20


class _TableRequest(BaseModel):
    sweep: str | None = None
    sort: str | None = None
    known: str | None = None
    """The version that the page already has. If that is current, the response is null."""


class _RunRequest(BaseModel):
    key: str


class _SeriesRequest(BaseModel):
    keys: Annotated[list[str], Field(min_length=1, max_length=1000)]
    known: str | None = None


class _CurvesRequest(BaseModel, allow_inf_nan=False):
    series: Annotated[list[_SeriesRequest], Field(max_length=100)]
    column: str
    axis: Literal["step", "time"] = "step"
    range: tuple[float, float] | None = None
    points: Annotated[int, Field(ge=100, le=10_000)] = 2000


class _TagsRequest(_RunRequest):
    add: list[str] = []
    remove: list[str] = []
    note: str | None = None


class _Handlers:
    """Each method runs in one of the server's threads, and returns JSON."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._latest_table: tuple[str, str] = ("", "")

    def table(self, request: _TableRequest) -> str:
        registry = self._registry
        entries = registry.refresh(request.sweep)
        versions = [(entry.key, entry.version) for entry in entries]
        versions += [(sweep.key, sweep.version) for sweep in registry.sweeps.values()]
        version = str(hash((request.sweep, request.sort, *versions)))
        if version == request.known:
            return as_json(None)
        if (latest := self._latest_table)[0] != version:
            if request.sweep is None:
                table = listing.runs_table(registry, entries, request.sort)
            elif (sweep := registry.sweep(request.sweep)).problem is None:
                table = listing.sweep_table(sweep)
            else:
                raise InputError(sweep.problem)
            self._latest_table = latest = version, as_json(table | {"version": version})
        return latest[1]

    def run(self, request: _RunRequest) -> str:
        return as_json(run_page(self._registry, self._registry.run(request.key)))

    def errors(self, request: _RunRequest) -> str:
        return as_json(errors_page(self._registry.run(request.key)))

    def curves(self, request: _CurvesRequest) -> str:
        low, high = sorted(request.range or (-math.inf, math.inf))
        query = chart_query(
            request.column, axis=request.axis, low=low, high=high, points=request.points
        )
        return as_json([self._series(series, query) for series in request.series])

    def _series(self, request: _SeriesRequest, query: CurveQuery) -> dict[str, Any] | None:
        try:
            entries = list(map(self._registry.run, request.keys))
            version = str(hash((query, *(entry.version for entry in entries))))
            if version == request.known:
                return None
            return chart_data(entries, query) | {"version": version}
        except InputError:  # The run's row in the table says what is wrong.
            return {"curves": [], "markers": []}

    def tags(self, request: _TagsRequest) -> str:
        entry = self._registry.sweeps.get(request.key) or self._registry.run(request.key)
        if entry.problem is not None:
            raise InputError(entry.problem)
        return as_json(asdict(change_tags(entry.path, request.add, request.remove, request.note)))

    def image(self, request: Request) -> Response:
        folder = self._registry.run(request.query_params.get("key", "")).path / IMAGES_FOLDER
        name = request.query_params.get("name", "")
        if not is_saved_image(folder, name):
            raise NotFound("There is no such image.")
        return FileResponse(folder / name)


def application(registry: Registry, title: str, guard: AccessGuard) -> Starlette:
    handlers = _Handlers(registry)
    methods: dict[str, tuple[Callable[[Any], str], type[BaseModel]]] = {
        "table": (handlers.table, _TableRequest),
        "run": (handlers.run, _RunRequest),
        "errors": (handlers.errors, _RunRequest),
        "curves": (handlers.curves, _CurvesRequest),
        "tags": (handlers.tags, _TagsRequest),
    }
    cached = {"Cache-Control": "max-age=3600"}
    routes = [
        Route(
            "/", lambda _: Response(page(title).encode(errors="replace"), media_type="text/html")
        ),
        Route("/plotly.js", lambda _: Response(plotly_js(), 200, cached, "text/javascript")),
        Route("/image", handlers.image),
        *(
            Route(f"/api/{name}", _json_endpoint(handler, model), methods=["POST"])
            for name, (handler, model) in methods.items()
        ),
    ]
    statuses = {NotFound: 404, InputError: 400, ValidationError: 400}
    return Starlette(
        routes=routes,
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)],
        exception_handlers={
            kind: partial(_error_response, status) for kind, status in statuses.items()
        },
    )


def _json_endpoint(
    handler: Callable[[Any], str], model: type[BaseModel]
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        # A form on another site cannot send this type, even from a browser that names no origin.
        if request.headers.get("content-type") != "application/json":
            raise InputError("The request must be JSON.")
        body = b""
        async for part in request.stream():
            if len(body := body + part) > _MAX_BYTES:
                raise InputError(f"A request may have {_MAX_BYTES:,} bytes.")
        text = await run_in_threadpool(handler, model.model_validate_json(body))
        return Response(text, media_type="application/json")

    return endpoint


def _error_response(status: int, _: Request, error: Exception) -> Response:
    return Response(as_json({"problem": str(error)}), status, media_type="application/json")
