"""Tells trained weights from freshly drawn ones. Freezing suits only the first kind.

Initialisers draw elements independently, so the rows' mean squares vary only by chance. Training
makes some rows and columns much heavier than others.
"""

from __future__ import annotations

import dataclasses

from torch import Tensor

from gradsift.attach.compat import shards
from gradsift.attach.model.target import Target
from gradsift.records import Model

_SMALLEST_SIDE = 16
_LARGEST_SIDE = 256
# Variance over that of chance. With 16 rows, chance alone exceeds this about once in 10,000.
_UNEVEN = 3.0


def with_trained_flags(model: Model, target: Target) -> Model:
    parameters = tuple(
        dataclasses.replace(parameter, trained=_looks_trained(tensor) if parameter.size else None)
        for parameter, tensor in zip(model.parameters, target.parameters, strict=True)
    )
    return dataclasses.replace(model, parameters=parameters)


def _looks_trained(weight: Tensor) -> bool | None:
    if weight.dim() < 2 or weight.is_sparse:
        return None
    corner = (
        shards.local(weight).detach()[:_LARGEST_SIDE, :_LARGEST_SIDE].flatten(1)[:, :_LARGEST_SIDE]
    )
    squares = corner.cpu().abs().float().square_()
    squares = squares[squares.any(dim=1)]  # An embedding's padding row starts at zero.
    if min(squares.shape) < _SMALLEST_SIDE:
        return None
    return any(
        bool(squares.mean(dim).var() > _UNEVEN * squares.var() / squares.shape[dim])
        for dim in (0, 1)
    )
