"""`gradsift.trial`: a trial whose runs are calls of the user's function."""

from __future__ import annotations

import math
import numbers
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

from gradsift.advisor import Comparison
from gradsift.advisor.comparison.metric_names import in_words, mode_of
from gradsift.attach.compat import engines
from gradsift.attach.lifecycle.opening import read_back
from gradsift.attach.model.target import Modules, Optimizers, Target
from gradsift.errors import GradsiftError, say, warn, whole_number
from gradsift.perforate import apply, limits
from gradsift.perforate.run import AppliedRun
from gradsift.policy import Policy
from gradsift.policy.schema import as_policy
from gradsift.records import Metric, Mode
from gradsift.store import Database, Location, locate
from gradsift.trials.procedure import FinishedRun, Task, accepted_steps, conduct
from gradsift.trials.status import TrialStatus

Attach = Callable[[Modules, Optimizers], AppliedRun]
Train = Callable[[int, int, Attach], Mapping[str, SupportsFloat]]
PolicyLike = Policy | str | os.PathLike[str]


def trial(
    train: Train,
    policy: PolicyLike | Sequence[PolicyLike],
    *,
    total_steps: int,
    metric: str,
    mode: Mode = "min",
    seeds: int | Sequence[int] = 3,
    target: float | None = None,
    db: Location = None,
) -> Comparison:
    """Find out whether a policy beats simply training for fewer steps.

    For each seed it trains the baseline, the policy, and the control: plain backprop for as many
    steps as fit in the policy's measured time. Every run is stored.

    Args:
        train: `train(steps, seed, attach)` builds a fresh model, trains it for `steps` inside
            `with attach(model, optimizer) as run:`, and returns a dict of numbers. Its
            learning-rate schedule must follow `steps`, or the control is treated unfairly.
        policy: A `Policy` or its file's path, or a list of them to pick from.
        total_steps: The baseline's length.
        metric: The key of that dict to judge by. Measure it on held-out data.
        mode: "min" if less of it is better, or "max". It warns if the name suggests the other.
        seeds: How many seeds, counted from 0, or a list of them. One gives no verdict.
        target: The quality whose time to report. By default, the best that every run reaches.
        db: A path or a database URL. The default is `GRADSIFT_DB`, or else `gradsift.db`.

    Returns:
        The comparison for the policy that did best against its control. Print it, or read its
        `verdict`, its `policy` and the `others`.
    """
    total_steps = whole_number("total_steps", total_steps, 2)
    given = list(policy) if isinstance(policy, list | tuple) else [policy]
    _check(train, given, metric, mode, target)
    policies = [as_policy(one) for one in given]  # type: ignore[arg-type]
    chosen = _seeds(seeds)
    if (usual := mode_of(metric)) not in (None, mode):
        warn(
            f"This trial takes a {in_words(mode)} {metric} to be better, but that name suggests "
            f"the opposite. If that is a mistake, pass mode={usual!r}."
        )
    runner = _Runner(train, metric, locate(db), policies)
    with runner.status:
        best = conduct(runner, policies, total_steps, chosen, mode, target)
    say(f"{best.b.name} did best. {best.summary}" if best.others else best.summary)
    return best


def _check(train: object, policies: list[Any], metric: object, mode: object, target: Any) -> None:
    if not callable(train):
        raise GradsiftError(
            f"train must be a function train(steps, seed, attach), not {type(train).__name__}."
        )
    if engines.world_size() > 1:
        raise GradsiftError(
            "gradsift.trial runs in one process. For a torchrun job, use the command: "
            "torchrun ... -m gradsift trial SCRIPT ARGS."
        )
    if not policies:
        raise GradsiftError("The list of policies is empty. Pass at least one.")
    if not isinstance(metric, str) or not metric:
        raise GradsiftError(f"metric must be a key of what train returns, not {metric!r}.")
    if mode not in ("min", "max"):
        raise GradsiftError(f"mode must be 'min' or 'max', not {mode!r}.")
    if target is not None and not (isinstance(target, numbers.Real) and math.isfinite(target)):
        raise GradsiftError(f"target must be a value of {metric}, not {target!r}.")


def _seeds(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, list | tuple | range):
        return list(range(whole_number("seeds", seeds, 1)))
    chosen = [whole_number("A seed", seed, 0) for seed in seeds]
    if not chosen or len(set(chosen)) < len(chosen):
        raise GradsiftError(f"seeds must be a count, or a list with no repeats, not {seeds!r}.")
    return chosen


class _Runner:
    """Calls the user's `train`, and checks that it did as it was asked."""

    def __init__(
        self, train: Train, metric: str, path: Database, policies: Sequence[Policy]
    ) -> None:
        self.path = path
        self.status = TrialStatus(path, secrets.token_hex(5), None)
        self.metric = metric
        self._train = train
        self._unchecked = policies

    def finished(self, task: Task) -> None:
        """A function's results cannot be kept, as nothing tells whether it has changed."""

    def run(self, task: Task, on_step: Callable[[int], None]) -> FinishedRun:
        _, policy, steps, seed = task
        runs: list[AppliedRun] = []

        def attach(model: Modules, optimizer: Optimizers) -> AppliedRun:
            if runs:
                raise GradsiftError("train called attach twice. Attach once, around all its steps.")
            # Now, rather than after the baseline has taken its time.
            for other in self._unchecked:
                limits.check(Target(model, optimizer), other, steps)
            self._unchecked = ()
            runs.append(
                apply(model, optimizer, policy, total_steps=steps, db=self.path, name=task.name)
            )
            runs[0]._progress = on_step
            self.status.stored_as(runs[0].id)
            return runs[0]

        try:
            returned = self._train(steps, seed, attach)
        except BaseException as error:
            for run in runs:
                run.__exit__(type(error), error, None)
            raise
        if not runs:
            raise GradsiftError(
                "train never called attach. Put its loop inside `with attach(model, optimizer):`."
            )
        runs[0].close()
        return self._finish(runs[0], steps, returned)

    def _finish(self, run: AppliedRun, steps: int, returned: object) -> FinishedRun:
        data = read_back(run._writer)
        if data.info.steps not in accepted_steps(steps):
            raise GradsiftError(
                f"train was asked for {steps} steps and made {data.info.steps} weight updates. "
                "It must follow its `steps` argument: that is how the control is made shorter."
            )
        values = _numbers(returned)
        if self.metric not in values:
            has = f"numbers for {', '.join(values)}" if values else f"{returned!r:.60}"
            raise GradsiftError(
                f"train must return a dict with a number for {self.metric!r}. It returned {has}."
            )
        end = data.steps[-1].step
        logged = {metric.name for metric in data.metrics if metric.step >= end}
        for name in [name for name in values if name not in logged]:
            run._writer.put(Metric(end, name, values[name]))
        return FinishedRun.of(read_back(run._writer), values[self.metric])


def _numbers(returned: object) -> dict[str, float]:
    found = {}
    for name, value in returned.items() if isinstance(returned, Mapping) else ():
        try:
            found[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            continue
    return found
