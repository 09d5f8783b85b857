"""The check for NaN and infinite values."""

from __future__ import annotations

from collections.abc import Iterator

from gradsift.advisor.analysis.layers import norms_before_clipping
from gradsift.advisor.findings.check import Observation, check
from gradsift.advisor.findings.run_statistics import RunStatistics


@check("NaN or infinite gradients", statistic="grad_norm")
def nonfinite(run: RunStatistics) -> Iterator[Observation]:
    norms = norms_before_clipping(run.data)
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
