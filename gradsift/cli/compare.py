"""`gradsift compare`."""

from __future__ import annotations

from typing import Annotated

import typer

from gradsift import api, units
from gradsift.advisor import Comparison
from gradsift.advisor.comparison.metric_names import is_bookkeeping
from gradsift.advisor.comparison.outcomes import final_in_words
from gradsift.cli import printing
from gradsift.cli.options import Db, Json, MetricMode


def compare(
    a: Annotated[
        str, typer.Argument(help="The id or name of the baseline, a run without a policy.")
    ],
    b: Annotated[str, typer.Argument(help="The id or name of the run with the policy.")],
    control: Annotated[
        str | None,
        typer.Option(
            "--control",
            metavar="RUN",
            help="A run without a policy, shortened to take as long as B. A policy is only "
            "worth using if it beats this run.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            "--metric",
            help="The logged metric that measures quality on held-out data. Default: one "
            "whose name marks it as validation, evaluation or test.",
        ),
    ] = None,
    mode: MetricMode = None,
    target: Annotated[
        float | None,
        typer.Option(
            "--target",
            help="Report how long each run took to reach this value of the metric. "
            "Default: the best value that all of them reach.",
        ),
    ] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Compare a run that used a policy with one that did not.

    This shows the time saved, the change in quality, and whether the policy did better than simply
    training for fewer steps.
    """
    found = api.compare(db, a, b, control, metric, mode, target)
    if json:
        printing.as_json(found)
    else:
        print_comparison(found)


def print_comparison(found: Comparison) -> None:
    sides = [side for side in (found.a, found.b, found.control) if side is not None]
    finals = {
        name: [side.metrics.get(name) for side in sides]
        for one in sides
        for name in one.metrics
        if name == found.metric or not is_bookkeeping(name)
    }
    rows: list[tuple[object, ...]] = [
        ("steps", *(side.steps for side in sides)),
        ("time", *(units.seconds(side.seconds) for side in sides)),
        ("time per step", *(units.milliseconds(side.step_ms) for side in sides)),
        *((f"final {name}", *map(final_in_words, row)) for name, row in finals.items()),
    ]
    if found.target is not None:
        reached = (side.seconds_to_target for side in sides)
        times = ("–" if seconds is None else units.seconds(seconds) for seconds in reached)
        goal = f"{found.target_metric} {final_in_words(found.target)}"
        rows.append((f"time to reach {goal}", *times))
    headings = [f"{side.id} ({side.name})" for side in sides]
    if len(found.a.runs) > 1:
        headings = [
            f"{role} ({len(found.a.runs)} seeds)" for role in ("baseline", "policy", "control")
        ]
    printing.table(["", *headings], rows)
    printing.line()
    for conclusion in found.conclusions():
        printing.line(conclusion, "bold")
    for note in found.notes:
        printing.line(f"note: {note}")
