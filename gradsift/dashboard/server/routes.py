"""The JSON API, under /api."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from gradsift import api, tables
from gradsift.advisor.recommendation.candidates import GoalName
from gradsift.advisor.recommendation.highway import MIN_COSINE
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.ui.links import Links
from gradsift.errors import GradsiftError, StoreError, UnknownRunError
from gradsift.policy.file.limits import MAX_STEPS
from gradsift.policy.schema import to_text
from gradsift.records import Mode
from gradsift.tables import jsonable

_STATUSES = {UnknownRunError: 404, StoreError: 503, GradsiftError: 422}
_Limit = Annotated[int, Query(ge=1, le=10_000, description="The most rows to return.")]
_Offset = Annotated[int, Query(ge=0, le=MAX_STEPS, description="How many rows to skip.")]


class Problem(BaseModel):
    """The body of an error response."""

    detail: str


class Rows(BaseModel):
    """One page of a table."""

    total: int
    offset: int
    limit: int
    rows: list[dict[str, Any]]


def create_api(cache: RunCache, links: Links) -> FastAPI:
    app = FastAPI(
        title="gradsift",
        description='Null means not measured. NaN and infinity are sent as "NaN" and "Infinity".',
        servers=[{"url": links.to("api")}],
        root_path_in_servers=False,
        responses={status: {"model": Problem} for status in _STATUSES.values()},
        # FastAPI's documentation pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )

    @app.exception_handler(GradsiftError)
    def explain(request: Request, error: GradsiftError) -> JSONResponse:
        status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
        return JSONResponse({"detail": str(error)}, status)

    # FastAPI's own answer has a list for `detail`, where every other error has text.
    @app.exception_handler(RequestValidationError)
    def explain_arguments(request: Request, error: RequestValidationError) -> JSONResponse:
        problems = (f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors())
        return JSONResponse({"detail": " ".join(problems)}, 422)

    @app.get("/health")
    def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/runs")
    def runs(limit: _Limit = 1000, offset: _Offset = 0) -> Response:
        """The runs, oldest first. The header X-Total-Count has their number."""
        found = cache.runs()
        headers = {"X-Total-Count": str(len(found))}
        return JSONResponse(jsonable(found[offset : offset + limit]), headers=headers)

    @app.get("/runs/{run_id}")
    def report(run_id: int) -> Response:
        """What `gradsift report --json` prints."""
        return JSONResponse(jsonable(cache.get(run_id).report))

    @app.get("/runs/{run_id}/policy")
    def policy(
        run_id: int,
        total_steps: Annotated[int | None, Query(ge=1, le=MAX_STEPS)] = None,
        goal: GoalName = "balanced",
        min_cosine: float = MIN_COSINE,
        format: Literal["json", "yaml"] = "json",
    ) -> Response:
        """The recommended policy, as a policy file."""
        found, _ = api.advise(cache.get(run_id).data, total_steps, goal, min_cosine)
        return Response(to_text(found, format), media_type=f"application/{format}")

    @app.get("/runs/{run_id}/tables/{table}.csv")
    def whole_table(run_id: int, table: str) -> Response:
        """A whole table, as `gradsift export` writes it."""
        text = tables.as_csv(cache.get(run_id).data, _checked_table(table))
        disposition = {"Content-Disposition": f'attachment; filename="run-{run_id}-{table}.csv"'}
        return Response(text, media_type="text/csv", headers=disposition)

    @app.get("/runs/{run_id}/tables/{table}", response_model=Rows)
    def rows(
        run_id: int,
        table: str,
        limit: _Limit = 1000,
        offset: _Offset = 0,
        layer: Annotated[str | None, Query(description="Only this layer's rows.")] = None,
        from_step: Annotated[int, Query(ge=0, le=MAX_STEPS, description="The first step.")] = 0,
    ) -> Response:
        """A page of one of the tables that `gradsift export` writes."""
        data, window = cache.get(run_id).data, slice(offset, offset + limit)
        total, found = tables.page(data, _checked_table(table), window, layer, from_step)
        return JSONResponse({"total": total, "offset": offset, "limit": limit, "rows": found})

    @app.get("/compare")
    def compare(
        a: int,
        b: int,
        control: int | None = None,
        metric: str | None = None,
        mode: Mode | None = None,
        target: float | None = None,
    ) -> Response:
        """What `gradsift compare A B --json` prints."""
        found = api.compare(cache.db, a, b, control, metric, mode, target, cache.read)
        return JSONResponse(jsonable(found))

    return app


def _checked_table(table: str) -> str:
    if table not in tables.TABLE_NAMES:
        known = ", ".join(tables.TABLE_NAMES)
        raise UnknownRunError(f"There is no table {table!r}. Choose from {known}.")
    return table
