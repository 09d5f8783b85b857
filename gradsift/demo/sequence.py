"""The whole loop: profile, recommend, then train the baseline, the policy and the control."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from gradsift import advisor
from gradsift.advisor.comparison.outcomes import Outcome, outcome
from gradsift.advisor.comparison.runs import control_steps
from gradsift.api import advise
from gradsift.attach.lifecycle.opening import read_back
from gradsift.demo.text import python_reference
from gradsift.demo.turns import train_in_turns
from gradsift.demo.workload import Recipe, Training, keep_freed_memory
from gradsift.policy import Policy
from gradsift.policy.schema import FORMAT
from gradsift.profiler import profile
from gradsift.records import RunData
from gradsift.store import Database

# A model this small only loses by more.
_MOST_THREADS = 2

#: Given a stage's name and its number of steps, it yields each step's number.
Progress = Callable[[str, int], Iterable[int]]


@dataclass(frozen=True)
class Result:
    """What the demo recommended, and how its baseline, policy and control runs ended."""

    profile_id: int
    policy_file: str
    #: What the advisor said of the profile.
    advice: str
    baseline: Outcome
    policy: Outcome
    control: Outcome
    predicted_saving: float
    measured_saving: float


def run_demo(db: Database, recipe: Recipe, progress: Progress, seed: int = 0) -> Result:
    keep_freed_memory()
    torch.set_num_threads(min(_MOST_THREADS, torch.get_num_threads()))
    text = python_reference()

    watched = Training(recipe, text, recipe.steps, seed)
    with profile(
        watched.model, watched.optimizer, db=db, name="demo-profile", steps=recipe.profiled_steps
    ) as profiled:
        for _ in progress("profile", recipe.profiled_steps):
            profiled.log(loss=watched.step())
    folder = db.parent if isinstance(db, Path) else Path.cwd()
    names = (folder / f"demo-policy-{number}.yaml" for number in itertools.count(1))
    policy_file = next(name for name in names if not name.exists())
    policy, advice = advise(read_back(profiled._writer), recipe.steps, "balanced")
    policy.save(policy_file)

    def train(stage: str, steps: int, policies: Mapping[str, Policy]) -> list[RunData]:
        trainings = {name: Training(recipe, text, steps, seed) for name in policies}
        return train_in_turns(db, trainings, policies, progress(stage, steps))

    # The baseline is a run of its own: timed under the profiler, it would flatter the policy.
    plain = Policy(format=FORMAT, rules=())
    pair = {"demo-baseline": plain, "demo-policy": Policy.load(policy_file)}
    baseline, faster = train("pair", recipe.steps, pair)
    compared = advisor.compare([baseline], [faster])
    fewer = control_steps([baseline], [faster], recipe.steps)
    [control] = train("control", fewer, {"demo-control": plain})
    return Result(
        profile_id=profiled.id,
        policy_file=str(policy_file),
        advice=" ".join([advice.verdict, advice.highway.brief, *advice.cautions]),
        baseline=compared.a,
        policy=compared.b,
        control=outcome(control),
        predicted_saving=compared.predicted_saving or 0.0,
        measured_saving=compared.measured_saving,
    )
