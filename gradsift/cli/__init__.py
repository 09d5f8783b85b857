"""The `gradsift` command: parsing and printing."""

from __future__ import annotations

import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from gradsift.cli import browse, compare, demo, policies, run, serve, trial
from gradsift.errors import GradsiftError, say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    demo.demo,
    serve.dashboard,
    browse.runs,
    browse.report,
    policies.recommend,
    policies.check,
    compare.compare,
    browse.export,
    browse.delete,
):
    app.command()(_command)
app.command(context_settings=run.SETTINGS)(run.run)
app.command(context_settings=run.SETTINGS)(trial.trial)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gradsift {metadata.version('gradsift')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find what is wrong with a PyTorch training run, and make it faster.

    Start with `gradsift run train.py` and then `gradsift report`, or try `gradsift demo`.
    """


def main() -> None:
    # Policies and tables are UTF-8 in any locale, also when they go through a pipe.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.argv[1:2] != ["run"]:
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        try:
            app(prog_name="gradsift")
        except run.StartScript as request:
            start = request.start
        else:
            return
        start()
    except GradsiftError as error:
        say(str(error))
        sys.exit(1)
