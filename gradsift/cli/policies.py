"""Commands about policy files."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gradsift.advisor.costs import ANY_LENGTH, predict
from gradsift.api import advise
from gradsift.cli import printing
from gradsift.cli.options import Db, Force, Json, Run, TotalSteps
from gradsift.errors import say
from gradsift.files import write_text
from gradsift.policy import Policy, Schedule
from gradsift.policy.schema import to_text
from gradsift.policy.syntax import syntax_of
from gradsift.store import locate, read_run


def recommend(
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="A .yaml or .json file. Default: standard output."),
    ] = None,
    total_steps: TotalSteps = None,
    db: Db = None,
    run: Run = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write the policy that a profile supports, with its predicted saving."""
    policy, verdict = advise(db, run, total_steps)
    if output is not None:
        output = output.expanduser()
        write_text(output, to_text(policy, syntax_of(output)), replace=force)
    if json or output is None:
        say(verdict)
        print(to_text(policy, "json" if json else "yaml"), end="")
    else:
        printing.line(verdict, "bold")
        printing.line(f"Wrote {output}.")


def check(
    file: Annotated[Path, typer.Argument(help="A .yaml or .json policy.")],
    db: Db = None,
    run: Annotated[
        str | None,
        typer.Option("--run", metavar="RUN", help="Also fit it to this run's model, and price it."),
    ] = None,
    total_steps: TotalSteps = None,
    json: Json = False,
) -> None:
    """Validate a policy and print it as understood. With --run or --db, fit it to a model."""
    policy = Policy.load(file)
    remarks = [f"{file} is a valid policy."]
    if run is not None or db is not None:
        data = read_run(locate(db), run, prefer="profile")
        remarks += Schedule(policy, data.model, total_steps or ANY_LENGTH).cautions()
        remarks.append(f"It fits the model of run {data.info.id} ({data.model.name}).")
        if data.graph is not None and not data.graph.reentrant:
            saved = predict(policy, data.model, data.graph, total_steps or ANY_LENGTH)
            remarks.append(
                f"It should save {saved:.1%} of {total_steps or ANY_LENGTH} steps' time."
            )
    print(to_text(policy, "json" if json else "yaml"), end="", flush=True)
    for remark in remarks:
        say(remark)
