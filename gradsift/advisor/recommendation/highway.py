"""The k that Highway-BP needs on a profiled model, and whether it would be faster there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradsift.advisor.cost.highway_speed import Speeds
from gradsift.policy import Guards, Policy
from gradsift.policy.rules.highway import MAX_K, Highway
from gradsift.policy.schema import FORMAT
from gradsift.records import SCOPES, Level, Probe, RunData, some_of

NOT_PROBED = "Highway-BP was not probed"
#: Opens the advice, for a reader who has not met the method.
DEFINITION = "Highway-BP is an approximate backward pass that gets more exact as its k rises."
MIN_COSINE = 0.99
# A layer's timing is trusted to this factor.
_FASTER = 1.15
# Exact is chosen if its speed is this share of the truncated one's.
_NEARLY = 0.9


@dataclass(frozen=True)
class HighwayAdvice:
    """The k that Highway-BP needs on one profile, its speed, and the rule if it is faster."""

    sentence: str
    #: The rest is empty if no probe ran.
    along: Literal["depth", "time"] | None = None
    length: int | None = None
    min_cosine: float = MIN_COSINE
    #: The smallest level that holds `min_cosine` on the later probes. None if none that was tried.
    k: int | None = None
    gamma: float | None = None
    #: The lowest cosine that it had there.
    cosine: float | None = None
    growing: bool = False
    #: The speed-up on this device, at `k` and exact: of the recurrent layers, or of a step.
    speedup: float | None = None
    exact_speedup: float | None = None
    #: A projection: from how many devices it would beat sharding the layers in sequence.
    devices: int | None = None
    #: Only if it was timed to be faster.
    rule: Highway | None = None

    @property
    def brief(self) -> str:
        """For the terminal and a policy's comments: one line, unless it is recommended."""
        if self.along is None or self.rule is not None:
            return self.sentence
        return "Highway-BP, an approximate backward pass, would not pay here."

    def rule_to_try(self) -> Highway | None:
        """The recommended rule, or else one that holds `min_cosine` although it is no faster."""
        if self.rule is not None or self.along is None:
            return self.rule
        goal = f"the required cosine of {self.min_cosine:g}"
        if self.k is None:
            return Highway(k="exact", reason=f"No k that was tried reaches {goal}.")
        return Highway(k=self.k, gamma=self.gamma or 0.0, reason=f"k = {self.k} reaches {goal}.")

    def policy(self) -> Policy | None:
        if self.rule is None:
            return None
        if self.rule.k == "exact":
            return Policy(format=FORMAT, rules=(self.rule,))
        reason = (
            "Highway-BP needs no warm-up and no limit on density, because min_cosine checks it "
            "against the true gradient from the first step."
        )
        guards = Guards(warmup=0, min_density=0, reason=reason)
        return Policy(format=FORMAT, guards=guards, rules=(self.rule,))


def cosine_at(probe: Probe, level: Level) -> float:
    """The lower of the two scopes'. Past the end of a sweep, its last value stands."""
    assert level.k is not None
    rows = [n for n, (k, g) in enumerate(probe.levels) if g == level.gamma and (k or 0) <= level.k]
    return float(probe.cosine[rows[-1], : len(SCOPES)].min()) if rows else -math.inf


def judged(probes: Sequence[Probe]) -> Sequence[Probe]:
    """Those that k must hold on. The first is of a model that has hardly trained."""
    return probes[1:] or probes


def smallest(probes: Sequence[Probe], min_cosine: float) -> tuple[Level, float] | None:
    """The cosine is not monotone in k, so every level is looked at."""
    levels = sorted({level for probe in probes for level in probe.levels})
    scored = [(level, min(cosine_at(probe, level) for probe in probes)) for level in levels]
    exact_from = max(probe.length for probe in probes)
    holding = [one for one in scored if one[1] >= min_cosine or (one[0].k or 0) >= exact_from]
    # Of two that are as good, the one with less γ.
    return min(holding, key=lambda one: (one[0].k, -round(one[1], 4)), default=None)


