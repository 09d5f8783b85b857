"""`gradsift demo`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from gradsift.cli import printing
from gradsift.cli.options import Db, Host, Json, Port
from gradsift.store import locate

if TYPE_CHECKING:
    from gradsift.demo.sequence import Result

_STAGES = {
    "profile": "1/3 Profiling a small {} on Python's language reference",
    "pair": "2/3 Training it twice, in turns: without a policy (the baseline), and with the "
    "recommended one",
    "control": "3/3 Training the control: a shorter run without a policy that takes as long as "
    "the run with it",
}


def demo(
    workload: Annotated[
        Literal["gpt", "gru"],
        typer.Option(
            "--workload",
            case_sensitive=False,
            help="The model to train. gpt shows layer skipping, and gru shows Highway-BP, "
            "a faster backward pass for recurrent layers.",
        ),
    ] = "gpt",
    quick: Annotated[
        bool, typer.Option("--quick", help="Use a smaller model and fewer steps.")
    ] = False,
    no_serve: Annotated[
        bool, typer.Option("--no-serve", help="End without serving the dashboard.")
    ] = False,
    db: Db = None,
    host: Host = "127.0.0.1",
    port: Port = 8050,
    json: Json = False,
) -> None:
    """Try gradsift on a small language model.

    This profiles the model, trains it with and without the recommended policy, compares the runs,
    and serves the dashboard.
    """
    path = locate(db)
    with contextlib.ExitStack() as stack:
        if not no_serve:
            from gradsift import dashboard

            # Taken first, so that a busy port does not cost the user the training.
            listener = stack.enter_context(dashboard.listen(host, port))
        from gradsift.demo.sequence import run_demo
        from gradsift.demo.workload import RECIPES

        result = run_demo(path, RECIPES[workload][quick], functools.partial(_progress, workload))
        if json:
            printing.as_json(result)
        else:
            _print_result(result, quick)
        if not no_serve:
            dashboard.serve(path, listener, f"/runs/{result.profile_id}")


def _progress(workload: str, stage: str, steps: int) -> Iterator[int]:
    console = Console(stderr=True)
    console.print(
        _STAGES[stage].format(workload.upper()), style="bold", highlight=False, soft_wrap=True
    )
    if not console.is_terminal:
        for step in range(steps):
            if step and step % -(-steps // 4) == 0:
                console.print(f"    step {step} of {steps}", highlight=False)
            yield step
        return
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # Redrawn by hand and seldom: a drawing thread would disturb the timings.
    with Progress(*columns, console=console, auto_refresh=False) as bar:
        task = bar.add_task(stage, total=steps)
        for step in range(steps):
            bar.update(task, completed=step + 1, refresh=step % 10 == 0)
            yield step


def _print_result(result: Result, quick: bool) -> None:
    from gradsift.advisor.comparison.outcomes import final_in_words
    from gradsift.demo.workload import HELD_OUT

    printing.line(f"\n{result.advice}")
    runs = {"baseline": result.baseline, "policy": result.policy, "control": result.control}
    losses = {stage: run.metrics[HELD_OUT] for stage, run in runs.items()}
    printing.line()
    printing.table(
        ["", "run", "steps", "time (s)", "held-out loss"],
        [
            (stage, run.id, run.steps, f"{run.seconds:.1f}", final_in_words(losses[stage], ".3f"))
            for stage, run in runs.items()
        ],
    )
    printing.line(
        f"\nThe predicted saving was {result.predicted_saving:.1%} of training time, and the "
        f"measured saving is {result.measured_saving:.1%}.",
        "bold",
    )
    difference = losses["policy"] - losses["control"]
    if math.isfinite(difference):
        printing.line(
            f"The policy's held-out loss is {abs(difference):.3f} "
            f"{'lower' if difference < 0 else 'higher'} than the control's. One seed cannot tell "
            "that from noise: a verdict needs `gradsift trial`."
        )
        printing.line(
            "This run ends while its loss still falls quickly, which favours the policy over a "
            "shorter run."
        )
    if quick:
        printing.line("Runs this short are very noisy. For steadier figures, leave out --quick.")
    printing.line(f"The policy is in {result.policy_file}.")
