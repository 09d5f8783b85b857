"""The JSON API, under /api."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse

from gradsift import advisor
from gradsift.advisor.candidates import GoalName
from gradsift.api import advise
from gradsift.errors import GradsiftError, StoreError, UnknownRunError
from gradsift.policy.schema import to_text
from gradsift.store import list_runs, read_run
from gradsift.tables import jsonable

_STATUSES: dict[type, int] = {UnknownRunError: 404, StoreError: 503}
_TotalSteps = Annotated[int | None, Query(ge=1, le=10**12)]


def create_api(db: Path) -> FastAPI:
    # FastAPI's documentation pages load their scripts from another host.
    api = FastAPI(title="gradsift", docs_url=None, redoc_url=None)

    @api.exception_handler(GradsiftError)
    def explain(request: Request, error: GradsiftError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, _STATUSES.get(type(error), 422))

    @api.get("/health")
    def health() -> dict[str, str]:
        return {"status": "ok"}

    @api.get("/runs")
    def runs() -> Any:
        """Every run, oldest first."""
        return jsonable(list_runs(db))

    @api.get("/runs/{run_id}")
    def report(run_id: int) -> Any:
        """What `gradsift report --json` prints."""
        return jsonable(advisor.report(read_run(db, run_id)))

    @api.get("/runs/{run_id}/policy")
    def policy(
        run_id: int, total_steps: _TotalSteps = None, goal: GoalName = "balanced"
    ) -> Response:
        """The recommended policy, as a JSON policy file."""
        text = to_text(advise(db, run_id, total_steps, goal)[0], "json")
        return Response(text, media_type="application/json")

    return api
