"""Runs a run's own work from inside the user's loop."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gradsift.attach.compat import autograd
from gradsift.attach.device.clock import Clock
from gradsift.attach.hooks.errors import HookErrorHandler, reraise_if_users
from gradsift.attach.lifecycle.closer import RunCloser
from gradsift.attach.lifecycle.step_counter import StepCounter

_P = ParamSpec("_P")
_T = TypeVar("_T")


class HookRunner:
    """Runs a hook's work at a point where the run could safely end, and counts it as overhead.

    An error of that work, or an earlier one of any other hook, goes to `on_error`. It does nothing
    once the run has ended, in a forked worker, or while a CUDA graph is being captured. Of a
    capture, it tells `on_capture`.
    """

    def __init__(
        self,
        error_handler: HookErrorHandler,
        clock: Clock,
        steps: StepCounter,
        closer: RunCloser,
        on_error: Callable[[Exception], None],
        on_capture: Callable[[], None],
    ) -> None:
        #: How many calls of `call` are under way.
        self.depth = 0
        self._error_handler = error_handler
        self._clock = clock
        self._steps = steps
        self._closer = closer
        self._on_error = on_error
        self._on_capture = on_capture

    def counted(self, hook: Callable[_P, _T]) -> Callable[_P, _T]:
        """For a hook that does some of its work outside `call`: all of its time is overhead."""

        def timed(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            step, started = self._steps.current, time.perf_counter()
            before = step.overhead_s
            result = hook(*args, **kwargs)
            if step is self._steps.current:
                step.overhead_s = before + time.perf_counter() - started
            return result

        return timed

    def call(self, action: Callable[..., _T], *args: Any) -> _T | None:
        if self._closer.ended or os.getpid() != self._closer.pid:
            return None
        if self._clock.capturing:
            self._on_capture()
            return None
        started = time.perf_counter()
        self.depth += 1
        try:
            if self._error_handler.error is not None:
                raise self._error_handler.error
            return action(*args)
        except Exception as error:
            reraise_if_users(error)
            if self._error_handler.strict or not autograd.in_backward():
                self._on_error(error)
            else:  # Inside a pass, torch's profiler cannot be stopped. The pass's end will do it.
                self._error_handler.error = error
            return None
        finally:
            self.depth -= 1
            step = self._steps.current
            step.overhead_s += time.perf_counter() - max(started, step.started.host)