def advise(
    data: RunData, min_cosine: float = MIN_COSINE, *, only_exact: bool = False
) -> HighwayAdvice:
    if data.info.kind != "profile" or not data.probes:
        return HighwayAdvice(_why_none(data), min_cosine=min_cosine)
    last = data.probes[-1]
    probes = [probe for probe in data.probes if probe.along == last.along]
    found = smallest(judged(probes), min_cosine)
    level, cosine = found or (None, None)
    k = None if level is None else level.k
    needs = [smallest([probe], min_cosine) for probe in probes[-2:]]
    before, now = (math.inf if one is None else one[0].k or 0 for one in (needs[0], needs[-1]))
    speeds = Speeds(data)
    in_time = last.along == "time"
    rule = _rule(speeds, level if in_time and not only_exact else None, min_cosine)

    unit = "time steps" if in_time else "residual connections"
    goal = f"a cosine of {min_cosine:g} with the true gradient, through {last.length} {unit}"
    if level is None:
        tried = max(one.k or 0 for one in last.levels)
        parts = [f"No k up to {tried} reaches {goal}."]
    else:
        gamma = f" with γ = {level.gamma:g}" if level.gamma else ""
        parts = [f"Here k = {k}{gamma} reaches {goal}."]
    if now > before:
        parts.append(
            f"The k that it needs is still growing: step {probes[-2].step} needed {before}."
        )
    elif len(probes) == 1:
        parts.append(f"That is from step {last.step} alone, and k tends to grow in training.")
    speedup = devices = None
    if k is not None and in_time:
        speedup = speeds.of_layers(k) if speeds.layers else None
    elif k is not None:
        speedup, devices = speeds.of_depth(k), speeds.devices_to_pay(k)
        parts.append(_in_depth(speedup, devices))
    if speeds.layers:
        parts.append(_in_time(speeds, k if in_time else None, rule))
    return HighwayAdvice(
        sentence=" ".join([DEFINITION, *parts]),
        along=last.along,
        length=last.length,
        min_cosine=min_cosine,
        k=k,
        gamma=None if level is None else level.gamma,
        cosine=cosine,
        growing=now > before,
        speedup=speedup,
        exact_speedup=speeds.of_layers(None) if speeds.layers else None,
        devices=devices,
        rule=rule,
    )


def _rule(speeds: Speeds, level: Level | None, min_cosine: float) -> Highway | None:
    """For the layers that are faster, in whichever way leaves all of them faster."""

    def faster(k: int | None) -> list[str]:
        return [layer for layer in speeds.layers if speeds.of_layers(k, [layer]) >= _FASTER]

    def timed(k: int | None) -> str:
        return f"{speeds.of_layers(k, faster(k)):.1f} times as fast as PyTorch's own"

    def overall(k: int | None) -> float:
        return speeds.of_layers(k, taking=faster(k))

    if level is not None and level.k is not None and (layers := faster(level.k)):
        held = (k for k in range(level.k, MAX_K + 1) if set(layers) <= set(faster(k)))
        if not faster(None) or overall(None) < _NEARLY * overall(level.k):
            return Highway(
                layers=_names(layers),
                k=level.k,
                gamma=level.gamma,
                min_cosine=min_cosine,
                max_k=max(held),
                reason=(
                    f"At this k the gradient keeps a cosine of {min_cosine:g} with the true one, "
                    f"and the layer is {timed(level.k)}."
                ),
            )
    if not faster(None):
        return None
    reason = f"This way the layer is {timed(None)}, and its gradients stay exact."
    return Highway(layers=_names(faster(None)), k="exact", reason=reason)


def _names(layers: Sequence[str]) -> tuple[str, ...]:
    """A model that is itself the recurrent layer has no name."""
    return tuple(layer or "*" for layer in layers)


def _speed_in_words(speedup: float) -> str:
    if abs(speedup - 1) < 0.05:
        return "no faster"
    return f"{speedup:.1f} times as fast" if speedup > 1 else f"{1 / speedup:.1f} times slower"


def _in_depth(speedup: float, devices: int | None) -> str:
    beyond = (
        "more devices would not make it faster either"
        if devices is None
        else f"it would be faster from about {devices} devices"
    )
    return f"On this device it is {_speed_in_words(speedup)}; {beyond} (a projection)."


def _in_time(speeds: Speeds, k: int | None, rule: Highway | None) -> str:
    exact = f"{_speed_in_words(speeds.of_layers(None))} with k: exact"
    both = (
        exact if k is None else f"{_speed_in_words(speeds.of_layers(k))} with k = {k}, and {exact}"
    )
    choice = "so it is not recommended" if rule is None else f"so use k: {rule.k}"
    return f"Timed against PyTorch's own layer, {some_of(speeds.layers)} is {both}, {choice}."


def _why_none(data: RunData) -> str:
    model = data.model
    if data.info.kind != "profile":
        return f"{NOT_PROBED}: only a profile does that."
    if model.joins == () and not model.recurrent:
        return "Highway-BP does not apply: the model has no residual connection, GRU or LSTM."
    if notes := [note for note in data.info.notes if note.startswith(NOT_PROBED)]:
        return notes[-1]
    if model.compiled:
        return f"{NOT_PROBED}: the model is compiled or scripted."
    if data.info.detail == "light":
        return f'{NOT_PROBED}: profile with detail="standard".'
    if model.joins is None and data.steps:
        return f"{NOT_PROBED}: the model's graph could not be seen, as the run's notes explain."
    return f"{NOT_PROBED}: that needs four steps or more, and probes=True."
