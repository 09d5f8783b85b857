"""Commands about policy files."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gradsift.advisor.cost.preview import preview
from gradsift.advisor.cost.pricing import ANY_LENGTH
from gradsift.advisor.recommendation.candidates import GoalName
from gradsift.advisor.recommendation.highway import MIN_COSINE
from gradsift.api import advise
from gradsift.cli import printing
from gradsift.cli.options import Db, Force, Json, Run, TotalSteps
from gradsift.cli.report import print_weighed
from gradsift.errors import say
from gradsift.policy import Policy
from gradsift.policy.schema import to_text, write
from gradsift.store import locate, read_run


def recommend(
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="A .yaml or .json file. Default: standard output."),
    ] = None,
    total_steps: TotalSteps = None,
    goal: Annotated[
        GoalName,
        typer.Option("--goal", case_sensitive=False, help="How much quality to risk for time."),
    ] = "balanced",
    min_cosine: Annotated[
        float,
        typer.Option(
            "--min-cosine",
            help="How close an approximate gradient from Highway-BP must stay to the true one, "
            "as a cosine similarity.",
        ),
    ] = MIN_COSINE,
    db: Db = None,
    run: Run = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Recommend a policy from a profile, and predict its saving.

    A policy is a file that says which parts of the backward pass to skip, and when.
    """
    policy, advice = advise(
        read_run(locate(db), run, prefer="profile"), total_steps, goal, min_cosine
    )
    remarks = [*advice.cautions, *advice.remarks]
    if output is not None:
        write(policy, output, replace=force)
    if json or output is None:
        for remark in (advice.verdict, *remarks):
            say(remark)
        print(to_text(policy, "json" if json else "yaml"), end="")
    else:
        printing.line(advice.verdict, "bold")
        print_weighed(advice.weighed)
        for remark in remarks:
            printing.line(f"\nnote: {remark}")
        printing.line(f"\nWrote {output}.")


def check(
    file: Annotated[Path, typer.Argument(help="A .yaml or .json policy.")],
    db: Db = None,
    run: Annotated[
        str | None,
        typer.Option(
            "--run",
            metavar="RUN",
            help="Also match its layer names to this run's model, and predict its saving.",
        ),
    ] = None,
    total_steps: TotalSteps = None,
    json: Json = False,
) -> None:
    """Check a policy file, and print it as gradsift reads it.

    With --run or --db, this also checks that the policy can be applied to a profiled model.
    """
    policy = Policy.load(file)
    remarks = [f"{file} is a valid policy."]
    if run is not None or db is not None:
        data = read_run(locate(db), run, prefer="profile")
        steps = total_steps or ANY_LENGTH
        found = preview(policy, data, steps)
        remarks.append(f"It fits the model of run {data.info.id} ({data.model.name}).")
        if found.saving is not None:
            remarks.append(f"It should {found.change} {steps} steps' time.")
        remarks += found.warnings
    elif policy.rules:
        remarks.append("To check its layer names against a profiled model, add --run.")
    print(to_text(policy, "json" if json else "yaml"), end="", flush=True)
    for remark in remarks:
        say(remark)
