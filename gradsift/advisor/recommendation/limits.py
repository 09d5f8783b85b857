"""The runs that the advisor gives no rules, and those that it gives only exact ones."""

from __future__ import annotations

from collections.abc import Sequence

from gradsift.advisor.analysis.loss_trend import losses, not_falling
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.findings import check_of
from gradsift.records import Finding, RunData, label, some_of

FEWEST_STEPS = 20
# Warnings after which the statistics say nothing about the run that the user meant to have.
_AS_BAD_AS_ERRORS = {"dead", "exploding", "dead_units", "double_softmax", "unregistered"}


def why_no_answer(data: RunData) -> str | None:
    """Why nothing can be said at all."""
    info = data.info
    if info.kind != "profile":
        return f"Run {info.id} applied a policy. A recommendation needs a profile, so name one."
    if info.steps < FEWEST_STEPS:
        wait = "Wait for" if info.status == "running" else "Profile"
        return (
            f"Too few steps to recommend from: {info.steps}. {wait} at least {FEWEST_STEPS}, "
            "and better a few hundred."
        )
    if info.detail == "light":
        return 'A light profile has no timings to recommend from. Profile with detail="standard".'
    if info.launch_times:
        return (
            f"Layers cannot be timed on this device ({info.device}), so no saving can be "
            "predicted. To measure that of a policy which you write, use `gradsift trial --policy`."
        )
    if data.graph is None:
        return "This run has no timings to recommend from. Its notes say why."
    return None


def why_no_rules(data: RunData, findings: Sequence[Finding], estimates: Estimates) -> str | None:
    """Why not even an exact rule should be trusted, or is what this run needs."""
    assert data.graph is not None
    for finding in findings:
        if finding.severity == "error" or _AS_BAD_AS_ERRORS & {finding.kind, *finding.explains}:
            return (
                "Mend this run before you try to speed it up. From step "
                f'{finding.first_step}, it has the finding "{check_of(finding).title}".'
            )
    if data.graph.reentrant:
        return (
            "Reentrant checkpoints hide part of the backward pass, so no saving can be predicted. "
            "Profile again with use_reentrant=False."
        )
    # The losses of a GAN or of an actor and a critic need not fall in a healthy run.
    if not several_objectives(data, estimates) and (flat := not_falling(losses(data))):
        return (
            f"{flat} The advisor gives no rules to such a run. Check the learning rate and the "
            "data, or profile for longer."
        )
    if not estimates.harm.loss_shares.any():
        return (
            "No layer's updates lowered the loss, so the advisor cannot tell which layers matter. "
            "Check the learning rate, or profile for longer."
        )
    return None


def why_no_skipping(data: RunData, estimates: Estimates) -> str | None:
    """Why the estimate of harm does not apply to this run."""
    if several := several_objectives(data, estimates):
        return (
            f"{several} The advisor cannot weigh one objective against another, so it offers only "
            "savings that leave the gradients exact."
        )
    if layers := estimates.structure.recurrent_layers():
        return (
            f"This model is recurrent ({some_of(layers)}). The advisor has no evidence on what "
            "skipping costs such a model, so it skips no layer."
        )
    return None


def several_objectives(data: RunData, estimates: Estimates) -> str | None:
    """A sentence on how the run shows that it has more than one objective, if it does."""
    model = data.model
    if model.optimizers > 1:
        return f"This run has {model.optimizers} optimizers."
    if len(outputs := estimates.structure.objectives()) > 1:
        names = dict.fromkeys("another model" if one is None else label(one) for one in outputs)
        return f"This run has losses on several outputs (those of {some_of(list(names))})."
    measured = data.series["grad_norm"].measured
    unused = ((n, parameter) for n, parameter in enumerate(model.parameters) if parameter.unused)
    if late := list(dict.fromkeys(p.layer for n, p in unused if measured[:, n].any())):
        return f"Only some of this run's steps train {some_of(late)}."
    return None
