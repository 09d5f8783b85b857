"""The options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gradsift.policy.file.limits import MAX_STEPS
from gradsift.records import Mode

Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="PATH",
        help="The database of runs: a file, or an SQLite or PostgreSQL URL. "
        "Default: $GRADSIFT_DB, or gradsift.db.",
    ),
]
Run = Annotated[
    str | None,
    typer.Option("--run", metavar="RUN", help="The run's id or name. Default: the latest."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]
TotalSteps = Annotated[
    int | None,
    typer.Option(
        "--total-steps",
        min=1,
        max=MAX_STEPS,
        help="The number of optimizer steps in the whole training run.",
    ),
]
Host = Annotated[str, typer.Option("--host", help="The address to listen on.")]
Port = Annotated[
    int, typer.Option("--port", min=0, max=65535, help="The port to listen on. 0 picks a free one.")
]
Script = Annotated[Path, typer.Argument(help="A Python file that trains a model.")]
Pattern = Annotated[
    str | None,
    typer.Option(
        "--pattern",
        metavar="REGEX",
        help="A regular expression that finds the value of --metric in a line that the script "
        "prints. Put the number in its first group, as in 'val loss (\\S+)'.",
    ),
]
Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="VARIABLE",
        help="The variable that holds the model, if the script has several.",
    ),
]
MetricMode = Annotated[
    Mode | None,
    typer.Option(
        "--mode",
        help="Whether a lower (min) or a higher (max) metric is better. "
        "Default: what its name suggests, or else min.",
    ),
]
