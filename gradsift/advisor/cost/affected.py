"""Which of a model's modules a policy's rules touch."""

from __future__ import annotations

from collections.abc import Sequence

from gradsift.advisor.cost.pricing import ANY_LENGTH
from gradsift.policy import DropBranches, Policy, SkipRows
from gradsift.policy.resolved import ResolvedPolicy
from gradsift.policy.rules.base import ResolvedRule
from gradsift.records import Branch, Graph, Model, ancestors


def rules_touching(
    policy: Policy, model: Model, module: str, graph: Graph | None = None
) -> list[ResolvedRule]:
    """The rules that apply to this module, to one inside it, or to a residual branch around it.

    With a profile's `graph`, a rule for zero rows counts only where there were some.
    """
    held = _parameters_under(model, module)

    def touches(one: ResolvedRule) -> bool:
        if held & one.affected_parameters:
            return True
        if any(module in ancestors(target) for target in acted_on(one, model, graph)):
            return True
        drops = issubclass(one.rule.action_type, DropBranches)
        dropped = (b for b in model.branches or () if drops and b.name in one.targets.modules)
        return any(_is_inside(model, module, branch) for branch in dropped)

    return [one for one in ResolvedPolicy(policy, model, ANY_LENGTH).rules if touches(one)]


def acted_on(one: ResolvedRule, model: Model, graph: Graph | None) -> Sequence[str]:
    """A rule's modules. One for zero rows covers them all, but acts only in those with some."""
    if graph is None or one.rule.action_type is not SkipRows:
        return one.targets.modules
    sparse = {model.modules[node.module] for node in graph.nodes if node.module is not None}
    return [module for module in one.targets.modules if module in sparse]


def branch_modules(model: Model, branch: Branch) -> set[str]:
    """The module that names a residual branch, and the layers that train only through it."""
    inside = (model.parameters[number] for number in branch.parameters)
    return {branch.name, *(parameter.layer for parameter in inside if parameter.trainable)}


def _is_inside(model: Model, module: str, branch: Branch) -> bool:
    """A branch lists only parameters, so a module that trains none goes by those around it."""
    training, layers = model.learning_parameters(), branch_modules(model, branch)
    if _parameters_under(model, module) & training:
        return False
    places = [place for place, name in enumerate(model.modules) if name in layers]
    place = model.modules.index(module)
    outside = {model.parameters[number].layer for number in training} - layers
    if places[0] < place < places[-1] and outside.isdisjoint(model.modules[places[0] : places[-1]]):
        return True
    inside = training.intersection(branch.parameters)
    above = (training & _parameters_under(model, parent) for parent in ancestors(module))
    # A parent that holds the whole branch may also hold the addition, and what follows it.
    return next(filter(None, above), inside) < inside or branch.name in ancestors(module)


def _parameters_under(model: Model, module: str) -> set[int]:
    prefix = f"{module}." if module else ""
    return {
        number
        for number, parameter in enumerate(model.parameters)
        if any(name.startswith(prefix) for name in parameter.names)
    }
