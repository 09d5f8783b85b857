"""Tells trained weights from freshly drawn ones. Freezing suits only the first kind.

Initialisers draw elements independently, so the rows' mean squares vary only by chance. Training
makes some rows and columns much heavier than others.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradsift.attach.compat import shards
from gradsift.attach.device.clock import Clock
from gradsift.attach.model.target import Target
from gradsift.records import Model

_SMALLEST_SIDE = 16
_LARGEST_SIDE = 256
# Variance over that of chance. With 16 rows, chance alone exceeds this about once in 10,000.
_UNEVEN = 3.0


def with_trained_flags(model: Model, target: Target) -> Model:
    clock = Clock(target.anchor)
    corners = [
        _corner(tensor) if parameter.size else None
        for parameter, tensor in zip(model.parameters, target.parameters, strict=True)
    ]
    # All before any is read, so that a device is waited for once.
    fetched = [None if one is None else clock.fetch(one, fresh=True) for one in corners]
    flags = [
        None if one is None or values is None else _looks_trained(values().reshape(one.shape))
        for one, values in zip(corners, fetched, strict=True)
    ]
    parameters = tuple(
        dataclasses.replace(parameter, trained=flag)
        for parameter, flag in zip(model.parameters, flags, strict=True)
    )
    return dataclasses.replace(model, parameters=parameters)


def _corner(weight: Tensor) -> Tensor | None:
    if weight.dim() < 2 or weight.is_sparse:
        return None
    rows = shards.local(weight).detach()[:_LARGEST_SIDE, :_LARGEST_SIDE]
    return rows.flatten(1)[:, :_LARGEST_SIDE]


@np.errstate(all="ignore")
def _looks_trained(corner: NDArray[Any]) -> bool | None:
    squares = np.abs(corner).astype(float) ** 2
    squares = squares[squares.any(axis=1)]  # An embedding's padding row starts at zero.
    if min(squares.shape) < _SMALLEST_SIDE:
        return None
    chance = _UNEVEN * squares.var(ddof=1)
    return any(squares.mean(axis).var(ddof=1) > chance / squares.shape[axis] for axis in (0, 1))
