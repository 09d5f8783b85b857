"""On a few steps, measures each module's output, and reads what the backward graph has saved."""

from __future__ import annotations

import functools
import threading
import time
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.operands import version_of
from gradsift.attach.compat.backward.saved_tensors import UnpackHooks
from gradsift.attach.compat.tensors import tensors_in
from gradsift.attach.device.tensors import Values
from gradsift.attach.graph.calls import ModuleCalls
from gradsift.attach.graph.garbage import collector_paused
from gradsift.attach.graph.ops import Backward
from gradsift.attach.graph.pass_selector import PassSelector
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.profiler.watches.base import Watch, WatchContext
from gradsift.profiler.watches.saved import SavedTensorReader
from gradsift.profiler.watches.units import (
    dead_share,
    is_readable,
    output_statistics,
    summarize_output,
)
from gradsift.records import ACTIVATIONS, FP16_RANGE

_MOST_NODES = 20_000
_FP16_MAX = torch.finfo(torch.float16).max


class _Output(NamedTuple):
    """What was read of one module's output."""

    statistics: Values
    dead_share: Values | None
    is_fp16: bool


class ActivationReader(Watch):
    """Reads each module's first call in the step, and the step's first backward graph."""

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._listener = ModuleListener(leave=self._target.error_handler.wrap(self._on_output))
        self._calls: ModuleCalls | None = None
        self._unpack_hooks = UnpackHooks()
        self._thread = 0
        self._outputs: dict[int, _Output] = {}
        # The tensor that was read last, with its version then.
        self._latest: tuple[weakref.ref[Tensor], int, _Output] | None = None
        self._saved: SavedTensorReader | None = None
        self._has_read_graph = False
        self._spent_s = 0.0

    def begin_step(self, step: int) -> None:
        self.remove()
        if self._context.plan.reads_activations(step) and self._sees_modules:
            self._thread = threading.get_ident()
            self._calls = ModuleCalls(self._target)
            self._unpack_hooks = UnpackHooks()
            self._unpack_hooks.start()
            self._listener.start()

    def on_model_changed(self) -> None:
        self._has_read_graph = False
        self.remove()

    def on_backward(self, backward: Backward) -> None:
        calls, target = self._calls, self._target
        self._stop_listening()
        if calls is None or not calls.calls or target.sharded:
            return
        if PassSelector(target, _MOST_NODES).choose(backward.roots).traced:
            self._saved = SavedTensorReader(target, self._clock, calls, self._unpack_hooks)
            with collector_paused():
                self._saved.read(backward.roots, open_folds=not self._has_read_graph)
            self._has_read_graph = True

    def after_update(self, optimizer: int, pending: PendingStep) -> None:
        if optimizer != 0:
            return
        if self._outputs:
            pending.columns["traced"] = True
            pending.overhead_s += self._spent_s
            pending.jobs.append(functools.partial(self._store, self._outputs))
            if self._saved is not None:
                self._saved.add_to(pending, list(self._outputs))
        self.remove()

    def remove(self) -> None:
        self._stop_listening()
        self._outputs, self._latest, self._saved, self._spent_s = {}, None, None, 0.0

    def _stop_listening(self) -> None:
        calls, self._calls = self._calls, None
        if calls is not None:
            self._listener.stop()
            self._unpack_hooks.stop()
            calls.remove()

    def _on_output(self, module: nn.Module, output: Any) -> None:
        number = self._target.module_number(module)
        if number is None or number in self._outputs or threading.get_ident() != self._thread:
            return
        if not autograd.in_training_pass() or autograd.in_dispatch_mode() or self._clock.capturing:
            return
        # A loss may come first in a model's output.
        tensors = (one for one in tensors_in(output) if is_readable(one) and one.numel() > 1)
        if (tensor := next(tensors, None)) is not None:
            started = time.perf_counter()
            self._outputs[number] = self._read(tensor)
            self._spent_s += time.perf_counter() - started

    def _read(self, tensor: Tensor) -> _Output:
        """A container returns the tensor that its last child did, which is not read again."""
        if self._latest is not None:
            reference, version, output = self._latest
            if reference() is tensor and version == version_of(tensor):
                return output
        statistics = self._clock.fetch(output_statistics(tensor), fresh=True)
        # Where looking costs no wait: an output without a zero has no dead unit.
        alive = tensor.is_cpu and not summarize_output(statistics())[-1]
        dead = dead_share(tensor, has_no_zero=alive)
        output = _Output(
            statistics,
            None if dead is None else self._clock.fetch(dead, fresh=True),
            tensor.dtype == torch.float16,
        )
        self._latest = weakref.ref(tensor), version_of(tensor), output
        return output

    def _store(self, outputs: dict[int, _Output], done: PendingStep) -> None:
        width = len(self._target.modules)
        for module, (statistics, dead, is_fp16) in outputs.items():
            values = dict(zip(ACTIVATIONS, summarize_output(statistics()), strict=False))
            if dead is not None:
                values["dead_share"] = float(dead()[0])
            if is_fp16:
                values[FP16_RANGE] = values["abs_max"] / _FP16_MAX
            for name, value in values.items():
                done.row(name, width).set(module, value)
