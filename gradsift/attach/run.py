"""What a profile and an applied run share: counting steps, logging, and ending cleanly."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self, SupportsFloat, TypeVar

from torch import Tensor

from gradsift.attach import backward
from gradsift.attach.target import Target
from gradsift.attach.updates import UpdateHooks
from gradsift.errors import warn
from gradsift.records import Kernel, Metric, Row, Skip, Status, Step, StepRecord
from gradsift.store import Writer

_T = TypeVar("_T")


@dataclass
class Draft:
    """A step that is still being recorded."""

    step: int
    started: float
    wall_s: float = 0.0
    overhead_s: float = 0.0
    optimizer_s: float = 0.0
    data_s: float | None = None
    lr: float | None = None
    traced: bool = False
    #: The optimizers that have updated in it.
    updated: set[int] = field(default_factory=set)
    series: dict[str, Row] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)

    def record(self) -> StepRecord:
        step = Step(
            step=self.step,
            wall_ms=1e3 * self.wall_s,
            overhead_ms=1e3 * self.overhead_s,
            optimizer_ms=1e3 * self.optimizer_s,
            data_ms=None if self.data_s is None else 1e3 * self.data_s,
            lr=self.lr,
            traced=self.traced,
        )
        return StepRecord(step, self.series, self.kernels, self.skips)


def _status_after(error: BaseException | None) -> Status:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


class Run:
    """One use of `profile` or `apply`. It is attached from its creation until `close`."""

    def __init__(self, target: Target, writer: Writer, start_step: int) -> None:
        self._target = target
        self._writer = writer
        self._pid = os.getpid()
        self._ended = False
        self._open = Draft(start_step, time.perf_counter())
        # The last step, while another optimizer may still add to it.
        self._held: Draft | None = None
        self._backward_step: int | None = None
        self._logged: dict[str, int] = {}
        self._unloggable: set[str] = set()
        self._earlier_error = getattr(sys, "last_value", None)
        self._hooks = [
            UpdateHooks(
                optimizer,
                functools.partial(self._guarded, self._begin_update, number),
                functools.partial(self._guarded, self._end_update, number),
            )
            for number, optimizer in enumerate(target.optimizers)
        ]
        backward.listen(self._begin_backward)
        atexit.register(self._at_exit)

    @property
    def id(self) -> int:
        """The run's id in its database."""
        return self._writer.id

    @property
    def name(self) -> str:
        return self._writer.name

    def log(self, **metrics: SupportsFloat) -> None:
        """Store numbers, or tensors of one element, with the step of the latest backward pass.

        A name that is logged several times in one step reads back as the mean.
        """
        if os.getpid() != self._pid:
            return
        step = self._open.step if self._backward_step is None else self._backward_step
        for name, value in metrics.items():
            # The loop logs a profile's last step after the hooks have come off.
            if self._ended and self._logged.get(name) != step - 1:
                continue
            try:
                number = float(value.item() if isinstance(value, Tensor) else value)
            except Exception:
                if name not in self._unloggable:
                    self._unloggable.add(name)
                    warn(f"run.log ignores {name!r}: pass one number, such as a tensor's .mean().")
                continue
            self._logged[name] = step
            self._writer.put(Metric(step, name, number))

    def close(self) -> None:
        """Remove every hook and store what is left. Closing again does nothing."""
        self._close("finished")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(_status_after(error))

    # What the two kinds of run fill in.

    def _on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        """A backward pass is about to start. What this returns is called when it ends."""
        raise NotImplementedError

    def _before_update(self, optimizer: int, draft: Draft) -> None:
        """An optimizer's gradients are final."""
        raise NotImplementedError

    def _after_update(self, optimizer: int, draft: Draft) -> None:
        """An optimizer has updated its weights. The first one's update ends the step."""
        raise NotImplementedError

    def _on_stored(self, draft: Draft) -> None:
        """A step is complete, and on its way to the store."""

    def _on_error(self, error: Exception) -> None:
        """One of the methods above raised. Raising from here reaches the user's loop."""
        raise NotImplementedError

    def _detach(self) -> None:
        """Undo all that the subclass did to the model."""
        raise NotImplementedError

    def _guarded(self, action: Callable[..., _T], *args: Any) -> _T | None:
        if self._ended or os.getpid() != self._pid:
            return None
        started, draft = time.perf_counter(), self._open
        try:
            return action(*args)
        except Exception as error:
            self._on_error(error)
            return None
        finally:
            if self._open is draft:  # A step that has just ended did its own accounts.
                draft.overhead_s += time.perf_counter() - started

    def _begin_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        self._backward_step = self._open.step
        ending = self._guarded(self._on_backward, roots)
        return None if ending is None else functools.partial(self._guarded, ending)

    def _draft_for(self, optimizer: int) -> Draft:
        # A later-listed optimizer may update just before the first one, or just after it.
        held = self._held
        return held if held is not None and optimizer not in held.updated else self._open

    def _begin_update(self, optimizer: int) -> None:
        if optimizer == 0:
            self._store_held()
            lr = self._target.optimizers[0].param_groups[0].get("lr")
            self._open.lr = None if lr is None else float(lr)
        if not self._ended:
            self._before_update(optimizer, self._draft_for(optimizer))

    def _end_update(self, optimizer: int, seconds: float) -> None:
        started = time.perf_counter()
        draft = self._draft_for(optimizer)
        draft.optimizer_s += seconds
        self._after_update(optimizer, draft)
        draft.updated.add(optimizer)
        if optimizer == 0:
            now = time.perf_counter()
            draft.overhead_s += now - started
            draft.wall_s = now - draft.started
            self._backward_step = draft.step  # Also for gradients that came from `autograd.grad`.
            self._held, self._open = draft, Draft(draft.step + 1, now)
        if self._held is not None and len(self._held.updated) == len(self._hooks):
            self._store_held()

    def _store_held(self) -> None:
        draft, self._held = self._held, None
        if draft is not None:
            self._writer.put(draft.record())
            self._on_stored(draft)

    def _at_exit(self) -> None:
        # The interpreter keeps the exception that ended the script.
        error = getattr(sys, "last_value", None)
        self._close(_status_after(None if error is self._earlier_error else error))

    def _close(self, status: Status) -> None:
        if os.getpid() == self._pid:
            self._end(status)
            self._logged.clear()

    def _end(self, status: Status) -> None:
        for hooks in self._hooks:
            hooks.remove()
        if self._ended:
            return
        self._ended = True
        atexit.unregister(self._at_exit)
        backward.stop_listening(self._begin_backward)
        try:
            self._detach()
        finally:
            self._store_held()
            self._writer.close(status)
