"""What an applied run puts in a checkpoint: values and tensors that `weights_only=True` loads.

Parameters go by name, so the state does not depend on their order.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError
from torch import Tensor

from gradsift.errors import GradsiftError
from gradsift.perforate.mechanisms.skip.flags import FlagUse
from gradsift.perforate.planner import PlannerState
from gradsift.perforate.structure import Structure
from gradsift.policy import History
from gradsift.policy.guards import GuardState
from gradsift.records import Branch, Model


@dataclass(frozen=True)
class RunState:
    """All that an applied run needs to resume. Parameters are indices here."""

    step: int
    structure: Structure | None
    planner: PlannerState
    #: The keys that the mechanisms gave.
    mechanisms: dict[str, Any]


class _SavedStructure(BaseModel):
    """A `Structure` as it is saved."""

    #: In execution order.
    layers: list[str]
    #: Each branch's own parameters.
    branches: dict[str, list[str]]
    joins: list[str]
    trainable: list[str]
    unused: list[str]
    feeding: list[str]


class _SavedRows(BaseModel):
    """What the `rows` rule remembers."""

    #: The step at which the run began.
    first_step: NonNegativeInt | None = None
    #: For each layer that has had enough zero rows: the latest step at which it had.
    gained: dict[str, NonNegativeInt] = {}
    #: A step, and how many samples of rows were drawn in it.
    samples: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)


class _SavedState(BaseModel):
    """A `RunState` as it is saved. The keys are a released format, so they keep their spelling."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    format: Literal[1]
    step: NonNegativeInt
    #: None if no step has been seen.
    structure: _SavedStructure | None
    #: The last norm, its moving average, and that of its square.
    norms: dict[str, tuple[float, float, float]]
    #: `History.skips`.
    rests: dict[str, tuple[int, int]]
    late: list[tuple[int, dict[str, float]]]
    brakes: GuardState
    losses: list[float]

    # The mechanisms' keys.
    stale: dict[str, Tensor] = {}
    #: When `requires_grad` is cleared. A state from version 0.1.0 has no such key.
    flags: FlagUse = "always"
    #: By a `highway` rule's place in the file: the k that it has risen to.
    risen: dict[int, NonNegativeInt] = {}
    rows: _SavedRows = _SavedRows()


def save(state: RunState, model: Model) -> dict[str, Any]:
    names = [parameter.name for parameter in model.parameters]
    planner, history = state.planner, state.planner.history
    rows = np.stack([history.norms, history.averages, history.squares], axis=1)
    stale = {names[number]: one for number, one in state.mechanisms.get("stale", {}).items()}
    return _SavedState(
        format=1,
        step=state.step,
        structure=None if state.structure is None else _named(state.structure, names),
        norms={names[n]: rows[n].tolist() for n in np.flatnonzero(~np.isnan(rows).all(axis=1))},
        rests=history.skips,
        late=[(at, {names[n]: norm for n, norm in norms.items()}) for at, norms in planner.late],
        brakes=planner.guard_state,
        losses=planner.losses,
        **{"flags": "by rule"} | state.mechanisms | {"stale": stale},
    ).model_dump()


def restore(state: object, model: Model) -> RunState:
    try:
        saved = _SavedState.model_validate(state)
    except ValidationError:
        raise GradsiftError(
            "This is not the state of an applied run, or it is from a newer gradsift. "
            "Pass what run.state_dict() returned."
        ) from None
    numbers = {parameter.name: number for number, parameter in enumerate(model.parameters)}
    _refuse_other_model(saved, model, numbers)
    rows = np.full((3, len(numbers)), np.nan)
    for name, values in saved.norms.items():
        rows[:, numbers[name]] = values
    planner = PlannerState(
        history=History(rows[0], rows[1], rows[2], saved.rests),
        late=[(at, {numbers[n]: norm for n, norm in norms.items()}) for at, norms in saved.late],
        guard_state=saved.brakes,
        losses=saved.losses,
    )
    structure = None if saved.structure is None else _numbered(saved.structure, model, numbers)
    stale = {numbers[name]: gradient for name, gradient in saved.stale.items()}
    return RunState(saved.step, structure, planner, dict(saved) | {"stale": stale})


def _refuse_other_model(saved: _SavedState, model: Model, numbers: dict[str, int]) -> None:
    used = {*saved.norms, *saved.stale}.union(*(norms for _, norms in saved.late))
    known = saved.structure
    if known is not None:
        used.update(known.feeding, *known.branches.values())
    problems = [f"this one has no {name!r}" for name in sorted(used.difference(numbers))]
    if known is not None:
        unknown = {*known.branches, *known.layers, *known.joins}.difference(model.modules)
        problems += [f"this one has no {name!r}" for name in sorted(unknown)]
        problems += [f"it has no {name!r}" for name in model.layers if name not in known.layers]
    problems += [
        f"its {name!r} has another size"
        for name, gradient in saved.stale.items()
        if name in numbers and model.parameters[numbers[name]].size not in (0, gradient.numel())
    ]
    if problems:
        raise GradsiftError(
            f"The state is from another model: {problems[0]}. "
            "Load the checkpoint's own model, or resume with start_step= instead."
        )


def _named(structure: Structure, names: list[str]) -> _SavedStructure:
    model = structure.model
    return _SavedStructure(
        layers=list(model.layers),
        branches={b.name: [names[number] for number in b.parameters] for b in model.branches or ()},
        joins=list(model.joins or ()),
        trainable=[parameter.name for parameter in model.parameters if parameter.trainable],
        unused=[parameter.name for parameter in model.parameters if parameter.unused],
        feeding=[names[number] for number in sorted(structure.before_checkpoints)],
    )


def _numbered(saved: _SavedStructure, model: Model, numbers: dict[str, int]) -> Structure:
    trainable, unused = set(saved.trainable), set(saved.unused)
    model = dataclasses.replace(
        model,
        parameters=tuple(
            dataclasses.replace(p, trainable=p.name in trainable, unused=p.name in unused)
            for p in model.parameters
        ),
        layers=tuple(saved.layers),
        joins=tuple(saved.joins),
        branches=tuple(
            Branch(name, tuple(numbers[parameter] for parameter in parameters))
            for name, parameters in saved.branches.items()
        ),
    )
    return Structure(model, frozenset(numbers[name] for name in saved.feeding))
