"""Records the model's module calls during one step."""

from __future__ import annotations

import bisect
import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from torch import nn

from gradsift.attach.compat import autograd
from gradsift.attach.compat.tensors import has_no_data, tensors_in, view_base
from gradsift.attach.device.timeline import Timeline
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target

#: Timeline accounts are one of these and a module. A checkpoint recomputes during backward.
FORWARD, RECOMPUTE = "forward", "recompute"
MOST_CALLS = 100_000
# Autograd numbers each thread's nodes apart. We add a multiple of this to a device thread's.
_THREAD_OFFSET = 1 << 48


@dataclass
class Call:
    """One call of one of the model's modules."""

    module: int
    #: Autograd's sequence number when the call began.
    first: int
    #: The timeline's account before the call.
    interrupted: Hashable
    #: For each output, its node's sequence number, then its base's if it is a view.
    #: Numbers, because holding a node would keep its activations alive.
    outputs: tuple[tuple[int, ...], ...] = ()


class ModuleCalls:
    """Records module calls until `remove`, and tells which module made each autograd node."""

    def __init__(
        self, target: Target, timeline: Timeline | None = None, *, bounded: bool = True
    ) -> None:
        self._bounded = bounded
        self.calls: list[Call] = []
        #: There were too many calls to keep, so it has stopped and forgotten them.
        self.overflowed = False
        self._target = target
        self._timeline = timeline
        self._thread: int | None = None
        self._stack: list[Call] = []
        # How long the calls, the owners and the timeline were before the outermost call.
        self._outermost = 0, 0, 0
        # The same for calls and owners: at the latest backward pass, and, if that one was not
        # traced, at the pass before it.
        self._at_pass = 0, 0
        self._unneeded_from: tuple[int, int] | None = None
        self._boundaries: list[int] = []
        self._owners: list[int | None] = []
        # A device's backward pass has its own thread, on which a checkpoint calls modules again.
        self._offsets: dict[int, int] = {}
        self._device_owners: list[tuple[int, int | None]] = []
        self._pass_is_traced = True
        self._earlier: ModuleCalls | None = None
        self._listener = ModuleListener(
            functools.partial(target.error_handler.wrap(self._if_ours), self._enter),
            functools.partial(target.error_handler.wrap(self._if_ours), self._leave),
        )
        target.error_handler.removers.add(self.remove)
        self._listener.start()

    def remove(self) -> None:
        self._listener.stop()
        self._target.error_handler.removers.discard(self.remove)

    def on_backward(self, *, traced: bool) -> None:
        """For an owner who traces only some passes: drop the calls that led up to the others.

        They go one pass late, as the next pass may go through them too, like a GAN's generator's.
        """
        if self._stack or autograd.in_backward():
            return
        self._pass_is_traced = traced
        if self._unneeded_from is not None and not traced:
            (first, start), (last, stop) = self._unneeded_from, self._at_pass
            del self.calls[first:last], self._boundaries[start:stop], self._owners[start:stop]
        else:
            self._unneeded_from = None if traced else self._at_pass
        self._at_pass = len(self.calls), len(self._owners)
        if self._timeline is not None:
            self._timeline.settle()

    def inherit(self, earlier: ModuleCalls) -> None:
        """Also know the owners of the nodes that were made while `earlier` was listening."""
        self._earlier, earlier._earlier = earlier, None

    def owner(self, sequence: int) -> int | None:
        """The innermost module that was running when an autograd node was made."""
        if sequence >= _THREAD_OFFSET:
            position = bisect.bisect_right(self._device_owners, sequence, key=itemgetter(0))
            return self._device_owners[position - 1][1] if position else None
        position = bisect.bisect_right(self._boundaries, sequence)
        if position:
            return self._owners[position - 1]
        return None if self._earlier is None else self._earlier.owner(sequence)

    def offset(self) -> int:
        """What to add to the sequence numbers of the nodes that this thread makes."""
        target, thread = self._target, threading.get_ident()
        if target.anchor.is_cpu or thread == target.thread or not autograd.in_backward():
            return 0
        return self._offsets.setdefault(thread, (1 + len(self._offsets)) * _THREAD_OFFSET)

    def nested_owner(self, sequence: int) -> int | None:
        """As `owner`, for a node of a nested pass whose thread is unknown."""
        offsets = list(self._offsets.values()) or [0]
        return self.owner(sequence + offsets[0]) if len(offsets) == 1 else None

    def _if_ours(
        self, action: Callable[[int, Any], None], module: nn.Module, output: Any = None
    ) -> None:
        if self._thread not in (None, threading.get_ident()) and not self.offset():
            return
        if (number := self._target.module_number(module)) is not None:
            action(number, output)
        else:
            self._target.notice_compiled(module)

    def _enter(self, module: int, _: None) -> None:
        if not self._stack and not autograd.in_training_pass():
            return
        if self._bounded and len(self.calls) >= MOST_CALLS:
            self.remove()
            self.overflowed, self.calls = True, []
            return
        if not self._stack:
            marks = 0 if self._timeline is None else self._timeline.length
            self._outermost = len(self.calls), len(self._owners), marks
        if not (offset := self.offset()):
            self._thread = threading.get_ident()
        call = Call(module, autograd.next_sequence_number() + offset, self._switch(Timeline.OWN))
        self._stack.append(call)
        self.calls.append(call)
        self._hand_over((RECOMPUTE if autograd.in_backward() else FORWARD, module))

    def _leave(self, module: int, output: Any) -> None:
        if not self._stack or self._stack[-1].module != module:
            return
        self._switch(Timeline.OWN)
        call = self._stack.pop()
        tensors = list(tensors_in(output))
        if not self._stack and tensors and all(map(has_no_data, tensors)):
            self._forget_outermost()  # It was a dry run for the shapes.
            self._hand_over(call.interrupted)
            return
        offset = self.offset()
        call.outputs = tuple(
            tuple(
                autograd.sequence_number(part.grad_fn) + offset
                for part in (tensor, view_base(tensor))
                if part is not None and part.grad_fn is not None
            )
            for tensor in tensors
            if tensor.requires_grad
        )
        self._hand_over(call.interrupted)

    def _forget_outermost(self) -> None:
        calls, owners, marks = self._outermost
        del self.calls[calls:], self._boundaries[owners:], self._owners[owners:]
        if self._timeline is not None:
            self._timeline.rewind(marks)

    def _hand_over(self, account: Hashable) -> None:
        boundary = autograd.next_sequence_number()
        owner = self._stack[-1].module if self._stack else None
        if not (offset := self.offset()):
            self._boundaries.append(boundary)
            self._owners.append(owner)
        elif self._pass_is_traced:
            bisect.insort(self._device_owners, (boundary + offset, owner), key=itemgetter(0))
        self._switch(account)

    def _switch(self, account: Hashable) -> Hashable:
        return None if self._timeline is None else self._timeline.switch(account)
