"""Notes the activations that the user's loop hooks or retains. A graph does not show them."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.saved_tensors import UnpackHooks
from gradsift.attach.compat.patches import REGISTER_HOOK, RETAIN_GRAD
from gradsift.attach.hooks.errors import HookErrorHandler


class ActivationWatch:
    """Watches from now until `remove`, on this thread: each has its own sequence numbers."""

    def __init__(self, error_handler: HookErrorHandler) -> None:
        #: The sequence number of the first autograd node that it can vouch for.
        self.since = autograd.next_sequence_number()
        #: Those of the nodes whose output has a hook.
        self.hooked: set[int] = set()
        self.unpack_hooks = UnpackHooks()
        self._retained: list[weakref.ref[Tensor]] = []
        self._thread = threading.get_ident()
        self._patches = {
            REGISTER_HOOK: error_handler.wrap(self._on_hook),
            RETAIN_GRAD: error_handler.wrap(self._on_retain),
        }
        self._removers = error_handler.removers
        self._removers.add(self.remove)
        for patch, listener in self._patches.items():
            patch.listen(listener)
        self.unpack_hooks.start()

    def remove(self) -> None:
        for patch, listener in self._patches.items():
            patch.stop(listener)
        self.unpack_hooks.stop()
        self._removers.discard(self.remove)

    @contextlib.contextmanager
    def retained_kept(self) -> Iterator[None]:
        """Extra passes add to a retained gradient. This puts back what was there."""
        tensors = (reference() for reference in self._retained)
        kept = [(tensor, tensor.grad) for tensor in tensors if tensor is not None]
        try:
            yield
        finally:
            for tensor, gradient in kept:
                tensor.grad = gradient

    def _on_hook(self, tensor: Tensor, *_: Any, **__: Any) -> None:
        if tensor.grad_fn is not None and threading.get_ident() == self._thread:
            self.hooked.add(autograd.sequence_number(tensor.grad_fn))

    def _on_retain(self, tensor: Tensor, *_: Any, **__: Any) -> None:
        if tensor.grad_fn is not None and threading.get_ident() == self._thread:
            self._retained.append(weakref.ref(tensor))
