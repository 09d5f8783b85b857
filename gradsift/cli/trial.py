"""`gradsift trial`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from gradsift.advisor import Comparison
from gradsift.advisor.recommendation.limits import FEWEST_STEPS
from gradsift.cli import printing
from gradsift.cli.compare import print_comparison
from gradsift.cli.options import Db, Json, MetricMode, Models, Pattern, Script, TotalSteps
from gradsift.cli.run import existing_script
from gradsift.errors import GradsiftError, say
from gradsift.integrations import _printed
from gradsift.policy import Policy
from gradsift.store import catalogue, locate
from gradsift.trials.procedure import conduct
from gradsift.trials.ranks import Ranks
from gradsift.trials.script import SEED, STEPS, Command, ScriptRunner

_EXAMPLE = f"gradsift trial --total-steps 5000 train.py --steps {STEPS} --seed {SEED}"
_MOST_SEEDS = 1000


def trial(
    script: Script,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(help="Arguments for the script, with {steps} and {seed} among them."),
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(
            "--policy",
            help="The policy file to try. Default: profile the script, and try the advice.",
        ),
    ] = None,
    total_steps: TotalSteps = None,
    metric: Annotated[
        str | None,
        typer.Option(
            "--metric",
            metavar="NAME",
            help="The metric that measures quality on held-out data. Default: a logged one whose "
            "name marks it as validation, evaluation or test.",
        ),
    ] = None,
    mode: MetricMode = None,
    pattern: Pattern = None,
    seeds: Annotated[
        int,
        typer.Option(
            "--seeds", min=1, max=_MOST_SEEDS, help="How many seeds. One gives no verdict."
        ),
    ] = 3,
    model: Models = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Test whether a policy beats simply training for fewer steps.

    For each seed, this runs the script without the policy, with it, and without it for as many
    steps as fit in the policy's time. It fills in {steps} and {seed} in the script's arguments:

    \b
    gradsift trial --total-steps 5000 train.py --steps {steps} --seed {seed}

    Put gradsift's options before the script's name. To resume a trial, give the same command again.
    """
    script = existing_script(script)
    if total_steps is None:
        raise GradsiftError(
            "A trial needs the number of optimizer steps in a whole run. Pass --total-steps "
            f"before the script's name, as in: {_EXAMPLE}"
        )
    command = Command(script, arguments or (), total_steps, seeds, db, model or (), metric, pattern)
    _check(command, profiles=policy is None)
    chosen = None if policy is None else Policy.load(policy)
    ranks = Ranks()
    if ranks.rank:
        ranks.follow(db)
        return
    catalogue(locate(db))  # A database that cannot be used is refused before the script starts.
    runner = ScriptRunner(command, ranks)
    if not command.has(SEED):
        say(
            f"the script's arguments have no {SEED}, so gradsift seeds Python, NumPy and torch "
            "before each run."
        )
    say(f"the script's output goes to {runner.folder.path}.")
    try:
        with runner.status:
            if chosen is None:
                chosen, why = runner.recommend()
                if not chosen.rules:
                    ranks.finish()
                    summary = f"There is no policy to try. {why}"
                    runner.status.plan(0)
                    runner.status.stop(summary)
                    _print_no_rules(chosen, summary, json)
                    return
                say(why)
            runner.policy = chosen
            found = conduct(runner, [chosen], total_steps, range(seeds), mode)
    except KeyboardInterrupt:
        say("stopped. To go on from the runs that have finished, give the same command again.")
        raise
    ranks.finish()
    where = f"The policy is in {policy or runner.policy_file}."
    if json:
        printing.as_json(found)
        say(where)
    else:
        print_comparison(found)
        printing.line(where)


def _check(command: Command, *, profiles: bool) -> None:
    if not command.has(STEPS):
        raise GradsiftError(
            f"The script's arguments have no {STEPS}, so the trial cannot make a shorter run. "
            f"Pass it to the option that sets the number of optimizer steps, as in: {_EXAMPLE}"
        )
    if command.total_steps < (fewest := FEWEST_STEPS if profiles else 2):
        purpose = " to recommend a policy" if profiles else ""
        raise GradsiftError(f"--total-steps must be at least {fewest}{purpose}.")
    if command.pattern is not None:
        _printed.Pattern.checked(command.metric, command.pattern)


def _print_no_rules(policy: Policy, summary: str, json: bool) -> None:
    if json:
        nothing = dict.fromkeys(field.name for field in dataclasses.fields(Comparison))
        printing.as_json(
            nothing | {"summary": summary, "policy": policy, "notes": [], "others": []}
        )
    else:
        printing.line(summary, "bold")
