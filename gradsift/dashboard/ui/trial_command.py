"""The `gradsift trial` command that tests the Policy page's file on the user's script."""

from __future__ import annotations

import re
import shlex
from typing import Any

from dash import html

from gradsift.advisor.comparison.metric_names import best_held_out
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.errors import GradsiftError
from gradsift.policy import Policy
from gradsift.records import RunData
from gradsift.store.location import Server
from gradsift.trials.script import SEED, STEPS

_SCRIPT, _EXAMPLE = "Your script and its arguments", f"train.py --steps {STEPS} --seed {SEED}"
_METRIC = "val_loss"
_PYTHON = re.compile(r"python[\d.]*")


def trial_card(
    builder: PageBuilder, data: RunData, policy: Policy | None, total_steps: int | None
) -> html.Section:
    logged = best_held_out({metric.name for metric in data.metrics})
    script, script_field = builder.search("script", _SCRIPT, _EXAMPLE)
    metric, metric_field = builder.search("metric", "Held-out metric", logged or _METRIC)
    pattern, pattern_field = builder.search(
        "pattern", "Its pattern, if the script prints it", r"val loss (\S+)"
    )
    options = {
        "--policy": "policy.yaml",
        "--total-steps": str(max(2, total_steps or data.info.steps)),
        "--db": str(builder.db or ""),
        "--metric": metric.strip() or (pattern and (logged or _METRIC)),
        "--pattern": pattern,
    }
    shown: Any
    if policy is None or not policy.rules:
        shown = widgets.hint("There is no policy to test yet.")
    else:
        try:
            shown = widgets.code(_command(data.model.ranks, options, script.strip() or _EXAMPLE))
        except GradsiftError as error:
            shown = widgets.bullets([str(error)], "warnings")
    secrets = isinstance(builder.db, Server) and (builder.db.url.password or builder.db.url.query)
    return widgets.card(
        "Test it against a shorter run",
        widgets.row(script_field, metric_field, pattern_field, kind="fields script-fields"),
        builder.text("trial-command", shown),
        widgets.hint(
            f"Run this where you saved policy.yaml. It fills in `{STEPS}` and `{SEED}`, and trains "
            "the baseline, the policy and a shorter plain run, for three seeds. The script must "
            "evaluate after its last step, and log or print the result."
            + " The Compare page follows the trial." * (not builder.offline)
            + " Add the database's password and options to its URL." * bool(secrets)
        ),
        controls=[builder.copy_button(".trial-command pre")],
    )


def _command(ranks: int, options: dict[str, str], script: str) -> str:
    try:
        arguments = shlex.split(script)
    except ValueError:
        raise GradsiftError(f"“{_SCRIPT}” has a quote that is not closed. Close it.") from None
    arguments = arguments[bool(_PYTHON.fullmatch(arguments[0])) :]
    if not any(STEPS in one for one in arguments[1:]) or arguments[0].startswith("-"):
        raise GradsiftError(
            f"“{_SCRIPT}” needs the script's file first, and {STEPS} where it takes the number of "
            f"steps, as in `{_EXAMPLE}`."
        )
    launcher = ["torchrun", "--nproc-per-node", str(ranks), "-m"] if ranks > 1 else []
    given = [word for option in options.items() if option[1] for word in option]
    return shlex.join([*launcher, "gradsift", "trial", *given, *arguments])
