"""What a comparison's runs say of a policy, or what is missing before they can say anything."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Literal

from gradsift.advisor.comparison import metric_names
from gradsift.advisor.comparison.differences import Difference
from gradsift.advisor.comparison.outcomes import applied_policy, is_exact
from gradsift.advisor.comparison.quality import Quality
from gradsift.records import RunData

Verdict = Literal["pays", "ties", "loses"]

#: Identical runs differ by about this much.
NO_SAVING = 0.02


def judge(
    quality: Quality,
    baselines: Sequence[RunData],
    runs: Sequence[RunData],
    controls: Sequence[RunData],
    saving: float,
) -> tuple[Verdict | None, str]:
    """The verdict and its summary. With no control, the baseline stands in where it can."""
    others = controls or baselines
    role = "control" if controls else "baseline"
    found = quality.between(runs, others)
    if not controls and applied_policy(runs[0]) is None:
        return None, (
            f"There is no verdict, because run {runs[0].info.id} applied no rules. Name the "
            "baseline first, and then a run with a policy."
        )
    if found is not None and any(found.diverged):
        return _diverged(found, role)
    missing = _missing_metric(quality, [*runs, *others])
    missing += _missing_seeds(quality, runs, others)
    if not controls and not _baseline_will_do(baselines[0], runs[0], saving, found):
        missing.append("There is no control: a plain run that takes as long as the policy's.")
    if missing and is_exact(applied_policy(runs[0])):
        return None, (
            "There is no verdict, and quality needs none: the policy is exact, so its gradients "
            "are those of plain training, up to rounding. Judge it by the time that it saves."
        )
    if missing:
        command = _trial_command(quality, runs[0])
        return None, (
            f"There is no verdict, so quality is unverified. {' '.join(missing)} To settle it, run "
            f"`{command}`, with {{steps}} and {{seed}} among the script's arguments."
        )
    assert found is not None
    evidence = f"its {quality.metric} differs from the {role}'s by {found}"
    rival = "a shorter run" if saving > NO_SAVING else "a plain run, and saves no time"
    if found.side > 0:
        although = "" if saving > NO_SAVING else ", although it saves no time"
        return "pays", f"The policy pays{although}: {evidence}."
    if found.side < 0:
        return "loses", f"The policy loses to {rival}: {evidence}."
    return "ties", f"The policy ties with {rival}: {evidence}, which could be noise."


def _diverged(found: Difference, role: str) -> tuple[Verdict | None, str]:
    def count(runs: int) -> str:
        return "diverged" if found.pairs == 1 else f"diverged on {runs} of {found.pairs} seeds"

    ours, theirs = found.diverged
    if found.side < 0:
        other = f"on {theirs}" if theirs else "did not"
        return "loses", f"The policy loses: it {count(ours)}, and the {role} {other}."
    return None, (
        f"There is no verdict, because the {role} {count(theirs)}. Make plain training stable "
        "first, for example with a lower learning rate."
    )


def _missing_metric(quality: Quality, runs: Sequence[RunData]) -> list[str]:
    if quality.held_out:
        stale = [(data, step) for data in runs if (step := quality.stale_step(data)) is not None]
        return [
            f"Run {data.info.id} last logged {quality.metric} at step {step}, but it trained until "
            f"step {data.steps[-1].step}. Every run has to evaluate after its last step."
            for data, step in stale[:1]
        ]
    if lacking := quality.lacking_held_out():
        run, name = lacking
        return [f"Run {run} did not log {name}, so the runs share no held-out metric."]
    has = "no metric to judge by" if quality.metric is None else "only a training loss"
    return [
        f"The runs logged {has}. Log a result on held-out data after the last step, as in "
        "run.log(val_loss=...), or name one with --metric."
    ]


def _missing_seeds(
    quality: Quality, runs: Sequence[RunData], others: Sequence[RunData]
) -> list[str]:
    if len(runs) == 1:
        return ["One seed cannot tell a real difference from noise."]
    found = quality.between(runs, others)
    if found is not None and found.mean and quality.repeats(runs) and quality.repeats(others):
        return ["Every seed gave the very same results, so the training seems to ignore its seed."]
    return []


def _baseline_will_do(
    baseline: RunData, run: RunData, saving: float, found: Difference | None
) -> bool:
    """If no time was saved, or if the policy beats even the run that had more time."""
    ahead = found is not None and found.side > 0
    return baseline.info.steps == run.info.steps and (saving <= NO_SAVING or ahead)


def _trial_command(quality: Quality, run: RunData) -> str:
    steps = run.info.planned_steps or run.info.steps
    words = ["gradsift", "trial", "--policy", "FILE", "--total-steps", str(steps)]
    if quality.held_out and quality.metric is not None:
        words += ["--metric", quality.metric]
        if quality.mode != (metric_names.mode_of(quality.metric) or "min"):
            words += ["--mode", quality.mode]
    return shlex.join([*words, "SCRIPT", "ARGS"])
