"""Checks of the training loop itself. Each words an event that the profiler stored."""

from __future__ import annotations

from gradsift.advisor.findings import nonfinite
from gradsift.advisor.findings.check import Observation, event_check
from gradsift.records import Event


def _before(event: Event, otherwise: str) -> str:
    return f"before {event.line}" if event.line else f"before {otherwise}"


@event_check("Gradients are never cleared", statistic="total_norm", also="cosine")
def never_cleared(event: Event) -> Observation:
    return Observation(
        "error",
        f"Each backward pass added to the gradients that {event.names['optimizer']} had already "
        "used, so every update is made from the sum of all batches so far.",
        f"Call `optimizer.zero_grad()` once in each step, {_before(event, '`backward()`')}.",
    )


@event_check(
    "Gradients are clipped before they are unscaled", statistic="total_norm", also="update_ratio"
)
def clip_before_unscale(event: Event) -> Observation:
    scale, limit = event.numbers["scale"], event.numbers["limit"]
    return Observation(
        "error",
        f"The gradients still carried the GradScaler's factor of {scale:g} when they were clipped "
        f"to {limit:g}. So the real limit was {limit / scale:.2g}.",
        f"Call `scaler.unscale_(optimizer)` {_before(event, 'you clip')}.",
    )


@event_check("The gradient scaler skips most updates", statistic="total_norm")
def scaler_skips(event: Event) -> Observation:
    where = f" at {event.line}" if event.line else ""
    skipped = (
        f"The GradScaler skipped {event.numbers['skipped']:.0f} of {event.numbers['attempts']:.0f} "
        f"updates{where}, because their gradients were NaN or infinite. Lowering its factor did "
        "not help"
    )
    if origin := nonfinite.origin_of(event):
        return Observation("error", f"{skipped}. {origin.evidence}", origin.advice)
    return Observation(
        "error",
        f"{skipped}, so the fault is probably in the forward pass or the data."
        + nonfinite.why_unknown(event),
        nonfinite.FLOAT16,
    )


@event_check("Training in eval mode", statistic="loss")
def eval_mode(event: Event) -> Observation:
    switched = bool(event.numbers["trained_before"])
    return Observation(
        "warning",
        f"The model {'has been' if switched else 'was'} in eval mode for its training steps"
        f"{f' since step {event.step}' if switched else ''}. In that mode, dropout does nothing, "
        "and a batch norm neither uses nor updates the batches' statistics.",
        f"Call `model.train()` {'after each evaluation' if switched else 'before the loop'}, so "
        f"that it comes {_before(event, 'the next step')}."
        + ("" if switched else " To train without dropout on purpose, set its `p` to 0."),
    )


@event_check("Probabilities are given to a loss that takes logits", statistic="loss")
def double_softmax(event: Event) -> Observation:
    function, loss = event.names["function"], event.names["loss"]
    where = "in this module" if event.layers else "that comes after the model"
    backward = f" This is the loss at {event.line}." if event.line else ""
    return Observation(
        "warning",
        f"The result of a {function} goes straight into {loss}, which applies a {function} itself. "
        f"The second one flattens the predictions, and shrinks the gradients.{backward}",
        f"Remove the {function} {where}, and give the loss the logits.",
    )


@event_check("Layers that the model does not know of", statistic="modules")
def unregistered(event: Event) -> Observation:
    attribute = event.names["attribute"]
    return Observation(
        "warning",
        f"This module keeps layers or parameters in a plain container, `self.{attribute}`. They "
        "get gradients, but `model.parameters()` leaves them out, so they are never trained or "
        "saved.",
        f"Where you set `self.{attribute}`, use `nn.ModuleList`, `nn.ModuleDict` or "
        "`nn.ParameterList`.",
    )
