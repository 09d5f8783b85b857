"""Puts causes before their effects, and folds each effect into the finding that explains it."""

from __future__ import annotations

import dataclasses
import math
import typing
from collections.abc import Sequence
from typing import NamedTuple

from gradsift.advisor.findings.check import Check, Observation
from gradsift.records import Finding, Severity, some_of

_NO_GRADIENT_LEFT = {"dead", "vanishing", "sparse", "not_updating", "rate_too_low"}
_DIVERGENCE = _NO_GRADIENT_LEFT | {
    *("nonfinite", "scaler_skips", "exploding", "spike", "oscillating", "update_too_large"),
    *("dead_units", "saturated_units", "growing_activations", "near_fp16_limit", "redundant"),
    "similar_heads",
}
_STANDSTILL = {"not_updating", "rate_too_low", "redundant"}
#: What each kind of finding can bring about.
EFFECTS: dict[str, set[str]] = {
    "never_cleared": _DIVERGENCE,
    "clip_before_unscale": _STANDSTILL,
    "double_softmax": {"vanishing", "growing_activations", "saturated_units"},
    "schedule_too_short": _STANDSTILL,
    "rate_too_low": _STANDSTILL,
    "growing_activations": _DIVERGENCE,
    "near_fp16_limit": {"nonfinite", "scaler_skips", "growing_activations"},
    "update_too_large": _DIVERGENCE,
    "exploding": _DIVERGENCE,
    "spike": _DIVERGENCE,
    "dead_units": _NO_GRADIENT_LEFT,
    "saturated_units": _NO_GRADIENT_LEFT | {"spike"},
    "nonfinite": _DIVERGENCE,
    "dead": {"not_updating", "rate_too_low"},
    "vanishing": {"not_updating", "rate_too_low"},
}
_SEVERITIES = typing.get_args(Severity)


class Found(NamedTuple):
    """A finding, with the check and the observation that it was made from."""

    finding: Finding
    check: Check
    seen: Observation

    @property
    def earliest(self) -> int:
        return self.finding.first_step if self.seen.earliest is None else self.seen.earliest

    def explains(self, other: Found) -> bool:
        until = math.inf if self.seen.until is None else self.seen.until
        in_time = self.earliest <= other.finding.first_step and other.earliest <= until
        return in_time and other.finding.kind in EFFECTS.get(self.finding.kind, ())


def in_order(found: Sequence[Found]) -> list[Finding]:
    """By severity, with a cause as severe as its effects. An error is never folded in.

    Of those that may have begun at the same step, `found` has the likelier cause first.
    """
    kept: list[Found] = []
    effects: list[list[Found]] = []
    ranks: list[int] = []
    for one in sorted(found, key=lambda one: (one.finding.severity == "info", one.earliest)):
        rank = _SEVERITIES.index(one.finding.severity)
        cause = next((n for n, other in enumerate(kept) if other.explains(one)), None)
        if cause is not None:
            ranks[cause] = min(ranks[cause], rank)
        if cause is not None and one.finding.severity != "error":
            effects[cause].append(one)
        else:
            kept.append(one)
            effects.append([])
            ranks.append(rank)

    def key(n: int) -> tuple[int, float, int]:
        finding = kept[n].finding
        place = [one.finding for one in found].index(finding) if finding.severity == "info" else n
        return ranks[n], -(finding.time_at_stake or 0), place

    return [_with_effects(kept[n].finding, effects[n]) for n in sorted(range(len(kept)), key=key)]


class Worst(NamedTuple):
    """A run's most severe finding, and the warning that probably brought it about."""

    finding: Finding
    cause: Finding | None

    @property
    def fix(self) -> str:
        return (self.cause or self.finding).advice


def worst_of(findings: Sequence[Finding]) -> Worst | None:
    """Of findings that are `in_order`. None if there is no warning and no error."""
    if not findings or findings[0].severity == "info":
        return None
    worst = min(findings, key=lambda one: _SEVERITIES.index(one.severity))
    # A warning stands before an error only as the cause of one.
    before = findings[: findings.index(worst)]
    causes = (one for one in before if worst.kind in EFFECTS.get(one.kind, ()))
    return Worst(worst, next(causes, None))


def _with_effects(cause: Finding, effects: Sequence[Found]) -> Finding:
    told = [
        f'"{one.check.title}"'
        + (f" in {some_of(one.finding.layers, 2)}" if one.finding.layers else "")
        + f" from step {one.finding.first_step}"
        for one in effects
        if one.finding.severity != "info"
    ]
    also = f" This probably also explains {'; '.join(told)}." if told else ""
    kinds = tuple(dict.fromkeys(one.finding.kind for one in effects))
    return dataclasses.replace(cause, evidence=cause.evidence + also, explains=kinds)
