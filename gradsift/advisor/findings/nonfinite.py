"""The check for NaN and infinite values, and the words for where one arose."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from gradsift.advisor.findings.check import Check, Observation
from gradsift.advisor.findings.run_statistics import FlaggedLayers, RunStatistics
from gradsift.records import Event, label

FLOAT16 = (
    "Look for inputs or activations above 65504, which is the most that float16 holds. Use "
    "`torch.autocast(..., dtype=torch.bfloat16)` if the device supports it."
)
_BATCH_OR_RATE = "Check that step's batch, or try a lower learning rate."
_NEAREST = (
    "Start with the affected layer that is nearest to the loss, because the backward pass carries "
    "a NaN to the layers before it."
)


class Words(NamedTuple):
    """Sentences for a finding."""

    evidence: str
    advice: str


def origin_of(event: Event) -> Words | None:
    """Where the value arose, if the profiler could show that."""
    names = event.names
    operation, value = names.get("operation"), names.get("value")
    module = f" in {label(event.layers[0])}" if event.layers else ""
    place = module + (f", at {names['line']}" if "line" in names else "")
    match names.get("arose"):
        case "forward" if "mask" in names:
            return Words(
                f"In the forward pass, `{operation}` made NaN of a mask's infinity{place}.",
                "Check whether the mask hides a whole row, or is multiplied by zero. A large "
                "finite number in place of the infinity avoids both.",
            )
        case "forward":
            return Words(
                f"In the forward pass, `{operation}` made {value} from finite values{place}.",
                FLOAT16
                if names["dtype"] == "float16" and value != "NaN"
                else "Keep that operation's input in range, as with a clamp or a small epsilon. If "
                "its input is huge, try a lower learning rate.",
            )
        case "backward":
            return Words(
                f"In the backward pass, the gradient of `{operation}` first gave {value}{place}.",
                "Keep that operation's input away from where its derivative is infinite, as by "
                "adding a small epsilon before a square root. If it is a custom function, check "
                "its `backward`.",
            )
        case "input":
            reader = f" `{operation}` first read it{place}." if operation else ""
            return Words(
                f"The {value} was already in the model's input.{reader}",
                "Check that batch, and the code that loads and prepares it.",
            )
        case "held":
            return Words(
                f"In the forward pass, `{operation}` read {value}{place}, from a buffer or another "
                "tensor that is neither an input nor a weight.",
                "Check the code that writes that tensor. It may be this very forward pass.",
            )
        case "update":
            return Words(
                f"The gradients were finite, but after the update by {operation}, the next forward "
                f"pass found {value} in the weights of {label(event.layers[0])}.",
                "Check the optimizer's state, its learning rate and its `eps`, which float16 "
                "weights round to zero. Also check any code of yours that writes to the weights.",
            )
        case "weights":
            return Words(
                f"The weights{module} held {value}, and no update in the profile had changed them.",
                "Check how those weights are initialized or loaded.",
            )
        case "targets":
            return Words(
                f"It did not come from the model's outputs. The loss's `{operation}` was given a "
                "non-finite tensor that needs no gradient, such as the targets.",
                "Check that batch's targets, and any weights that the loss function takes.",
            )
        case "loss":
            but = ", apart from a mask's infinity" if "mask" in names else ""
            return Words(
                f"The model's outputs were finite{but}. So it arose in the loss function, or in "
                "something else that the loss uses, such as the targets.",
                "Check that batch's targets, and each logarithm, root and division in the loss.",
            )
    return None


def why_unknown(event: Event) -> str:
    why = event.names.get("why")
    return f" Its origin is not known, because {why}." if why else ""


def _of_event(event: Event) -> Observation:
    where = FlaggedLayers(event.layers, event.step)
    first = f"A value first became NaN or infinite at step {event.step}."
    if origin := origin_of(event):
        return Observation("error", f"{first} {origin.evidence}", origin.advice, where)
    shown, advice = "", _BATCH_OR_RATE
    if "outputs" in event.names:
        shown = " It was in the model's outputs, so it came from the forward pass."
    elif (finite := event.numbers.get("finite_loss")) == 0:
        shown = " It was in the loss, so it arose before the backward pass."
    elif finite:
        shown, advice = " It was in the gradients, and the step's last loss was finite.", _NEAREST
    return Observation("error", first + shown + why_unknown(event), advice, where)


def _of_run(run: RunStatistics) -> Iterator[Observation]:
    norms = run.total_norms
    rows, found = norms.nonfinite()[:, 0], None
    if rows.any():  # Later steps break every layer, so only the first says where it began.
        then = run.norms_at(int(norms.steps[rows.argmax()]))
        found = run.flagged_at_any_step(then, then.nonfinite())
        found = found and FlaggedLayers(found.layers[::-1], found.first_step)
    often = f" Gradients were NaN or infinite in {rows.sum()} of {len(norms.steps)} steps."
    event = next((one for one in run.data.events if one.kind == "nonfinite"), None)
    if event is None:  # The run was stored by an earlier release.
        if found:
            first = f"Gradients first became NaN or infinite at step {found.first_step}."
            spread = "Clipping by norm spreads it to every layer."
            yield Observation(
                "error", first + often, f"{_BATCH_OR_RATE} {_NEAREST} {spread}", found
            )
        return
    seen = _of_event(event)
    evidence = seen.evidence + (often if found else "")
    # A NaN in the loss reaches every gradient, wherever it was made.
    telling = origin_of(event) is None and event.numbers.get("finite_loss") != 0
    if telling and found and found.first_step == event.step:
        evidence += f" The affected layer nearest to the loss is {label(found.layers[0])}."
        seen = dataclasses.replace(seen, where=found)
    yield dataclasses.replace(seen, evidence=evidence)


nonfinite = Check(
    "nonfinite", "NaN or infinite values", "total_norm", _of_run, _of_event, also="grad_norm"
)
