"""What a policy can do to a compiled model, each part of which has one backward node."""

from __future__ import annotations

from collections.abc import Iterator

from gradsift.policy.actions import DropBranches, SkipParameters, SkipRows, Truncate, union
from gradsift.policy.resolved import ResolvedPolicy
from gradsift.policy.rules.base import ResolvedRule
from gradsift.records import Model, some_of

#: Each set of frozen layers is compiled anew, and by default Dynamo keeps eight versions in all.
MOST_RECOMPILATIONS = 4


def droppable(model: Model) -> set[str]:
    """The residual branches that hold no compiled code, which would run on zeros if dropped."""
    return {
        branch.name
        for branch in model.branches or ()
        if model.compiled_part(branch.name) is None
        and all(_part_of(model, number) is None for number in branch.parameters)
    }


def compiled_problems(policy: ResolvedPolicy) -> Iterator[tuple[ResolvedRule, str]]:
    """The rules that can save no time because the model is compiled, each with the reason."""
    for resolved in policy.rules if policy.model.compiled else ():
        if not resolved.rule.works_compiled and (why := _why_not(resolved, policy)):
            subject = _subject(policy.model)
            yield resolved, f"rule {resolved.number} ({resolved.rule.kind}): {subject}, and {why}"


def _subject(model: Model) -> str:
    if model.compiled == ("",):
        return "the model is compiled or scripted as a whole"
    return f"the model has compiled parts ({some_of(model.compiled)})"


def _part_of(model: Model, parameter: int) -> str | None:
    return model.compiled_part(model.parameters[parameter].layer)


def _why_not(resolved: ResolvedRule, policy: ResolvedPolicy) -> str | None:
    model, rule, targets = policy.model, resolved.rule, resolved.targets
    if issubclass(rule.action_type, SkipParameters):
        if _may_save(resolved, policy):
            return None
        return (
            "compiled code computes all of its gradients or none, so this rule would save no time; "
            "compile the blocks one by one and name whole blocks, or use only freeze rules"
        )
    if issubclass(rule.action_type, DropBranches):
        covered = (n for n, one in enumerate(model.parameters) if rule.covers(one.names))
        if targets.complete:
            works = bool(targets.modules) and droppable(model).issuperset(targets.modules)
        else:
            works = any(_part_of(model, number) is None for number in covered)
        why = "a residual branch that holds compiled code cannot be left out of the backward pass"
        return None if works else f"{why}; train the plain model, or remove the rule"
    if issubclass(rule.action_type, SkipRows):
        if not set(model.layers).isdisjoint(targets.modules):
            return None
        why = "the matrix products inside compiled code cannot be changed"
        return f"{why}; train the plain model, or remove the rule"
    in_time = all(isinstance(one, Truncate) and one.along == "time" for one in resolved.actions)
    if in_time and all(model.compiled_part(name) is None for name in targets.modules):
        return None
    return "Highway-BP cannot enter compiled code; train the plain model, or remove the rule"


def _may_save(resolved: ResolvedRule, policy: ResolvedPolicy) -> bool:
    """Whether it covers a plain layer, or a compiled part that can be skipped whole."""
    model = policy.model
    learning = model.learning_parameters()
    kept = learning - union(one.targets.parameters for one in policy.planning(SkipParameters))
    running = {_part_of(model, number) for number in kept} - {None}
    own = {_part_of(model, number) for number in resolved.targets.parameters & learning}
    # Something has to train in every step.
    several = len({_part_of(model, number) for number in learning}) > 1
    return not own or None in own or (several and bool(own - running))
