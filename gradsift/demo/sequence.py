"""The whole loop: profile, recommend, then train the baseline, the policy and the control."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from gradsift import advisor
from gradsift.advisor.comparison import Outcome, outcome
from gradsift.api import advise
from gradsift.demo.text import python_reference
from gradsift.demo.workload import Recipe, Training, keep_freed_memory
from gradsift.perforate import apply
from gradsift.policy import Policy
from gradsift.policy.schema import FORMAT
from gradsift.profiler import profile
from gradsift.records import RunData
from gradsift.store import read_run

HELD_OUT = "held_out_loss"
# A model this small only loses by more.
_MOST_THREADS = 2

#: Given a stage's name and its number of steps, it yields once for each step.
Progress = Callable[[str, int], Iterable[object]]


@dataclass(frozen=True)
class Result:
    profile_id: int
    policy_file: str
    baseline: Outcome
    policy: Outcome
    control: Outcome
    predicted_saving: float
    measured_saving: float


def run_demo(db: Path, recipe: Recipe, progress: Progress) -> Result:
    keep_freed_memory()
    torch.set_num_threads(min(_MOST_THREADS, torch.get_num_threads()))
    text = python_reference()

    watched = Training(recipe, text, recipe.steps)
    with profile(
        watched.model, watched.optimizer, db=db, name="demo-profile", steps=recipe.profiled_steps
    ) as profiled:
        for _ in progress("profile", recipe.profiled_steps):
            profiled.log(loss=watched.step())
    recommended, _ = advise(db, profiled.id, recipe.steps)
    names = (db.with_name(f"demo-policy-{number}.yaml") for number in itertools.count(1))
    policy_file = next(name for name in names if not name.exists())
    recommended.save(policy_file)

    def train(stage: str, steps: int, policy: Policy | Path) -> RunData:
        training = Training(recipe, text, steps)
        with apply(
            training.model,
            training.optimizer,
            policy,
            total_steps=steps,
            db=db,
            name=f"demo-{stage}",
        ) as run:
            for _ in progress(stage, steps):
                run.log(loss=training.step())
            run.log(**{HELD_OUT: training.held_out_loss()})
        return read_run(db, run.id)

    # The baseline is a run of its own: timed under the profiler, it would flatter the policy.
    plain = Policy(format=FORMAT, rules=())
    baseline = train("baseline", recipe.steps, plain)
    compared = advisor.compare(baseline, train("policy", recipe.steps, policy_file))
    control = train("control", round(recipe.steps * (1 - compared.measured_saving)), plain)
    return Result(
        profile_id=profiled.id,
        policy_file=str(policy_file),
        baseline=compared.a,
        policy=compared.b,
        control=outcome(control),
        predicted_saving=compared.predicted_saving or 0.0,
        measured_saving=compared.measured_saving,
    )
