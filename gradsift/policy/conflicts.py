"""Finds rules that cannot share a module, as `Rule.conflicts_with` declares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradsift.policy.names import covers, matcher
from gradsift.policy.rules.base import ResolvedRule, Rule


def conflict_by_name(rules: Sequence[Rule]) -> tuple[int, str] | None:
    """A conflict that shows without a model: the later rule's number, and the message."""
    numbered = {number: rule for number, rule in enumerate(rules, 1) if not rule.exclude}
    for kind in dict.fromkeys(map(type, rules)):
        own = {n: rule.layers for n, rule in numbered.items() if type(rule) is kind}
        others = {n: rule.layers for n, rule in numbered.items() if _conflicts(kind, rule)}
        for above, below in ((own, others), (others, own)) if others else ():
            covered = matcher(tuple(name for layers in above.values() for name in layers))
            for number, layers in below.items():
                if name := next(filter(covered, layers), None):
                    other = next(other for other in above if covers(above[other], [name]))
                    pair = {n: numbered[n] for n in (number, other)}
                    return max(pair), _message(pair)
    return None


def conflicts_in_model(rules: Sequence[ResolvedRule]) -> Iterator[str]:
    for one in rules:
        for other in rules if one.rule.conflicts_with else ():
            shared = set(one.targets.modules).intersection(other.targets.modules)
            if shared and _conflicts(type(one.rule), other.rule):
                yield _message({one.number: one.rule, other.number: other.rule})


def _conflicts(kind: type[Rule], other: Rule) -> bool:
    return issubclass(other.action_type, kind.conflicts_with)


def _message(pair: dict[int, Rule]) -> str:
    first, second = sorted(pair)
    return (
        f"rules {first} and {second} put {pair[first].kind} and {pair[second].kind} on the same "
        "layers; give each its own layers, or remove one"
    )
