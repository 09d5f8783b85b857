"""Checks of the gradients' size and direction."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradsift.advisor.analysis.groups import numbered
from gradsift.advisor.analysis.layers import (
    rate_still_rising,
    representative_steps,
    total_norm,
)
from gradsift.advisor.analysis.spikes import Spike, spikes
from gradsift.advisor.findings.check import Observation, check
from gradsift.advisor.findings.run_statistics import FlaggedLayers, RunStatistics
from gradsift.records import Flags, Series, some_of
from gradsift.units import in_digits

_EXPLODING_GROWTH = 100
_EXPLODING_NORM = 1e6
_EXPLODING_STEPS = 3
_SPIKES_TOLD = 8
# What follows a spike within so many steps of its end may be its effect.
_AFTERMATH = 10
_VANISHING_SHARE = 1e-6
_SIMILAR_COSINE = 0.9
_OPPOSITE_COSINE, _OPPOSITE_READINGS = -0.8, 5
_SPARSE_DENSITY = 0.05


@check("Exploding gradients", statistic="total_norm", also="grad_norm")
def exploding(run: RunStatistics) -> Iterator[Observation]:
    norms = run.total_norms
    unclipped = {s.step: s.norm_before_clip or 0.0 for s in run.data.steps}
    total = np.maximum(norms.values[:, 0], [unclipped[step] for step in norms.steps.tolist()])
    usable = np.flatnonzero(np.isfinite(total) & (total > 0))
    if not len(usable):
        return
    # Against the start: a model that has fitted its data swings widely around a tiny norm.
    start = float(np.median(total[usable[:3]]))
    over = total[usable] > min(_EXPLODING_GROWTH * start, _EXPLODING_NORM)
    # One that comes straight back is a spike. One that is cut short by a NaN does not come back.
    padded = np.append(over, [not np.isfinite(total[-1])] * (_EXPLODING_STEPS - 1))
    lasting = np.lib.stride_tricks.sliding_window_view(padded, _EXPLODING_STEPS).all(axis=1)
    if not lasting.any():
        return
    row = usable[lasting.argmax()]
    then = run.norms_at(int(norms.steps[row]))
    if found := run.flagged_at_any_step(then, then.values >= 0.3 * np.nanmax(then.values)):
        yield Observation(
            "warning",
            f"The norm of the whole gradient was {in_digits(total[row])} at step "
            f"{found.first_step}, compared with {in_digits(start)} at the start. These layers had "
            "the largest gradients.",
            "Lower the learning rate or clip the gradients. Also check the initialisation and "
            "that step's batch.",
            found,
        )


@check("Spikes in the loss or the gradient", statistic="total_norm")
def spike(run: RunStatistics) -> Iterator[Observation]:
    if not (found := spikes(run.data)):
        return
    told = " ".join(map(spike_in_words, found[:_SPIKES_TOLD]))
    more = f" The report's JSON lists all {len(found)}." if len(found) > _SPIKES_TOLD else ""
    ends = [one.recovered_at for one in found]
    yield Observation(
        "warning",
        told + more,
        "Look at the batches of these steps for wrong labels or extreme inputs. If spikes recur "
        "with ordinary batches, lower the learning rate, or Adam's second beta."
        + ("" if any(step.clipped for step in run.data.steps) else " Clip the gradients too."),
        FlaggedLayers(found[0].layers, found[0].step),
        until=None if None in ends else _AFTERMATH + max(end or 0 for end in ends),
    )


def spike_in_words(one: Spike) -> str:
    jumps = {"the loss": one.loss, "the gradient's norm": one.gradient}
    rose = " and ".join(
        f"{name} rose from {in_digits(jump.usual)} to {in_digits(jump.peak)}"
        for name, jump in jumps.items()
        if jump is not None
    )
    led = f", led by {some_of(one.layers, 3)}" if one.layers else ""
    end = (
        "did not come back" if one.recovered_at is None else f"was back by step {one.recovered_at}"
    )
    return f"At step {one.step}, {rose}{led}, and the run {end}."


@check("Vanishing gradients", statistic="grad_norm")
def vanishing(run: RunStatistics) -> Iterator[Observation]:
    norms = run.series("grad_norm")
    shares = Series(norms.steps, norms.values / total_norm(norms)[:, None], norms.measured)
    tiny = (shares.values > 0) & (shares.values < _VANISHING_SHARE)
    if found := run.flagged_until_the_end(shares, tiny & _trains_a_weight(run)):
        yield Observation(
            "warning",
            f"From step {found.first_step} on, each of these layers has a gradient norm under "
            f"{_VANISHING_SHARE:g} of the whole model's, and as little as "
            f"{min(found.values):.0e} of it.",
            "Look for saturated activations, such as a sigmoid or tanh, between these layers and "
            "the loss. Residual connections or normalisation layers help the gradient through.",
            found,
        )


@check("All-zero gradients", statistic="grad_norm")
def dead(run: RunStatistics) -> Iterator[Observation]:
    norms = run.series("grad_norm")
    in_use = np.array([not _is_rarely_used(run, layer) for layer in run.layers])
    if found := run.flagged_until_the_end(
        norms, (norms.values == 0) & _trains_a_weight(run) & in_use
    ):
        yield Observation(
            "warning",
            f"From step {found.first_step} on, every element of these layers' gradients is zero.",
            "Look in and just after these layers for a ReLU whose input is always negative, or "
            "for a multiplication by zero.",
            found,
        )


@check("Parameters without a gradient", statistic="grad_norm", also="modules")
def no_gradient(run: RunStatistics) -> Iterator[Observation]:
    parameters = zip(run.data.model.parameters, run.got_gradient, strict=True)
    missed = [p for p, got_gradient in parameters if p.trainable and p.size and not got_gradient]
    # Pretrained models carry parts for other tasks, such as a mask token or BERT's pooler.
    if any(p.trained for p in run.data.model.parameters):
        missed = [p for p in missed if not run.trained_parameters(p.layer)]
        missed = [p for p in missed if "pooler" not in p.layer.split(".")]
    missed = [p for p in missed if not _is_rarely_used(run, p.layer)]
    if missed and run.long_enough:
        yield Observation(
            "warning",
            f"The optimizer holds {some_of([p.name for p in missed])}, but no gradient arrived "
            f"there in {len(run.data.steps)} steps.",
            "Look for an unused module, a detach() or a torch.no_grad() block. If this is "
            "intended, freeze these parameters with requires_grad_(False).",
            FlaggedLayers(_nearest_the_loss_first(run, {p.layer for p in missed}), run.first_step),
        )


@check("Gradients that barely change", statistic="cosine")
def redundant(run: RunStatistics) -> Iterator[Observation]:
    # In a warm-up the weights hardly move, and a GAN's generator rightly gets a steady signal.
    if rate_still_rising(run.data) or run.data.model.optimizers > 1:
        return
    if found := run.flagged_by_median(run.series("cosine"), lambda c: c > _SIMILAR_COSINE):
        yield Observation(
            "info",
            "Each step's gradient points almost the same way as the previous one. Their cosine "
            f"similarity is usually {min(found.values):.2f} or more.",
            "A higher learning rate or a smaller batch may reach the same loss in less time.",
            found,
        )


@check("Oscillating gradients", statistic="cosine")
def oscillating(run: RunStatistics) -> Iterator[Observation]:
    cosines = run.series("cosine")
    # A small layer's cosine is often near 1 or -1 by chance, and a short run's median is of few.
    last = cosines.steps[representative_steps(run.data, cosines)].max(initial=-1)
    steady = ~(cosines.values[cosines.steps <= last][-_OPPOSITE_READINGS:] > 0).any(axis=0)
    if found := run.flagged_by_median(cosines, lambda c: (c < _OPPOSITE_COSINE) & steady):
        yield Observation(
            "warning",
            "Each step's gradient points almost the opposite way to the previous one. Their "
            f"cosine similarity is usually {max(found.values):.2f} or less.",
            "The updates probably overshoot. Lower the learning rate, or add momentum.",
            found,
        )


@check("Similar attention heads", statistic="max_cosine")
def similar_heads(run: RunStatistics) -> Iterator[Observation]:
    series, modules = run.data.series["max_cosine"], run.data.model.modules
    if found := run.flagged_by_median(series, lambda c: c > _SIMILAR_COSINE, modules):
        yield Observation(
            "info",
            "Two attention heads get nearly the same gradient. The cosine similarity of their "
            f"gradients is usually {min(found.values):.2f} or more.",
            "Check that the heads are initialised differently, or use fewer heads. Skipping some "
            "would save little, because all heads share one matrix product.",
            found,
        )


@check("Sparse gradients", statistic="density")
def sparse(run: RunStatistics) -> Iterator[Observation]:
    density = run.series("density")
    # An embedding's gradient is sparse by design.
    dense = np.array(["Embedding" not in run.data.model.type_of(layer) for layer in run.layers])
    if found := run.flagged_by_median(density, lambda d: (d > 0) & (d < _SPARSE_DENSITY) & dense):
        yield Observation(
            "info",
            f"Usually at most {max(found.values):.1%} of the elements of these layers' gradients "
            "are nonzero.",
            "That is normal for a layer with sparse inputs. Otherwise, look for units that are "
            "never active.",
            found,
        )


def _nearest_the_loss_first(run: RunStatistics, layers: set[str]) -> tuple[str, ...]:
    """Whatever cut them off comes just after the first of these."""
    return tuple(layer for layer in reversed(run.layers) if layer in layers)


def _is_rarely_used(run: RunStatistics, layer: str) -> bool:
    """Whether it looks like an expert: one of a numbered set of which a step uses only some."""
    return any(
        pattern in run.sometimes_used or "expert" in pattern.lower() for pattern in numbered(layer)
    )


def _trains_a_weight(run: RunStatistics) -> Flags:
    """A bias alone may rightly get no gradient, as a key's does, or one just before a norm."""
    return run.has_parameter(lambda parameter: not parameter.name.endswith("bias"))
