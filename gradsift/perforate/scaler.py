"""Keeps a `GradScaler` working when a policy leaves one of its optimizers with no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradsift.attach.compat.patches import UNSCALE
from gradsift.attach.model.target import Target


class ScalerSupport:
    """A scaler asserts that it checked some gradient for overflow. This records a passed check."""

    def __init__(self, target: Target, is_skipping: Callable[[], bool]) -> None:
        self._target = target
        self._is_skipping = is_skipping

    def listen(self) -> None:
        UNSCALE.listen_to_results(self._on_unscaled)

    def stop(self) -> None:
        UNSCALE.stop(self._on_unscaled)

    def _on_unscaled(
        self,
        checks: dict[Any, Tensor],
        scaler: GradScaler,
        optimizer: Optimizer,
        inverse_scale: Tensor,
        no_overflow: Tensor,
        *_: Any,
    ) -> None:
        if checks or not self._is_skipping():
            return
        held = (one for group in optimizer.param_groups for one in group["params"])
        if any(self._target.parameter_number(one) is not None for one in held):
            checks[no_overflow.device] = no_overflow
