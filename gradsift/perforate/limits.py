"""The set-ups in which a policy cannot be honoured. They are refused, never half applied."""

from __future__ import annotations

import torch

from gradsift.attach import internals
from gradsift.attach.target import Target
from gradsift.policy import Policy
from gradsift.policy.fit import Fit, uses_shares

HIDDEN = (
    "the model is compiled or scripted, or its gradients do not come from backward(), "
    "so its layers cannot be skipped; train the plain model with loss.backward()"
)


def check(target: Target, policy: Policy, total_steps: int | None) -> None:
    """Raises `PolicyError`, with every problem that shows before the first step."""
    Fit(policy, target.describe(), total_steps or 0).refuse(_problems(target, policy, total_steps))


def _problems(target: Target, policy: Policy, total_steps: int | None) -> list[str]:
    if not policy.rules:
        return []
    found = []
    if total_steps is None and uses_shares(policy):
        found.append(
            "it counts in shares of the run (the guards default to 10%); "
            "pass total_steps=, the number of optimizer steps in the whole run"
        )
    if target.compiled:
        found.append(HIDDEN)
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if target.parallel or (distributed and torch.distributed.get_world_size() > 1):
        found.append("this version skips work in one process and on one replica only")
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in target.optimizers):
        found.append("LBFGS moves parameters that have no gradient; use another optimizer")
    if lacking := internals.missing():
        found.append(f"this torch lacks {', '.join(lacking)}; upgrade gradsift")
    return found
