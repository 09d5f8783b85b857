"""What an applied run puts in a checkpoint: plain values that `weights_only=True` loads."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from gradsift.errors import GradsiftError
from gradsift.records import Branch, Model


@dataclass(frozen=True)
class Structure:
    """What the first step showed."""

    model: Model
    #: Parameters that must go on requiring a gradient, as they feed a reentrant checkpoint.
    feeding: frozenset[int] = frozenset()


class _Saved(BaseModel):
    format: Literal[1]
    step: NonNegativeInt
    #: Each branch's own parameters. None if no step has been seen.
    branches: dict[str, list[str]] | None
    feeding: list[str]


def save(step: int, structure: Structure | None) -> dict[str, Any]:
    saved = _Saved(format=1, step=step, branches=None, feeding=[])
    if structure is not None:
        names = [parameter.name for parameter in structure.model.parameters]
        saved.branches = {
            branch.name: [names[number] for number in branch.parameters]
            for branch in structure.model.branches or ()
        }
        saved.feeding = [names[number] for number in sorted(structure.feeding)]
    return saved.model_dump()


def restore(state: object, model: Model) -> tuple[int, Structure | None]:
    try:
        saved = _Saved.model_validate(state)
    except ValidationError:
        raise GradsiftError(
            "This is not the state of an applied run, or it is from a newer gradsift. "
            "Pass what run.state_dict() returned."
        ) from None
    if saved.branches is None:
        return saved.step, None
    numbers = {parameter.name: number for number, parameter in enumerate(model.parameters)}
    used = {*saved.branches, *saved.feeding}.union(*saved.branches.values())
    if unknown := used.difference(numbers, model.modules):
        raise GradsiftError(
            f"The state is from another model: this one has no {min(unknown)!r}. "
            "Load the checkpoint's own model, or resume with start_step= instead."
        )
    branches = tuple(
        Branch(name, tuple(numbers[parameter] for parameter in parameters))
        for name, parameters in saved.branches.items()
    )
    feeding = frozenset(numbers[name] for name in saved.feeding)
    return saved.step, Structure(dataclasses.replace(model, branches=branches), feeding)
