"""Trains several runs in turns, as a machine's speed can drift by as much as a policy saves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsift.attach.lifecycle.opening import read_back
from gradsift.perforate import apply
from gradsift.policy import Policy
from gradsift.records import RunData
from gradsift.store import Database


class Trainable(Protocol):
    """A training loop that can be advanced one step at a time, and evaluated."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def optimizer(self) -> Optimizer: ...

    @property
    def steps(self) -> int: ...

    def step(self) -> Tensor: ...

    def evaluate(self) -> dict[str, float]: ...


def train_in_turns(
    db: Database,
    trainings: Mapping[str, Trainable],
    policies: Mapping[str, Policy],
    numbers: Iterable[int],
    turn: int = 10,
) -> list[RunData]:
    """The trainings are equally long, and `numbers` counts their steps."""
    runs = {}
    # Each run draws the dropout masks that it would have drawn alone.
    random_states = dict.fromkeys(trainings, torch.get_rng_state())
    [steps] = {training.steps for training in trainings.values()}
    with contextlib.ExitStack() as attached:
        for name, t in trainings.items():
            run = apply(t.model, t.optimizer, policies[name], total_steps=steps, db=db, name=name)
            runs[name] = attached.enter_context(run)
            run._progress = lambda done: None
            run._pause()
        done = 0
        for number in numbers:
            due = number + 1
            if due % turn and due < steps:
                continue
            for name, run in runs.items():
                torch.set_rng_state(random_states[name])
                run._resume()
                for _ in range(done, due):
                    run.log(loss=trainings[name].step())
                run._pause()
                random_states[name] = torch.get_rng_state()
            done = due
        for name, run in runs.items():
            run.log(**trainings[name].evaluate())
    return [read_back(run._writer) for run in runs.values()]
