"""Checks of the gradients' size and direction."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradsift.advisor.analysis.layers import representative_steps
from gradsift.advisor.findings.check import Observation, check
from gradsift.advisor.findings.run_statistics import FlaggedLayers, RunStatistics
from gradsift.records import Flags, Floats, Series, some_of

_EXPLODING_GROWTH = 100
_EXPLODING_NORM = 1e6
_VANISHING_SHARE = 1e-6
_SIMILAR_COSINE = 0.9
_OPPOSITE_COSINE, _OPPOSITE_READINGS = -0.8, 5
_SPARSE_DENSITY = 0.05


@check("NaN or infinite gradients", statistic="grad_norm")
def nonfinite(run: RunStatistics) -> Iterator[Observation]:
    norms = run.series("grad_norm")
    broken = norms.nonfinite()
    rows = broken.any(axis=1)
    # Later steps break every layer, so only the first says where it began.
    if found := run.flagged_at_any_step(norms, broken & (rows.cumsum() == 1)[:, None]):
        yield Observation(
            "error",
            f"Gradients first became NaN or infinite at step {found.first_step}. It happened in "
            f"{rows.sum()} of {len(norms.steps)} steps.",
            "Check that step's batch, or try a lower learning rate. Start with the affected layer "
            "that is nearest to the loss, because the backward pass carries a NaN to the layers "
            "before it. Clipping by norm spreads it to every layer.",
            found,
        )


@check("Exploding gradients", statistic="grad_norm")
def exploding(run: RunStatistics) -> Iterator[Observation]:
    norms = run.series("grad_norm")
    unclipped = {s.step: s.norm_before_clip or 0.0 for s in run.data.steps}
    total = np.maximum(_total_norm(norms), [unclipped[step] for step in norms.steps.tolist()])
    usable = np.flatnonzero(np.isfinite(total) & (total > 0))
    if not len(usable):
        return
    # Against the start: a model that has fitted its data swings widely around a tiny norm.
    start = float(np.median(total[usable[:3]]))
    over = usable[total[usable] > min(_EXPLODING_GROWTH * start, _EXPLODING_NORM)]
    if not len(over):
        return
    row = over[0]
    largest = np.zeros_like(norms.measured)
    largest[row] = norms.values[row] >= 0.3 * np.nanmax(norms.values[row])
    if found := run.flagged_at_any_step(norms, largest):
        yield Observation(
            "warning",
            f"The norm of the whole gradient was {total[row]:.3g} at step {found.first_step}, "
            f"compared with {start:.3g} at the start. These layers had the largest gradients.",
            "Lower the learning rate or clip the gradients. Also check the initialisation and "
            "that step's batch.",
            found,
        )


@check("Vanishing gradients", statistic="grad_norm")
def vanishing(run: RunStatistics) -> Iterator[Observation]:
    norms = run.series("grad_norm")
    shares = Series(norms.steps, norms.values / _total_norm(norms)[:, None], norms.measured)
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
    if found := run.flagged_until_the_end(norms, (norms.values == 0) & _trains_a_weight(run)):
        yield Observation(
            "warning",
            f"From step {found.first_step} on, every element of these layers' gradients is zero.",
            "Look in and just after these layers for a ReLU whose input is always negative, or "
            "for a multiplication by zero.",
            found,
        )


@check("Parameters without a gradient", statistic="grad_norm")
def no_gradient(run: RunStatistics) -> Iterator[Observation]:
    parameters = zip(run.data.model.parameters, run.got_gradient, strict=True)
    missed = [p for p, got_gradient in parameters if p.trainable and p.size and not got_gradient]
    if missed and run.long_enough:
        yield Observation(
            "warning",
            f"The optimizer holds {some_of([p.name for p in missed])}, but no gradient arrived "
            f"there in {len(run.data.steps)} steps.",
            "Look for an unused module, a detach() or a torch.no_grad() block. If this is "
            "intended, freeze these parameters with requires_grad_(False).",
            FlaggedLayers(tuple(dict.fromkeys(p.layer for p in missed)), run.first_step),
        )


@check("Gradients that barely change", statistic="cosine")
def redundant(run: RunStatistics) -> Iterator[Observation]:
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


@check("Similar attention heads", statistic="cosine")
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
    if found := run.flagged_by_median(density, lambda d: (d > 0) & (d < _SPARSE_DENSITY)):
        yield Observation(
            "info",
            f"Usually at most {max(found.values):.1%} of the elements of these layers' gradients "
            "are nonzero.",
            "That is normal for an embedding, where sparse=True may be faster. In other layers, "
            "look for units that are never active.",
            found,
        )


def _total_norm(norms: Series) -> Floats:
    return np.sqrt((np.where(norms.measured, norms.values, 0.0) ** 2).sum(axis=1))


def _trains_a_weight(run: RunStatistics) -> Flags:
    """A bias alone may rightly get no gradient, as a key's does, or one just before a norm."""
    return run.has_parameter(lambda parameter: not parameter.name.endswith("bias"))
