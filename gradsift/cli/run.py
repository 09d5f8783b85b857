"""`gradsift run`."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

from gradsift.cli.options import Db, Models, Pattern, Script, TotalSteps
from gradsift.errors import GradsiftError, whole_number
from gradsift.files import user_path
from gradsift.integrations import _printed, _script
from gradsift.policy import Policy
from gradsift.policy.resolved import uses_shares
from gradsift.store import catalogue, locate

#: Whatever follows the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}


class StartScript(BaseException):
    """Raised to have `main` start the user's script outside Typer, which would catch Ctrl-C."""

    def __init__(self, start: Callable[[], None]) -> None:
        self.start = start


def run(
    script: Script,
    arguments: Annotated[list[str] | None, typer.Argument(help="Arguments for the script.")] = None,
    policy: Annotated[
        Path | None,
        typer.Option("--policy", help="Train with this policy file instead of profiling."),
    ] = None,
    total_steps: TotalSteps = None,
    start_step: Annotated[
        int,
        typer.Option(
            "--start-step", min=0, help="The step at which the script starts, if it resumes."
        ),
    ] = 0,
    steps: Annotated[
        str,
        typer.Option(
            "--steps", metavar="N|all", help="How many optimizer steps to profile, or all of them."
        ),
    ] = "1000",
    log_to: Annotated[
        Literal["tensorboard", "wandb", "mlflow"] | None,
        typer.Option("--log-to", help="Also send a profile's main figures and findings there."),
    ] = None,
    model: Models = None,
    name: Annotated[str | None, typer.Option("--name", help="A name for the run.")] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            "--metric", metavar="NAME", help="The name under which to store what --pattern finds."
        ),
    ] = None,
    pattern: Pattern = None,
    db: Db = None,
) -> None:
    """Profile a training script, or apply a policy to it.

    The script needs no edits. Put gradsift's options before its name, and its own after it.
    """
    script = existing_script(script)
    if metric is not None and pattern is None:
        raise GradsiftError(
            "--metric names the values that --pattern finds, so pass --pattern too. What the "
            "script passes to gradsift.log, or its trainer logs, is stored without either."
        )
    printed = None if pattern is None else _printed.Pattern.checked(metric, pattern)
    chosen, path = None if policy is None else Policy.load(policy), locate(db)
    if chosen is not None and total_steps is None and uses_shares(chosen):
        raise GradsiftError(
            f"{policy} gives some steps as a share of the run, so gradsift needs the run's length. "
            "Pass --total-steps, the number of optimizer steps, before the script's name."
        )
    if log_to is not None and chosen is not None:
        raise GradsiftError("--log-to sends a profile's figures. Leave out either it or --policy.")
    if log_to is not None and importlib.util.find_spec(log_to) is None:
        raise GradsiftError(f"{log_to} is not installed. Install it with: pip install {log_to}")
    catalogue(path)  # A database that cannot be used is refused before the script starts.
    options = (
        chosen,
        path,
        name,
        _number_or_all(steps),
        total_steps,
        start_step,
        model or (),
        printed,
    )
    raise StartScript(_script.Script(script, arguments or (), *options, log_to=log_to).run)


def _number_or_all(steps: str) -> int | None:
    with contextlib.suppress(ValueError):
        return None if steps == "all" else whole_number("--steps", int(steps), 1)
    raise GradsiftError(f"--steps must be a whole number or all, not {steps!r}.")


def existing_script(given: Path) -> Path:
    if not (script := user_path(given)).is_file():
        raise GradsiftError(f"There is no script at {script}. Give the path of a Python file.")
    return script
