"""Watches the time from an update, or a micro-batch, to the next training forward pass.

What is not evaluation there is time spent waiting for data. The watch stops listening as that
forward pass begins.
"""

from __future__ import annotations

import dataclasses
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gradsift.attach.compat import autograd
from gradsift.attach.compat.compiled.calls import CompiledCall
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target

_MOST_UNKNOWN = 8


@dataclass
class DataWait:
    """The time before one training forward pass, with any evaluation in it."""

    opened: Stamp
    #: The start of the first evaluation pass, and the end of the last.
    evaluation: list[Stamp] = field(default_factory=list)
    #: The start of the training forward pass.
    closed: Stamp | None = None

    def evaluation_s(self) -> float:
        return self.evaluation[-1].since(self.evaluation[0]) if self.evaluation else 0.0

    def data_s(self) -> float | None:
        if self.closed is None:
            return None
        return max(0.0, self.closed.since(self.opened) - self.evaluation_s())


class DataWaitTimer:
    """Times each wait for data, by listening for the module call that ends it.

    It calls `before_forward` just before a training forward pass that it sees.
    """

    def __init__(self, target: Target, clock: Clock, before_forward: Callable[[], object]) -> None:
        self._before_forward = before_forward
        # The compiled calls in this wait that are not known to be the model's, without arguments.
        self._unknown: deque[CompiledCall] = deque(maxlen=_MOST_UNKNOWN)
        # Whether a module that is not known to be the model's has been called in this wait.
        self._saw_other = False
        self._target = target
        self._clock = clock
        self._thread = threading.get_ident()
        self._data_wait: DataWait | None = None
        self._evaluating: object = None
        self._listener = ModuleListener(
            target.error_handler.wrap(self._on_enter),
            target.error_handler.wrap(self._on_leave),
            enter_compiled=target.error_handler.wrap(self._on_compiled),
        )

    def start(self, data_waits: list[DataWait]) -> None:
        """Begin to time a wait, and add it to a step's waits."""
        self.remove()
        self._thread = threading.get_ident()
        self._unknown.clear()
        self._saw_other = False
        self._listener.start()
        self._data_wait = DataWait(self._clock.stamp())
        data_waits.append(self._data_wait)

    def remove(self) -> None:
        self._listener.stop()
        self._data_wait, self._evaluating = None, None

    def notice_hidden_forward(self) -> None:
        """At a backward pass: if no module call led to it, a compiled function hid them."""
        if self._data_wait is not None and threading.get_ident() == self._thread:
            for call in self._unknown:
                self._target.compiled_parts.add_function(call, self._target.modules)

    def _on_compiled(self, call: CompiledCall) -> None:
        if self._evaluating is not None or threading.get_ident() != self._thread:
            return
        target = self._target
        if self._data_wait is None or self._clock.capturing:
            self.remove()
        elif target.runs_model(call):
            if (module := target.own_module(call.module)) is not None:
                target.compiled_parts.add_call(call, module)
            self._enter(self._data_wait, call)
            call.endings.append(target.error_handler.wrap(lambda: self._on_leave(call, None)))
        elif autograd.in_training_pass():
            self._unknown.append(dataclasses.replace(call, args=(), kwargs={}))

    def _on_enter(self, module: nn.Module) -> None:
        if self._evaluating is not None or threading.get_ident() != self._thread:
            return
        target = self._target
        if self._clock.capturing:
            self.remove()
        elif self._data_wait and (
            target.module_number(module) is not None
            or target.notice_compiled(module)
            or target.is_wrapper(module)
        ):
            self._enter(self._data_wait, module)
        elif not self._saw_other and autograd.in_training_pass():
            self._saw_other = True
            self._before_forward()  # It may be a layer that has just joined the model.
            if self._data_wait and target.module_number(module) is not None:
                self._enter(self._data_wait, module)

    def _enter(self, data_wait: DataWait, module: nn.Module | CompiledCall) -> None:
        # Under `no_grad`, a frozen backbone or a reentrant checkpoint is still training.
        if autograd.in_training_pass() or (isinstance(module, nn.Module) and _all_frozen(module)):
            data_wait.closed = self._clock.stamp()
            self.remove()
            self._before_forward()
            return
        self._evaluating = module
        if not data_wait.evaluation:
            data_wait.evaluation = [self._clock.stamp()]

    def _on_leave(self, module: object, output: Any) -> None:
        if module is not self._evaluating or self._data_wait is None:
            return
        self._evaluating = None
        self._data_wait.evaluation[1:] = [self._clock.stamp()]


def _all_frozen(module: nn.Module) -> bool:
    first = next(module.parameters(), None)
    return first is not None and not any(p.requires_grad for p in module.parameters())
