"""The kinds of rule. To add one, write a subclass of `Rule` in a file here, and list it below."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from gradsift.policy.file.problems import Problem, Problems, closest, shown, suggestion
from gradsift.policy.rules.base import Rule
from gradsift.policy.rules.branch_drop import BranchDrop
from gradsift.policy.rules.fisher import Fisher
from gradsift.policy.rules.freeze import Freeze
from gradsift.policy.rules.highway import Highway
from gradsift.policy.rules.magnitude import Magnitude
from gradsift.policy.rules.periodic import Periodic
from gradsift.policy.rules.rows import Rows
from gradsift.policy.section import unknown_key

#: In the order in which the dashboard offers them.
RULES: list[type[Rule]] = [
    Rows,
    Freeze,
    BranchDrop,
    Periodic,
    Magnitude,
    Fisher,
    Highway,
]


def _parse(rule: object) -> Rule:
    if isinstance(rule, Rule):
        return rule
    if isinstance(rule, dict) and "kind" not in rule:
        for key in map(str, rule):
            if closest(key.partition(":")[0], ["kind"]):
                raise Problems([unknown_key(key, ["kind"])])
    if not isinstance(rule, dict) or not isinstance(rule.get("kind"), str):
        raise ValueError("needs a kind, as in {kind: freeze, layers: [stem]}")
    kinds = {one.model_fields["kind"].default: one for one in RULES}
    kind = rule["kind"].strip().lower().replace("-", "_").replace(" ", "_")
    if kind not in kinds:
        text = f"unknown kind {shown(rule['kind'])} ({suggestion(kind, list(kinds))})"
        raise Problems([Problem(text, at=("kind",))])
    return kinds[kind].model_validate({**rule, "kind": kind})


#: The type of a field that holds a rule of any listed kind.
AnyRule = Annotated[SerializeAsAny[Rule], BeforeValidator(_parse)]
