"""Clears `requires_grad` while the model's forward call runs, so that no graph is recorded."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Literal

from torch import Tensor, nn

from gradsift.attach.compat.backward import checkpoints
from gradsift.attach.compat.backward.engine import EngineCall
from gradsift.attach.compat.compiled.cache import recheck_parameters
from gradsift.attach.compat.patches import CHECKPOINT_FRAME
from gradsift.perforate.mechanisms.base import RunContext
from gradsift.perforate.mechanisms.skip.recompile_budget import RecompileBudget
from gradsift.policy import StepPlan

#: `never` once the loop has needed a skipped parameter's derivative. `always` is how version 0.1.0
#: skipped, and a run that it saved goes on that way: torch picks some kernels by the flags.
FlagUse = Literal["by rule", "never", "always"]

_NEEDED = (
    "The loop asked for a derivative with respect to a frozen parameter, but the policy had "
    "cleared its requires_grad in the forward pass, so that derivative is missing. From now on the "
    "flags stay as they are. To keep them from the start, add clear_flags: false to the freeze "
    "rules."
)


class ClearedFlags:
    """An extra saving on top of the cut at backward time, which is right with or without it."""

    def __init__(self, context: RunContext) -> None:
        self.use: FlagUse = "by rule"
        #: The parameters whose flags this step clears.
        self.numbers: frozenset[int] = frozenset()
        #: Whether any call of the model has been seen since they were chosen.
        self.called = False
        self._context = context
        self._target = context.target
        self._inside: weakref.WeakKeyDictionary[nn.Module, list[Tensor]] = (
            weakref.WeakKeyDictionary()
        )
        self._budget = RecompileBudget(context)
        self._compiled_owners: list[nn.Module] = []
        # The flags that are cleared now, if a call is running, and those of the latest call.
        self._cleared: list[Tensor] | None = None
        self._latest: list[Tensor] = []
        self._thread = 0

    def wanted(self, plan: StepPlan) -> frozenset[int]:
        if self._target.sharded:
            return plan.skipped
        if self.use == "never":
            return frozenset()
        return plan.skipped if self.use == "always" else plan.cleared

    def install(self, numbers: frozenset[int]) -> None:
        if self._target.compiled:
            numbers = self._budget.allowed(numbers)
        self._context.forward.listen(self, on=bool(numbers))
        number = self._target.parameter_number
        self._compiled_owners = [
            module
            for module in (self._target.modules if self._target.compiled else ())
            if not numbers.isdisjoint(map(number, module.parameters(recurse=False)))
        ]
        if numbers is not self.numbers and numbers != self.numbers:
            CHECKPOINT_FRAME.stop(self._on_checkpoint)
            if numbers:
                CHECKPOINT_FRAME.listen_to_results(self._on_checkpoint)
            self.numbers, self.called, self._latest = numbers, False, []
            self._inside.clear()

    def enter(self, module: nn.Module | None) -> None:
        self.called, self._thread = True, threading.get_ident()
        if module is None:
            training = any(one.training for one in self._target.modules)
            parameters = [self._target.parameters[number] for number in self.numbers]
        else:
            training, parameters = module.training, self._parameters_in(module)
        # A pass in eval mode is rarely for training. FSDP2 has no other way to skip, though.
        clears = training or self._target.sharded or self.use == "always"
        self._latest = self._cleared = self._clear(parameters if clears else [])

    def leave(self) -> None:
        self._restore(self._cleared or [])
        self._cleared = None

    def latest_ids(self) -> set[int]:
        """The ids of the parameters whose flags the latest call cleared."""
        return {*map(id, self._latest)}

    @contextlib.contextmanager
    def all_cleared(self) -> Iterator[None]:
        cleared = self._clear([self._target.parameters[number] for number in self.numbers])
        try:
            yield
        finally:
            self._restore(cleared)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For a backward pass in the middle of a call, as in a compiled training step."""
        cleared = self._cleared or []
        self._restore(cleared)
        try:
            yield
        finally:
            self._clear(cleared)

    def on_other_pass(self, call: EngineCall) -> None:
        """Stop clearing flags for good if a pass that is not for training needs them."""
        if self.use != "by rule" or self._target.sharded:
            return
        skippable = self._context.planner.schedule.skippable
        number = self._target.parameter_number
        if call.inputs and skippable.isdisjoint(map(number, call.inputs)):
            return
        missing = self.latest_ids()
        if missing and (not call.inputs or not missing.isdisjoint(map(id, call.inputs))):
            self._context.warn_once(_NEEDED)
        self.use = "never"
        self.install(frozenset())

    def _parameters_in(self, module: nn.Module) -> list[Tensor]:
        """Only these, as a loop may call the layers one by one, thousands of times in a step."""
        if module not in self._inside:
            own = self.numbers.intersection(map(self._target.parameter_number, module.parameters()))
            self._inside[module] = [self._target.parameters[number] for number in own]
        return self._inside[module]

    def _on_checkpoint(self, result: None, frame: Any, *_: Any, **__: Any) -> None:
        if self._cleared is not None and self._thread == threading.get_ident():
            checkpoints.recompute_within(frame, functools.partial(self._again, self._cleared))

    @contextlib.contextmanager
    def _again(self, parameters: list[Tensor]) -> Iterator[None]:
        """A checkpoint that recomputes under other flags raises, or gives a wrong gradient."""
        outer, self._cleared, cleared = self._cleared, parameters, self._clear(parameters)
        try:
            with self._context.forward.ignored():
                yield
        finally:
            self._restore(cleared)
            self._cleared = outer

    def _clear(self, parameters: list[Tensor]) -> list[Tensor]:
        cleared = [one for one in parameters if one.requires_grad and not nn.parameter.is_lazy(one)]
        for parameter in cleared:
            parameter.requires_grad = False
        recheck_parameters(self._compiled_owners if cleared else ())
        return cleared

    def _restore(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            parameter.requires_grad = True
        recheck_parameters(self._compiled_owners if parameters else ())
