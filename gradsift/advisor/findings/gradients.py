"""Checks of the gradients' size and direction."""

from __future__ import annotations

import numpy as np

from gradsift.advisor.findings.evidence import FEWEST_STEPS, Evidence
from gradsift.records import Finding, Flags, Floats, Series, some_of

_GROWTH = 100
_HUGE = 1e6
_FAINT = 1e-6
_ALIKE = 0.9
_OPPOSED = -0.8
_SPARSE = 0.05


def nonfinite(run: Evidence) -> Finding | None:
    norms = run.series("grad_norm")
    broken = norms.nonfinite()
    rows = broken.any(axis=1)
    # Later steps break every layer, so only the first says where it began.
    hits = run.hits(norms, broken & (rows.cumsum() == 1)[:, None])
    return hits and hits.finding(
        "nonfinite",
        "error",
        f"Gradients were NaN or infinite at step {hits.first_step}, and at {rows.sum()} of "
        f"{len(norms.steps)} steps.",
        "Check that step's batch and the last layer listed, or try a lower learning rate. "
        "Clipping by norm spreads one layer's NaN to all.",
    )


def exploding(run: Evidence) -> Finding | None:
    norms = run.series("grad_norm")
    after = _whole(norms)
    unclipped = {s.step: s.norm_before_clip or 0.0 for s in run.data.steps}
    whole = np.maximum(after, [unclipped[step] for step in norms.steps.tolist()])
    usable = np.flatnonzero(np.isfinite(whole) & (whole > 0))
    if not len(usable):
        return None
    # Against the start: a model that has fitted its data swings widely around a tiny norm.
    start = float(np.median(whole[usable[:3]]))
    over = usable[whole[usable] > min(_GROWTH * start, _HUGE)]
    if not len(over):
        return None
    row = over[0]
    largest = np.zeros_like(norms.measured)
    largest[row] = norms.values[row] >= 0.3 * np.nanmax(norms.values[row])
    hits = run.hits(norms, largest)
    return hits and hits.finding(
        "exploding",
        "warning",
        f"The gradient's norm was {whole[row]:.3g} at step {hits.first_step}, against {start:.3g} "
        "at the start. These layers held most of it.",
        "Lower the learning rate, clip gradients, or check the initialisation and that batch.",
    )


def vanishing(run: Evidence) -> Finding | None:
    norms = run.series("grad_norm")
    shares = Series(norms.steps, norms.values / _whole(norms)[:, None], norms.measured)
    hits = run.to_the_end(
        shares, (shares.values > 0) & (shares.values < _FAINT) & _has_weights(run)
    )
    return hits and hits.finding(
        "vanishing",
        "warning",
        f"From step {hits.first_step} on, these layers get under {_FAINT:g} of the gradient's norm "
        f"(as little as {min(hits.values):.0e}).",
        "Look for saturated activations after them; add residual connections or normalisation.",
    )


def dead(run: Evidence) -> Finding | None:
    norms = run.series("grad_norm")
    hits = run.to_the_end(norms, (norms.values == 0) & _has_weights(run))
    return hits and hits.finding(
        "dead",
        "warning",
        f"From step {hits.first_step} on, every element of these gradients is zero.",
        "Look after the last layer listed for a ReLU that is always off, or a factor of zero.",
    )


def no_gradient(run: Evidence) -> Finding | None:
    parameters = zip(run.data.model.parameters, run.reached, strict=True)
    missed = [p for p, reached in parameters if p.trainable and p.size and not reached]
    if not missed or len(run.data.steps) < FEWEST_STEPS:
        return None
    return Finding(
        "no_gradient",
        "warning",
        tuple(dict.fromkeys(parameter.layer for parameter in missed)),
        f"In {len(run.data.steps)} steps, no gradient reached {some_of([p.name for p in missed])}.",
        "Look for an unused module, a detach() or a no_grad block. If it is meant, freeze them.",
        run.first_step,
    )


def redundant(run: Evidence) -> Finding | None:
    hits = run.usually(run.series("cosine"), lambda cosine: cosine > _ALIKE)
    return hits and hits.finding(
        "redundant",
        "info",
        f"Each gradient repeats the last: their cosine is usually {min(hits.values):.2f} or more.",
        "A higher learning rate or a smaller batch may get as far in less time.",
    )


def oscillating(run: Evidence) -> Finding | None:
    hits = run.usually(run.series("cosine"), lambda cosine: cosine < _OPPOSED)
    return hits and hits.finding(
        "oscillating",
        "warning",
        f"Each gradient undoes the last: their cosine is usually {max(hits.values):.2f} or less.",
        "Lower the learning rate, or add momentum.",
    )


def similar_heads(run: Evidence) -> Finding | None:
    series, modules = run.data.series["max_cosine"], run.data.model.modules
    hits = run.usually(series, lambda cosine: cosine > _ALIKE, modules)
    return hits and hits.finding(
        "similar_heads",
        "info",
        f"Two heads get nearly the same gradient: their cosine is {min(hits.values):.2f} or more.",
        "Check that the heads are initialised apart, or use fewer. They share one matrix product, "
        "so skipping some would save little.",
    )


def sparse(run: Evidence) -> Finding | None:
    hits = run.usually(run.series("density"), lambda density: (density > 0) & (density < _SPARSE))
    return hits and hits.finding(
        "sparse",
        "info",
        f"At most {max(hits.values):.1%} of these gradients' elements are nonzero.",
        "That is usual for an embedding, where sparse=True may be faster. Elsewhere, look for "
        "dead units.",
    )


def _whole(norms: Series) -> Floats:
    return np.sqrt((np.where(norms.measured, norms.values, 0.0) ** 2).sum(axis=1))


def _has_weights(run: Evidence) -> Flags:
    """A bias alone may rightly get no gradient, as a key's does, or one just before a norm."""
    return run.where(lambda trained: any(not p.name.endswith("bias") for p in trained))
