"""Works out the origin of a pass's non-finite values, from the cheapest evidence that shows it."""

from __future__ import annotations

import cmath
from collections.abc import Iterable
from typing import NamedTuple

from gradsift.attach.compat import autograd, shards
from gradsift.attach.compat.backward.operands import operation_of, saved_constants
from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Backward, nodes_behind
from gradsift.attach.model.target import Target
from gradsift.profiler.compiled.refusal import Refusal
from gradsift.profiler.watches.origin.calls import KeptCall, RecentCalls
from gradsift.profiler.watches.origin.replay import Replay, Replayed
from gradsift.profiler.watches.origin.sources import (
    MINUS,
    NAN,
    PLUS,
    Source,
    address_of,
    nonfinite_value,
)

_UNSEEN = "not every call of the model in that step could be recorded"
_DIFFERENT = (
    "the model's outputs were finite when its call was repeated, so the call depends on something "
    "that has changed since"
)
_FINITE_AGAIN = (
    "the model's own backward pass was finite when it was repeated. That leaves the gradient of "
    "the loss function, an overflow, and a hook or other code that changes gradients"
)
_WOULD_WAIT = (
    "looking for it would make every step wait for the device. Profile that step again with "
    'detail="full"'
)


class Origin(NamedTuple):
    """The parts of an event that `advisor.findings.nonfinite` words."""

    layers: tuple[str, ...]
    #: "arose" says where. "why" says why that is not known, or not more closely.
    names: dict[str, str]

    @classmethod
    def of(cls, arose: str, layers: Iterable[str] = (), **names: str | None) -> Origin:
        present = {key: value for key, value in names.items() if value}
        return cls(tuple(dict.fromkeys(layers)), {"arose": arose, **present})


class OriginSearch:
    """Is shared by the watches. `NonFiniteWatch` tells it of the loop."""

    def __init__(self, target: Target, clock: Clock, *, probes: bool, may_wait: bool) -> None:
        self.recent = RecentCalls(target, clock)
        #: Whether the latest backward pass started from a loss that was not finite.
        self.loss_is_nonfinite = False
        #: The optimizers that have updated since the profile began.
        self.updated: set[int] = set()
        self._target = target
        self._clock = clock
        self._probes = probes
        self._may_wait = may_wait
        self._untraceable = bool(autograd.missing())
        # The loss's operation that was given a non-finite constant.
        self._spoilt_target: str | None = None

    @property
    def would_wait(self) -> bool:
        """Whether looking would wait for a device, in a profile that may not."""
        return not self._may_wait and self._clock.lags

    @property
    def why_impossible(self) -> str | None:
        if self._untraceable:
            return "this version of torch does not show which module runs an operation"
        return _WOULD_WAIT if self.would_wait else None

    def read_loss(self, backward: Backward) -> None:
        """Before the pass, which frees what the loss function has saved."""
        self.loss_is_nonfinite, self._spoilt_target = False, None
        roots = backward.roots
        if (
            len(roots) != 1
            or roots[0].numel() != 1
            or cmath.isfinite(shards.local(roots[0]).item())
        ):
            return
        loss = backward.loss()
        self.loss_is_nonfinite = loss is not None and not cmath.isfinite(shards.local(loss).item())
        for node in nodes_behind(roots) if self.loss_is_nonfinite else ():
            sequence = autograd.sequence_number(node)
            if not any(kept.call.made(sequence) for kept in self.recent.calls) and any(
                nonfinite_value(one) in (NAN, PLUS) for one in saved_constants(node)
            ):
                self._spoilt_target = operation_of(node.name())

    def find(self) -> Origin | None:
        """After a backward pass, and before any weight changes. None if the gradients are fine."""
        gradients = self._target.gradients(range(len(self._target.parameters)))
        spoilt = {n for n, one in gradients.items() if nonfinite_value(shards.local(one))}
        if not spoilt:
            return None
        return self._in_forward() if self.loss_is_nonfinite else self._in_backward(spoilt)

    def _in_forward(self) -> Origin:
        masked = False
        for kept in (one for one in self.recent.calls if not one.was_finite):
            try:
                replayed = self._replay(kept, backward=False)
            except Refusal as refusal:
                return self._without_replay(kept, _not_repeated(refusal))
            if replayed.source is None:
                if kept.sums is not None:
                    return self._without_replay(kept, _DIFFERENT)
            elif replayed.source.intended and replayed.source.value != NAN:
                masked = True
            else:
                return self._origin(replayed.source)
        if weights := self._weights():
            return weights
        if self.recent.incomplete or not self.recent.calls:
            return Origin.of("unknown", why=_UNSEEN)
        if self._spoilt_target is not None:
            return Origin.of("targets", operation=self._spoilt_target)
        if any(kept.sums is None for kept in self.recent.calls):
            why = "the compiled code's outputs were finite when it was repeated eagerly"
            return Origin.of("unknown", why=f"{why}, so look at the loss function first")
        return Origin.of("loss", mask=MINUS if masked else None)

    def _without_replay(self, kept: KeptCall, why: str) -> Origin:
        if weights := self._weights():
            return weights
        if kept.intact and any(nonfinite_value(one) == NAN for one, _ in kept.tensors):
            return Origin.of("input", value=NAN)
        return Origin.of("unknown", why=why, outputs=None if kept.sums is None else "non-finite")

    def _in_backward(self, spoilt: set[int]) -> Origin:
        why = _UNSEEN if self.recent.incomplete or not self.recent.calls else None
        for kept in reversed(self.recent.calls):
            try:
                replayed = self._replay(kept, backward=True)
            except Refusal as refusal:
                why = _not_repeated(refusal)
                continue
            # Otherwise it came through an output that the real loss does not use.
            if replayed.source is not None and replayed.parameters <= spoilt:
                return self._origin(replayed.source)
        ranks = ". It may also have come from another rank" if self._target.parallelism else ""
        return Origin.of("unknown", why=(why or _FINITE_AGAIN) + ranks)

    def _replay(self, kept: KeptCall, *, backward: bool) -> Replayed:
        if not self._probes:
            raise Refusal("probes=False forbids extra passes")
        return Replay(self._target, kept, backward=backward).result(self.recent.devices)

    def _origin(self, source: Source) -> Origin:
        if source.arose == "weights" and (weights := self._weights(source.address)):
            return weights
        return Origin.of(
            source.arose,
            () if source.module is None else [self._target.module_names[source.module]],
            operation=operation_of(source.operation),
            value=source.value,
            line=source.line,
            dtype=source.dtype,
            mask=MINUS if source.from_mask else None,
        )

    def _weights(self, read: int | None = None) -> Origin | None:
        """A weight of -inf may be a mask, unless it is the one whose address the replay `read`."""
        target = self._target
        values = {
            n: value
            for n, one in enumerate(target.parameters)
            if (value := nonfinite_value(shards.local(one)))
            if value != MINUS or address_of(one) == read
        }
        if not values:
            return None
        numbers = sorted(values, key=lambda n: address_of(target.parameters[n]) != read)
        layers, first = [target.module_names[target.owners[n]] for n in numbers], numbers[0]
        for number in self.updated if target.parameters[first].requires_grad else ():
            if first in target.held_by(number):
                name = type(target.optimizers[number]).__name__
                return Origin.of("update", layers, operation=name, value=values[first])
        return Origin.of("weights", layers, value=values[first])


def _not_repeated(refusal: Refusal) -> str:
    return f"the model's call could not be repeated: {refusal}"
