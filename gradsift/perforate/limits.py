"""The set-ups in which a policy cannot be honoured. They are refused, never half applied."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from gradsift.attach.compat import autograd, engines
from gradsift.attach.model.target import Target
from gradsift.perforate.mechanisms import mechanisms_for
from gradsift.policy import Policy, compiled
from gradsift.policy.resolved import ResolvedPolicy, uses_shares

NO_GRAPH = (
    "the model's gradients do not come from calling its modules and then backward(), "
    "so its layers cannot be skipped; train it with loss.backward()"
)
NOT_ON_EVERY_RANK = "not every rank applies it, so they would drift apart; call apply on every rank"
CAPTURED = (
    "a CUDA graph is being captured, and each replay would repeat this one step's skipping; train "
    'without the graph, or use torch.compile(model, mode="reduce-overhead") and freeze rules'
)
_UNEVEN = "under Join a rank may stop early, and the ranks decide together; even out their batches"


def check(target: Target, policy: Policy, total_steps: int | None) -> None:
    """Raises `PolicyError`, with every problem that shows before the first step."""
    resolved = ResolvedPolicy(policy, target.describe(), total_steps or 0)
    problems = (
        [*_problems(target, resolved, total_steps), *distributed_problems(target)]
        if policy.rules
        else []
    )
    resolved.raise_problems(dict.fromkeys(problems))


def distributed_problems(target: Target) -> list[str]:
    """The problems that may also arise after attaching."""
    if target.parallelism is not None:
        return [_UNEVEN] if target.parallelism.uneven else []
    if engines.world_size() > 1:
        return [
            "there are several processes, but the model is under neither DDP nor FSDP2 alone; "
            "wrap it in one of them before calling apply"
        ]
    return []


def compiled_problems(resolved: ResolvedPolicy) -> list[str]:
    return [why for _, why in compiled.compiled_problems(resolved)]


def _problems(target: Target, resolved: ResolvedPolicy, total_steps: int | None) -> Iterator[str]:
    if total_steps is None and uses_shares(resolved.policy):
        yield (
            "it counts in shares of the run (warmup and ramp are 10% by default); "
            "pass total_steps=, the number of optimizer steps in the whole run"
        )
    yield from compiled_problems(resolved)
    if target.replicated:
        yield (
            "DataParallel trains copies of the layers; use DistributedDataParallel, as "
            "Transformers' Trainer does under torchrun, or choose one GPU"
        )
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in target.optimizers):
        yield "LBFGS moves parameters that have no gradient; use another optimizer"
    if lacking := autograd.missing():
        yield f"this torch lacks {', '.join(lacking)}; upgrade gradsift"
    for mechanism in mechanisms_for(resolved):
        rules = resolved.planning(mechanism.action_type)
        yield from mechanism.problems(target, [action for one in rules for action in one.actions])
