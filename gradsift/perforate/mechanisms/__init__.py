"""How each type of action is done in torch. To add one, subclass `Mechanism` and list it below."""

from __future__ import annotations

from gradsift.perforate.mechanisms.base import Mechanism
from gradsift.perforate.mechanisms.drop_branches import DropBranchesMechanism
from gradsift.perforate.mechanisms.rows import SkipRowsMechanism
from gradsift.perforate.mechanisms.skip import SkipParametersMechanism
from gradsift.perforate.mechanisms.truncate import TruncateMechanism
from gradsift.policy.resolved import ResolvedPolicy

#: They are called in this order. A dropped branch must lose its gradients before any is copied.
MECHANISMS: list[type[Mechanism]] = [
    DropBranchesMechanism,
    SkipParametersMechanism,
    TruncateMechanism,
    SkipRowsMechanism,
]


def mechanisms_for(policy: ResolvedPolicy) -> list[type[Mechanism]]:
    return [mechanism for mechanism in MECHANISMS if policy.planning(mechanism.action_type)]
