"""Notices torch's gradient clipping, and how large the gradients were before it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor

from gradsift.attach.compat import autograd, shards
from gradsift.attach.compat.patches import CLIP_BY_NORM, CLIP_BY_VALUE
from gradsift.attach.model.target import Target


class Clip(NamedTuple):
    """One call. It changes the gradients if `size` is over `limit`."""

    size: SupportsFloat
    limit: SupportsFloat
    by_norm: bool
    #: The numbers of the model's parameters that it is about. Some may have no gradient.
    parameters: list[int]
    #: For the size of one rank's part alone: the order of the norm by which the parts add up.
    order: float | None = None


class ClipWatch:
    """Calls `guarded(action, ...)` for each clipping call, and the action calls `report`."""

    def __init__(
        self, target: Target, guarded: Callable[..., Any], report: Callable[[Clip], None]
    ) -> None:
        self._target = target
        self._guarded = guarded
        self._report = report
        self._patches = dict.fromkeys(CLIP_BY_NORM, target.error_handler.wrap(self._on_norm))
        self._patches[CLIP_BY_VALUE] = target.error_handler.wrap(self._on_value)
        for patch, listener in self._patches.items():
            patch.listen(listener)

    def remove(self) -> None:
        for patch, listener in self._patches.items():
            patch.stop(listener)

    def _on_norm(self, *args: Any, **kwargs: Any) -> None:
        self._on_call(self._by_norm, _named(("parameters", "max_norm", "total_norm"), args, kwargs))

    def _on_value(self, *args: Any, **kwargs: Any) -> None:
        self._on_call(self._by_value, _named(("parameters", "clip_value"), args, kwargs))

    def _on_call(self, action: Callable[[dict[str, Any]], None], given: dict[str, Any]) -> None:
        """Another thread clips its own model, unless it is one of a device's backward pass."""
        target = self._target
        on_device = autograd.in_backward() and not target.anchor.is_cpu
        if on_device or threading.get_ident() == target.thread:
            self._guarded(action, given)

    def _by_norm(self, given: dict[str, Any]) -> None:
        if "total_norm" not in given:
            return
        numbers, held = self._clipped(given["parameters"]), self._target.parameters
        if any(held[number].grad is not None for number in numbers):
            size = torch.as_tensor(given["total_norm"])
            order = shards.norm_order(size)
            self._report(Clip(shards.local(size), given["max_norm"], True, numbers, order))

    def _by_value(self, given: dict[str, Any]) -> None:
        if "clip_value" not in given:
            return
        if gradients := self._target.gradients(self._clipped(given["parameters"])):
            largest = [
                torch.linalg.vector_norm(part, math.inf) if part.numel() else part.new_zeros(())
                for part in (shards.local(gradient).detach() for gradient in gradients.values())
            ]
            size = torch.stack([value.to(largest[0].device, torch.float32) for value in largest])
            order = math.inf if self._target.sharded else None
            self._report(Clip(size.max(), given["clip_value"], False, [*gradients], order))

    def _clipped(self, parameters: Any) -> list[int]:
        """The model's parameters that a call is about."""
        target = self._target
        if isinstance(parameters, Tensor | list | tuple):
            return target.parameter_numbers(
                [parameters] if isinstance(parameters, Tensor) else parameters
            )
        # Reading a generator would use it up.
        return [*target.gradients(target.parameter_numbers(target.parameters))]


def _named(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names, args, strict=False)) | kwargs
