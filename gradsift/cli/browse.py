"""Commands about stored runs."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from gradsift import advisor, tables
from gradsift.cli import printing
from gradsift.cli.options import Db, Force, Json, Run
from gradsift.cli.report import print_report
from gradsift.errors import GradsiftError, say
from gradsift.files import user_path, write_text
from gradsift.store import Database, delete_run, list_runs, locate, read_run
from gradsift.store.database import FIRST_RUN


def runs(db: Db = None, json: Json = False) -> None:
    """List the stored runs."""
    found = list_runs(locate(db))
    if json:
        printing.as_json(found)
    elif not found:
        printing.line(f"No runs yet. {FIRST_RUN}")
    else:
        printing.table(
            ["id", "name", "kind", "status", "model", "started (UTC)", "steps"],
            [
                (r.id, r.name, r.kind, r.status, r.model, r.started[:16].replace("T", " "), r.steps)
                for r in found
            ],
            text=6,
        )


def delete(
    run: Annotated[str, typer.Argument(help="The run's id or name.")], db: Db = None
) -> None:
    """Remove one run from the database."""
    info = delete_run(locate(db), run)
    printing.line(f"Deleted run {info.id} ({info.name}).")


def report(
    db: Db = None,
    run: Run = None,
    json: Json = False,
    html: Annotated[
        Path | None,
        typer.Option(
            "--html", metavar="FILE", help="Write the report as one HTML file that works offline."
        ),
    ] = None,
    force: Force = False,
    group: Annotated[
        bool, typer.Option("--group", help="Give repeated blocks and experts one row together.")
    ] = False,
) -> None:
    """Show a run's problems, timings and possible savings."""
    path = locate(db)
    data = read_run(path, run)
    if html is not None:
        from gradsift.dashboard import offline

        _write(html, offline.report(data), path, f"the report of run {data.info.id}", force)
    if json:
        printing.as_json(advisor.report(data, grouped=group))
    elif html is None:
        print_report(advisor.report(data, grouped=group))


def export(
    table: Annotated[
        str,
        typer.Option(
            "--table", help=f"The table to write: one of {', '.join(tables.TABLE_NAMES)}."
        ),
    ] = "gradients",
    format: Annotated[
        Literal["csv", "json"] | None,
        typer.Option("--format", help="The file format. Default: by the file's extension, or csv."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="The file to write. Default: standard output."),
    ] = None,
    db: Db = None,
    run: Run = None,
    force: Force = False,
) -> None:
    """Write one of a run's tables as CSV or JSON."""
    path = locate(db)
    data = read_run(path, run)
    if format is None:
        format = "json" if output and output.suffix.lower() == ".json" else "csv"
    text = (tables.as_json if format == "json" else tables.as_csv)(data, table)
    if output is None:
        sys.stdout.write(text)
        return
    _write(output, text, path, f"the {table} table of run {data.info.id}", force)


def _write(file: Path, text: str, db: Database, what: str, force: bool) -> None:
    file = user_path(file)
    # Unlike pathlib's, this `exists` does not raise on a name that is too long.
    if isinstance(db, Path) and os.path.exists(file) and file.samefile(db):  # noqa: PTH110
        raise GradsiftError(f"{file} is the database itself. Choose another file name.")
    write_text(file, text, replace=force)
    say(f"wrote {what} to {file}")
