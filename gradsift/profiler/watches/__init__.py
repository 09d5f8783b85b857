"""Looks for faults that the gradients' statistics cannot show. To add a watch, list it here."""

from __future__ import annotations

from gradsift.profiler.watches.activations import ActivationReader
from gradsift.profiler.watches.base import Watch
from gradsift.profiler.watches.clearing import ClearingWatch
from gradsift.profiler.watches.first_graph import FirstGraphWatch
from gradsift.profiler.watches.modes import EvalModeWatch
from gradsift.profiler.watches.nonfinite import NonFiniteWatch
from gradsift.profiler.watches.scaler import ScalerWatch

WATCHES: list[type[Watch]] = [
    ClearingWatch,
    NonFiniteWatch,
    ScalerWatch,
    EvalModeWatch,
    FirstGraphWatch,
    ActivationReader,
]
