"""Checks of where the time goes."""

from __future__ import annotations

from gradsift.advisor.findings.evidence import FEWEST_STEPS, Evidence
from gradsift.records import Finding

_COSTLY = 0.1
_WAITING = 0.3


def costly_backward(run: Evidence) -> Finding | None:
    if run.data.graph is None:
        return None
    step_ms = run.data.graph.step_ms
    series, modules = run.data.series["backward_ms"], run.data.model.modules
    hits = run.usually(series, lambda ms: ms > _COSTLY * step_ms, modules)
    return hits and hits.finding(
        "costly_backward",
        "info",
        f"The backward pass of each takes over {_COSTLY:.0%} of the step, and of the costliest "
        f"{max(hits.values) / step_ms:.0%}.",
        "Its kernels are the place to look for a faster implementation.",
    )


def input_bound(run: Evidence) -> Finding | None:
    # Sums rather than medians: a loader with workers delivers in bursts.
    steps = [(s.step, s.data_ms, s.wall_ms) for s in run.data.steps if s.data_ms is not None]
    if len(steps) < FEWEST_STEPS - 1:
        return None
    share = sum(data for _, data, _ in steps) / sum(wall for _, _, wall in steps)
    if share <= _WAITING:
        return None
    return Finding(
        "input_bound",
        "info",
        (),
        f"{share:.0%} of training time passes between an update and the next forward pass.",
        "That is usually data loading: add DataLoader workers, or prepare the data beforehand. "
        "Skipping backward work cannot shorten it.",
        next(step for step, data, wall in steps if data > _WAITING * wall),
    )
