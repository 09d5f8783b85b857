"""Highway-BP through the time steps of GRUs and LSTMs."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gradsift.attach.compat.backward.engine import is_transformed
from gradsift.attach.compat.recurrent import Recurrence
from gradsift.attach.hooks.recurrent import RecurrenceWatch
from gradsift.highway import recurrent
from gradsift.highway.passes import Gradients, Passes
from gradsift.perforate.mechanisms.base import RunContext
from gradsift.perforate.mechanisms.truncate.adaptive_k import AdaptiveK
from gradsift.policy import Truncate
from gradsift.records import Level, label


class RecurrentTruncation:
    """Gives each call of the chosen recurrent layers Highway-BP's backward pass."""

    def __init__(self, context: RunContext, adaptive_k: AdaptiveK) -> None:
        self._context = context
        self._adaptive_k = adaptive_k
        self._watch = RecurrenceWatch(context.target, self._on_call, self._on_declined)
        self._levels: dict[str, recurrent.MutableLevel] = {}
        # The layers that were called in this step, with their sequences' length.
        self._lengths: dict[str, int] = {}
        self._ever_called: set[str] = set()

    def install(self, actions: Sequence[Truncate]) -> None:
        self._levels, self._lengths = {}, {}
        for action in actions:
            level = recurrent.MutableLevel(self._adaptive_k.level(action), self._in_training_pass)
            self._levels |= dict.fromkeys(action.modules, level)
        self._watch.watch(self._levels)

    def check(self, action: Truncate, passes: Passes) -> None:
        layers = self.truncated(action)
        if not layers:
            return
        current, (first, gamma) = self._levels[layers[0]], self._adaptive_k.level(action)

        def at(k: int | None) -> Gradients:
            current.level = Level(k, gamma)
            return passes.gradients()

        length = max(self._lengths[layer] for layer in layers)
        levels = ((k, at(k)) for k in range(first or 0, length + 1))
        parameters = self._context.target.parameters_in(layers)
        self._adaptive_k.check(action, at(None), levels, parameters, length)
        current.level = self._adaptive_k.level(action)

    def truncated(self, action: Truncate) -> list[str]:
        """Those of its layers that have been called in this step."""
        return [layer for layer in action.modules if layer in self._lengths]

    def warn_of_unseen_layers(self) -> None:
        target = self._context.target
        for layer in self._levels.keys() - self._ever_called:
            if target.gradients(target.parameters_in([layer])):
                self._on_declined(layer, "its call bypasses module hooks or torch's own forward")

    def _in_training_pass(self) -> bool:
        return self._context.backward.in_training_pass

    def _on_call(self, layer: str, call: Recurrence) -> tuple[Tensor, ...]:
        if is_transformed():
            return call.native()
        self._ever_called.add(layer)
        self._lengths[layer] = max(call.length, self._lengths.get(layer, 0))
        return recurrent.run(call, self._levels[layer])

    def _on_declined(self, layer: str, why: str) -> None:
        if is_transformed():
            return
        self._ever_called.add(layer)
        self._context.warn_once(
            f"{label(layer)} uses PyTorch's own backward pass, not Highway-BP, because {why}."
        )
