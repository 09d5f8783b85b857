"""The set-ups in which a policy cannot be honoured. They are refused, never half applied."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from gradsift.attach.compat import autograd, engines
from gradsift.attach.model.target import Target
from gradsift.policy import Highway, Policy
from gradsift.policy.resolved import ResolvedPolicy, uses_shares
from gradsift.policy.rules import Intermittent, is_exact

HIDDEN = (
    "the model is compiled or scripted, or its gradients do not come from backward(), "
    "so its layers cannot be skipped; train the plain model with loss.backward()"
)
ALONE = "not every rank applies it, so they would drift apart; call apply on every rank"
_UNEVEN = "under Join a rank may stop early, and the ranks decide together; even out their batches"


def check(target: Target, policy: Policy, total_steps: int | None) -> None:
    """Raises `PolicyError`, with every problem that shows before the first step."""
    fit = ResolvedPolicy(policy, target.describe(), total_steps or 0)
    fit.refuse([*_problems(target, fit, total_steps), *late(target)] if policy.rules else [])


def late(target: Target) -> list[str]:
    """The problems that may also arise after attaching."""
    if target.parallelism is not None:
        return [_UNEVEN] if target.parallelism.uneven else []
    if engines.world_size() > 1:
        return [
            "there are several processes, but the model is under neither DDP nor FSDP2 alone; "
            "wrap it in one of them before calling apply"
        ]
    return []


def _problems(target: Target, fit: ResolvedPolicy, total_steps: int | None) -> Iterator[str]:
    if total_steps is None and uses_shares(fit.policy):
        yield (
            "it counts in shares of the run (the guards default to 10%); "
            "pass total_steps=, the number of optimizer steps in the whole run"
        )
    if target.compiled:
        yield HIDDEN
    if target.replicated:
        yield "DataParallel trains copies of the layers; use DistributedDataParallel"
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in target.optimizers):
        yield "LBFGS moves parameters that have no gradient; use another optimizer"
    if lacking := autograd.missing():
        yield f"this torch lacks {', '.join(lacking)}; upgrade gradsift"
    if target.parallelism is not None:
        yield from _under_engine(target, target.parallelism, fit)


def _under_engine(
    target: Target, parallelism: engines.Parallelism, fit: ResolvedPolicy
) -> Iterator[str]:
    rules = fit.policy.rules
    truncating = [one for one in fit.of_kind(Highway) if not is_exact(one.rule)]
    checking = any(one.rule.min_cosine is not None for one in truncating)
    repeats = checking or any(one.recurrent is None for one in truncating)
    repeated = "highway through residual joins, or with min_cosine, repeats the backward pass"
    if parallelism.engine == "FSDP2":
        if repeats:
            yield f"{repeated}, and FSDP2 frees the weights after one; use DDP, or k: exact"
        if any(isinstance(rule, Intermittent) and rule.fill == "stale" for rule in rules):
            yield "under FSDP2 a stale gradient is sharded, and the state is not; use fill: none"
        return
    masks = not all(isinstance(rule, Highway) for rule in rules)
    if parallelism.static_graph and (masks or repeats):
        yield (
            "DDP's static_graph allows neither skipping nor extra passes; "
            "wrap the model with find_unused_parameters=True in its place"
        )
    elif masks and not parallelism.finds_unused:
        yield (
            "DDP waits for a gradient from every parameter; "
            "wrap the model with find_unused_parameters=True"
        )
    if checking and any(isinstance(module, torch.nn.SyncBatchNorm) for module in target.modules):
        yield "min_cosine's extra passes differ by rank, and would hang SyncBatchNorm; set k alone"
