"""What a policy would skip and save on a profiled model, and what a run really skipped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from gradsift.advisor.comparison.outcomes import applied_policy
from gradsift.advisor.cost.affected import acted_on, branch_modules
from gradsift.advisor.cost.pricing import (
    compiled_sets,
    dropped_flags,
    exact_saving,
    flags,
    priceable,
    saving,
)
from gradsift.advisor.cost.reliability import cautions
from gradsift.advisor.cost.replay import SimulatedRun, simulate
from gradsift.policy import DropBranches, Policy, Rule, SkipRows, Truncate
from gradsift.policy.compiled import compiled_problems
from gradsift.policy.rules import RULES
from gradsift.records import Flags, Floats, Model, RunData, Skip, ancestors, once_per_run

_STRETCHES = 100


@dataclass(frozen=True)
class SkipMap:
    """How often each layer is skipped, in each stretch of a run."""

    #: Those that are ever skipped, in execution order.
    layers: list[str]
    #: The steps at which the stretches begin, and then the last one's end.
    edges: list[int]
    #: For each layer and stretch, the share of steps.
    shares: Floats
    #: The rules that save work in a layer without skipping it, each with the layers that gain.
    apart: Sequence[tuple[Rule, Sequence[str]]] = ()


@dataclass(frozen=True)
class Preview:
    """What a policy would do to a profiled run."""

    #: None if the run has no timings to predict it from.
    saving: float | None
    #: The part of that which leaves the gradients as they are.
    exact_saving: float
    warnings: list[str]
    skips: SkipMap

    @property
    def change(self) -> str:
        """What it would do to a run's time, as in "save 12.0% of"."""
        saved = self.saving or 0.0
        return f"save {saved:.1%} of" if saved >= 0 else f"add {-saved:.1%} to"


def preview(policy: Policy, data: RunData, total_steps: int) -> Preview:
    """Raises `PolicyError` if the policy does not fit the run's model."""
    simulated = simulate(policy, data, total_steps)
    warnings = simulated.policy.cautions() + [
        f"The {guard} guard would hold a rule back in {share:.0%} of steps."
        for guard in ("min_gap", "max_skipped")
        if (share := simulated.held_by(guard))
    ]
    warnings += [f"apply would refuse {why}." for _, why in compiled_problems(simulated.policy)]
    allowed = data.graph.recompilations if data.graph else None
    if allowed is not None and (needed := len(compiled_sets(simulated.plans))) > allowed:
        warnings.append(
            f"This needs {needed} recompilations, and apply would allow {allowed}. The layers that "
            "are frozen after those would save less than is predicted."
        )
    if any(action.variance for plan in simulated.plans for action in plan.of(SkipRows)):
        warnings.append("The prediction leaves out the time that sampling rows saves or costs.")
    saved = saving(simulated, data) if priceable(data) else None
    doubts = cautions(data) if saved is not None and policy.rules else []
    exact = 0.0 if saved is None else exact_saving(simulated, data)
    return Preview(saved, exact, warnings + doubts, _planned(simulated, data))


def _skips_no_layer(rule: Rule) -> bool:
    return rule.exact or rule.action_type is SkipRows


def _planned(simulated: SimulatedRun, data: RunData) -> SkipMap:
    model = data.model
    places = {name: place for place, name in enumerate(model.modules)}
    owners = [places[p.layer] if p.trainable else None for p in model.parameters]
    frozen = {
        numbers: {place for number in numbers if (place := owners[number]) is not None}
        for numbers in {plan.skipped for plan in simulated.plans}
    }
    touched = flags([frozen[plan.skipped] for plan in simulated.plans], len(places))
    _add_branches(touched, dropped_flags(simulated.plans, model), model)
    for column, plan in enumerate(simulated.plans):
        for action in (one for one in plan.of(Truncate) if not one.exact):
            touched[[places[name] for name in action.modules], column] = True
    weights = np.zeros((len(simulated.plans), len(simulated.edges) - 1))
    weights[np.arange(len(weights)), simulated.parts] = simulated.shares
    found = _ordered(model, simulated.edges, touched @ (weights / weights.sum(axis=0)))
    rules = (one for one in simulated.policy.rules if _skips_no_layer(one.rule))
    return replace(found, apart=[(one.rule, acted_on(one, model, data.graph)) for one in rules])


def _add_branches(touched: Flags, dropped: Flags, model: Model) -> None:
    """`touched` has a row for each module, and `dropped` one for each residual branch."""
    places = {name: place for place, name in enumerate(model.modules)}
    for branch, when in zip(model.branches or (), dropped, strict=True):
        if when.any():
            touched[[places[name] for name in branch_modules(model, branch)]] |= when


@once_per_run
def skipped(data: RunData) -> SkipMap:
    policy = applied_policy(data)
    # A run records what each kind of rule did, so a kind is on the map if any of its rules skips.
    kinds = {r.kind: r for r in sorted(policy.rules if policy else (), key=_skips_no_layer)[::-1]}
    gained = {
        kind: np.zeros(len(data.model.modules), dtype=bool)
        for kind, rule in kinds.items()
        if _skips_no_layer(rule)
    }
    for skip in data.skips:
        if skip.rule in gained:
            gained[skip.rule] |= skip.modules
    apart = [(kinds[k], list(compress(data.model.modules, where))) for k, where in gained.items()]
    skips = [skip for skip in data.skips if skip.rule not in gained]
    found = _recorded(data, skips) if skips else SkipMap([], [], np.empty((0, 0)))
    return replace(found, apart=apart)


def _recorded(data: RunData, skips: Sequence[Skip]) -> SkipMap:
    first, count = data.steps[0].step, data.steps[-1].step + 1 - data.steps[0].step
    width = -(
        -max(count, data.info.planned_steps or 0 if data.info.status == "running" else 0)
        // _STRETCHES
    )
    by_step = np.zeros((count, len(data.model.modules)), dtype=bool)
    # Of a dropped branch, a run records only the module that names it.
    branches = [data.model.modules.index(branch.name) for branch in data.model.branches or ()]
    dropped = np.zeros((count, len(branches)), dtype=bool)
    dropping = {
        kind.model_fields["kind"].default for kind in RULES if kind.action_type is DropBranches
    }
    for skip in skips:
        by_step[skip.step - first] |= skip.modules
        if skip.rule in dropping:
            dropped[skip.step - first] |= skip.modules[branches]
    _add_branches(by_step.T, dropped.T, data.model)
    edges = np.array([*range(0, count, width), count])
    shares = np.stack([part.mean(axis=0) for part in np.split(by_step, edges[1:-1])], axis=1)
    return _ordered(data.model, (first + edges).tolist(), shares)


def _ordered(model: Model, edges: list[int], shares: Floats) -> SkipMap:
    """`shares` has a row for each module. One with no parameters follows its last layer."""
    order = {above: place for place, layer in enumerate(model.layers) for above in ancestors(layer)}
    order |= {layer: place for place, layer in enumerate(model.layers)}
    rows = sorted(
        np.flatnonzero(shares.any(axis=1)).tolist(),
        key=lambda row: order.get(model.modules[row], -1),
    )
    return SkipMap([model.modules[row] for row in rows], edges, shares[rows])
