"""Tells the training backward pass from every other pass of autograd's engine."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.engine import EngineCall
from gradsift.attach.compat.patches import ENGINE


class _ThreadState(threading.local):
    """What kind of pass this thread has started, and is still in."""

    announced = False
    other = False
    own = False


class BackwardPasses:
    """Knows whether a training pass is running, and hands each of them to `run_training`.

    A training pass is a `backward()` with neither `inputs` nor `create_graph`, together with any
    such call inside it, as a reentrant checkpoint makes.
    """

    def __init__(self) -> None:
        #: Whether a training pass has ever had another inside it.
        self.any_nested = False
        #: Runs each training pass. The mechanism that skips parameters puts its own way here.
        self.run_training: Callable[[EngineCall], Any] = EngineCall.run
        #: Is told of each pass with `inputs` or `create_graph`, such as `autograd.grad` makes.
        self.on_other: Callable[[EngineCall], None] = lambda call: None
        self._started = 0
        self._depth = 0
        self._thread = _ThreadState()

    @property
    def in_training_pass(self) -> bool:
        return bool(self._started) and not self._thread.other

    @property
    def nested(self) -> bool:
        """Whether the training pass that is running is inside another."""
        return self._depth > 1

    @property
    def may_train(self) -> bool:
        """Whether a plain `backward()` that starts now is a training pass."""
        return self.in_training_pass if autograd.in_backward() else True

    def listen(self) -> None:
        ENGINE.intercept(self._on_engine)

    def stop(self) -> None:
        ENGINE.stop(self._on_engine)

    def begin_training(self) -> None:
        """This thread's next call of the engine is a training pass."""
        self._started += 1
        self._thread.announced = True

    def end_training(self) -> None:
        self._started -= 1
        self._thread.announced = False

    @contextlib.contextmanager
    def own(self) -> Iterator[None]:
        """Within it, a mechanism runs extra passes that stand for the training pass."""
        self._thread.own = True
        try:
            yield
        finally:
            self._thread.own = False

    def _on_engine(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        call, thread = EngineCall.of(function, *args, **options), self._thread
        if thread.own or thread.other:
            return call.run()
        if thread.announced and call.plain:
            thread.announced = False
            self._depth += 1
            self.any_nested |= self._depth > 1
            try:
                return self.run_training(call)
            finally:
                self._depth -= 1
        if not call.plain:
            self.on_other(call)
        thread.other = True
        try:
            return call.run()
        finally:
            thread.other = False
