"""Tells a run's backward passes from the others in the process."""

from __future__ import annotations

import threading

from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.compat.tensors import has_no_data
from gradsift.attach.graph.ops import nodes_behind
from gradsift.attach.model.target import Target


class PassFilter:
    """Says whether a backward pass can concern a run, and keeps `Target.thread` up to date.

    While one thread makes all the passes, every pass after the model's first is accepted unread.
    Otherwise each pass's graph is searched for a parameter of the model.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._several_threads = False
        # The thread whose passes need no search.
        self._trusted: int | None = None

    def accepts(self, roots: list[Tensor], *, nested: bool) -> bool:
        if roots and has_no_data(roots[0]):
            return False
        target, thread = self._target, threading.get_ident()
        if thread == self._trusted:
            return True
        # On a device, a nested pass starts on one of autograd's own threads.
        if thread != target.thread and not (nested and not target.anchor.is_cpu):
            self._several_threads, self._trusted = True, None
        reached = self._reaches_model(roots)
        if reached and (not nested or target.anchor.is_cpu):
            target.thread = thread
            self._trusted = None if self._several_threads else thread
        # Ranks must agree on a pass, even if one rank's graph misses the model.
        unsure = reached is None or target.parallelism is not None
        return bool(reached) or (unsure and thread == target.thread)

    def _reaches_model(self, roots: list[Tensor]) -> bool | None:
        """None if it may do so unseen, as from inside a reentrant checkpoint."""
        self._target.refresh_gathered_copies()
        hidden = all(root.grad_fn is None for root in roots)
        for node in nodes_behind(roots):
            if not autograd.is_accumulator(node):
                hidden = hidden or autograd.is_custom_function(node)
            elif self._target.parameter_number(autograd.leaf_of(node)) is not None:
                return True
        return None if hidden else False
