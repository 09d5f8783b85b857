"""`gradsift trial`: a trial whose runs are processes of an unedited script."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradsift.advisor.comparison.metric_names import best_held_out, is_bookkeeping
from gradsift.advisor.comparison.outcomes import curves
from gradsift.advisor.comparison.quality import is_at_the_end
from gradsift.advisor.recommendation.limits import FEWEST_STEPS
from gradsift.api import advise
from gradsift.errors import GradsiftError, say
from gradsift.policy import Policy
from gradsift.policy.schema import to_text, write
from gradsift.records import RunData
from gradsift.store import locate, read_run
from gradsift.trials import progress
from gradsift.trials.folder import TrialFolder, named_files
from gradsift.trials.messages import Report, Request
from gradsift.trials.procedure import FinishedRun, Task, accepted_steps, most_runs
from gradsift.trials.process import last_lines
from gradsift.trials.ranks import Ranks
from gradsift.trials.status import TrialStatus

STEPS, SEED = "{steps}", "{seed}"
_MOST_PROFILED = 1000


@dataclass(frozen=True)
class Command:
    """A script, and the options of `gradsift trial` that say how to run it."""

    script: Path
    arguments: Sequence[str]
    total_steps: int
    seeds: int
    db: str | None
    models: Sequence[str]
    metric: str | None
    #: The regular expression that finds the metric in the script's output.
    pattern: str | None

    def has(self, placeholder: str) -> bool:
        return any(placeholder in argument for argument in self.arguments)

    def request(self, name: str, steps: int, seed: int, **more: Any) -> Request:
        filled = [one.replace(STEPS, str(steps)).replace(SEED, str(seed)) for one in self.arguments]
        return Request(
            script=str(self.script),
            arguments=filled,
            db=self.db,
            name=name,
            total_steps=steps,
            models=list(self.models),
            seed=None if self.has(SEED) else seed,
            **more,
        )


class ScriptRunner:
    """Runs the script for each task, checks that it did as it was asked, and keeps the result."""

    def __init__(self, command: Command, ranks: Ranks) -> None:
        self.path = locate(command.db)
        self.metric = command.metric
        #: The policy on trial, which every run checks against its model before it trains.
        self.policy: Policy | None = None
        settings = command.arguments, command.total_steps, command.models, ranks.count
        self.folder = TrialFolder(command.script, self.path, settings)
        self.policy_file = self.folder.path / "policy.yaml"
        self.status = TrialStatus(self.path, self.folder.key, command.script.name)
        self._command = command
        self._ranks = ranks
        self._pattern = command.pattern and (command.metric, command.pattern)

    def recommend(self) -> tuple[Policy, str]:
        """The policy for the start of a full run, and why. One with rules is in `policy_file`."""
        kept = self.folder.finished("profile")
        if kept is not None and self.policy_file.exists():
            return Policy.load(self.policy_file), f"trying {self.policy_file}, kept from before."
        data = self._profile() if kept is None else kept[0]
        policy, advice = advise(data, self._command.total_steps, "balanced")
        for caution in advice.cautions:
            say(caution)
        if not policy.rules:
            return policy, f"{advice.verdict} The profile is run {data.info.id}."
        write(policy, self.policy_file, replace=True)
        return policy, f"wrote {self.policy_file}. {advice.verdict}"

    def finished(self, task: Task) -> FinishedRun | None:
        kept = self.folder.finished(self._key(task))
        return None if kept is None else self._scored(task, *kept)

    def run(self, task: Task, on_step: Callable[[int], None]) -> FinishedRun:
        assert self.policy is not None
        request = self._command.request(
            task.name,
            task.steps,
            task.seed,
            policy=to_text(task.policy, "json"),
            later_policy=to_text(self.policy, "json"),
            pattern=self._pattern,
        )
        named = named_files(request.arguments)
        report = self._execute(request, on_step)
        runs = [read_run(self.path, run) for run in report.runs]
        data = self._training(task, runs)
        # After training, a script may fit another model in order to evaluate this one.
        since = [one for one in runs if one.info.id >= data.info.id and len(one.steps) > 1]
        finals = {name: float(curve.last) for one in since for name, curve in curves(one).items()}
        # Also if it lacks the metric, as another one can be asked for.
        self.folder.keep(self._key(task), data, finals, report.sources, named)
        return self._scored(task, data, finals)

    def _scored(self, task: Task, data: RunData, finals: Mapping[str, float]) -> FinishedRun:
        metric = self.metric or best_held_out(finals)
        if metric is None or metric not in finals:
            shown = [name for name in finals if not is_bookkeeping(name)]
            raise GradsiftError(f"{self._no_metric(task, shown)} {self._output(task.name)}")
        # For a later run, the comparison is worth more than the time that stopping would save.
        if task.role == "baseline":
            self._check_evaluated(data, metric, task)
        self.metric = metric
        return FinishedRun.of(data, finals[metric])

    def _log(self, name: str) -> Path:
        return self.folder.path / f"{name}.log"

    def _output(self, name: str) -> str:
        return last_lines(self._log(name))

    def _key(self, task: Task) -> object:
        return to_text(task.policy, "json"), task.steps, task.seed, self._pattern

    def _profile(self) -> RunData:
        total = self._command.total_steps
        steps = max(FEWEST_STEPS, min(_MOST_PROFILED, total // 10))
        request = self._command.request("trial-profile", total, 0, profiled_steps=steps)
        named = named_files(request.arguments)
        runs = most_runs(self._command.seeds)
        self.status.plan(runs)
        self.status.start("profile", 0, steps)
        with progress.profiling(steps, total, runs) as on_step:
            report = self._execute(request, on_step)
        data = read_run(self.path, report.runs[-1])
        if report.steps < min(steps, accepted_steps(total).start):
            raise _other_length(total, str(report.steps))
        self.policy_file.unlink(missing_ok=True)  # It came from an earlier profile.
        self.folder.keep("profile", data, {}, report.sources, named)
        self.status.finish(data.info.id)
        return data

    def _execute(self, request: Request, on_step: Callable[[int], None]) -> Report:
        """Returns once the script has ended well, or its profile is stored."""
        with self._ranks.start(request, self._log(request.name)) as process:
            while (code := process.wait()) is None:
                report = process.report
                on_step(report.steps)
                self.status.stored_as(max(report.runs, default=0))
                if report.profiled or self._problem(request, report):
                    self._ranks.stop()
                    break
        self.status.stored_as(max(process.report.runs, default=0))
        if problem := self._problem(request, process.report):
            raise problem
        if code and not process.report.profiled:
            raise process.crash(f"The run {request.name}")
        self._ranks.wait()
        if not process.report.runs:
            raise GradsiftError(
                f"{self._command.script} trained no model with a torch.optim optimizer in its own "
                f"process, so there is nothing to try a policy on. {self._output(request.name)}"
            )
        on_step(process.report.steps)
        return process.report

    def _problem(self, request: Request, report: Report) -> GradsiftError | None:
        """One that shows while the script is still running."""
        if report.refusal is not None:
            return GradsiftError(report.refusal)
        if report.own_seed is not None and self._command.seeds > 1:
            return GradsiftError(
                f"The script sets its own seed ({report.own_seed}), so every seed of the trial "
                f"would give the same run. Pass it the seed, as in --seed {SEED}. Or pass "
                "--seeds 1 to gradsift, which measures the saving but gives no verdict."
            )
        most = accepted_steps(request.total_steps)[-1]
        if len(report.runs) == 1 and report.steps > most:
            return _other_length(request.total_steps, f"over {most}")
        return None

    def _training(self, task: Task, runs: Sequence[RunData]) -> RunData:
        """The one that has the steps that were asked for."""
        steps = task.steps
        fitting = [data for data in runs if data.info.steps in accepted_steps(steps)]
        if len(fitting) != 1 and len(runs) > 1:
            raise GradsiftError(
                f"The script trained {len(runs)} models or optimizers in turn, for "
                f"{', '.join(str(data.info.steps) for data in runs)} steps. A trial needs exactly "
                f"one that trains for {STEPS}, here {steps}. Have it train one fold or phase."
            )
        if runs[-1].info.status != "finished":
            raise GradsiftError(
                f"The script exited before run {runs[-1].info.id} could be stored whole. Have it "
                f"end without os._exit, and check the database. {self._output(task.name)}"
            )
        if not fitting:
            raise _other_length(steps, str(runs[0].info.steps))
        return fitting[0]

    def _check_evaluated(self, data: RunData, metric: str, task: Task) -> None:
        curve = curves(data).get(metric)
        if curve is not None and not is_at_the_end(data, step := int(curve.steps[-1])):
            raise GradsiftError(
                f"The run {task.name} last gave {metric} after {step + 1} of its {task.steps} "
                "steps. Have the script evaluate after its last step too, whatever their number."
            )

    def _no_metric(self, task: Task, logged: Sequence[str]) -> str:
        if self._pattern:
            return (
                f"The run {task.name} printed no number that --pattern matches after it began to "
                f"train, so it has no {self.metric}."
            )
        lacks = self.metric or "metric whose name marks it as validation, evaluation or test"
        has = (
            f"It logged {', '.join(logged)}. Name one with --metric, or read" if logged else "Read"
        )
        return (
            f"The run {task.name} gave no {lacks}. {has} the script's result on held-out data "
            "from its output, as in --metric val_loss --pattern 'val loss (\\S+)'."
        )


def _other_length(asked: int, made: str) -> GradsiftError:
    return GradsiftError(
        f"The script was asked for {asked} steps and made {made} weight updates. It must train "
        f"afresh for {STEPS} updates, not epochs or batches: that is how the control is made "
        "shorter. Check which of its options sets that, and that it resumes from no checkpoint."
    )
