"""Checks of where the time goes."""

from __future__ import annotations

from gradsift.advisor.analysis.layers import module_times
from gradsift.advisor.analysis.ranks import communication_share, slowest_rank
from gradsift.advisor.cost.harm import Harm
from gradsift.advisor.cost.pricing import priceable, saved_ms
from gradsift.advisor.cost.reliability import ALLOCATOR, heavy_faults
from gradsift.advisor.findings.evidence import FEWEST_STEPS, Evidence
from gradsift.policy import Skipped
from gradsift.records import Finding

_COSTLY = 0.1
_WAITING = 0.3
_SLOW_OPTIMIZER = 0.05
_LAGGING, _USUALLY = 0.1, 0.8
# A branch is idle under this effect, if it also earns under half of its share of the time.
_IDLE_EFFECT = 0.15
_IDLE_TIME = 0.15


def costly_backward(run: Evidence) -> Finding | None:
    if run.data.graph is None:
        return None
    step_ms = run.data.graph.step_ms
    series, modules = run.data.series["backward_ms"], run.data.model.modules
    hits = run.usually(series, lambda ms: ms > _COSTLY * step_ms, modules)
    return hits and hits.finding(
        "costly_backward",
        "info",
        f"The backward pass of each takes over {_COSTLY:.0%} of the step, and of the costliest "
        f"{max(hits.values) / step_ms:.0%}.",
        "Its kernels are the place to look for a faster implementation.",
    )


def input_bound(run: Evidence) -> Finding | None:
    # Sums rather than medians: a loader with workers delivers in bursts.
    steps = [(s.step, s.data_ms, s.wall_ms) for s in run.data.steps if s.data_ms is not None]
    if len(steps) < FEWEST_STEPS - 1:
        return None
    share = sum(data for _, data, _ in steps) / sum(wall for _, _, wall in steps)
    if share <= _WAITING:
        return None
    return Finding(
        "input_bound",
        "info",
        (),
        f"{share:.0%} of training time passes between an update and the next forward pass.",
        "That is usually data loading: add DataLoader workers, or prepare the data beforehand. "
        "Skipping backward work cannot shorten it.",
        next(step for step, data, wall in steps if data > _WAITING * wall),
        share,
    )


def communication_bound(run: Evidence) -> Finding | None:
    share = communication_share(run.data)
    if share <= _WAITING or len(run.data.steps) < FEWEST_STEPS:
        return None
    advice = (
        "Skipping does not shrink DDP's all-reduce. Compress it with one of PyTorch's hooks, such "
        "as bf16_compress_hook or powerSGD_hook (see register_comm_hook), or accumulate under "
        "no_sync."
        if run.data.model.engine == "DDP"
        else "Send less with MixedPrecisionPolicy, or less often with reshard_after_forward=False "
        "or a larger batch for each rank."
    )
    evidence = f"Even the last rank to arrive waits {share:.0%} of a step for collectives."
    return Finding("communication_bound", "info", (), evidence, advice, run.first_step, share)


def slow_rank(run: Evidence) -> Finding | None:
    slowest = slowest_rank(run.data)
    if slowest is None or slowest.share <= _LAGGING or len(run.data.steps) < FEWEST_STEPS:
        return None
    advice = (
        f"Look at the device of rank {slowest.rank}, its data loading, and work that it alone does."
        if slowest.often >= _USUALLY
        else "It is not always the same one, so even out the batches, as by sequence length."
    )
    return Finding(
        "slow_rank",
        "info",
        (),
        f"The quickest rank waits {slowest.share:.0%} of a step for the slowest, which in "
        f"{slowest.often:.0%} of steps is rank {slowest.rank}.",
        advice,
        run.first_step,
        slowest.share,
    )


def slow_optimizer(run: Evidence) -> Finding | None:
    steps = [step for step in run.data.steps[1:] if not step.traced]
    all_ms = sum(step.wall_ms - step.overhead_ms for step in steps)
    if not run.data.model.unfused or len(run.data.steps) < FEWEST_STEPS or all_ms <= 0:
        return None
    share = sum(step.optimizer_ms for step in steps) / all_ms
    if share <= _SLOW_OPTIMIZER:
        return None
    name = " and ".join(dict.fromkeys(run.data.model.unfused))
    return Finding(
        "slow_optimizer",
        "info",
        (),
        f"The optimizer takes {share:.0%} of training time, and {name} is not fused.",
        f"Pass fused=True to {name}. It does the same update in one pass over memory.",
        run.first_step,
        share,
    )


def page_faults(run: Evidence) -> Finding | None:
    faults = heavy_faults(run.data)
    if faults is None or len(run.data.steps) < FEWEST_STEPS:
        return None
    return Finding(
        "page_faults",
        "info",
        (),
        f"A step has {faults.per_step:,.0f} page faults, and the kernel takes {faults.share:.0%} "
        "of the processor's time.",
        f"The allocator returns memory at every step. With glibc, start Python with {ALLOCATOR}.",
        run.first_step,
        faults.share,
    )


def idle_branches(run: Evidence) -> Finding | None:
    data, graph = run.data, priceable(run.data)
    branches = data.model.branches
    if graph is None or not branches or len(data.steps) < FEWEST_STEPS:
        return None
    progress = Harm(data, graph).progress
    saved = saved_ms([Skipped(dropped=frozenset([b.name])) for b in branches], data.model, graph)
    backward_ms = sum(node.ms for node in graph.nodes) + graph.optimizer_ms
    idle = {
        branch: ms
        for branch, ms in zip(branches, saved.tolist(), strict=True)
        if graph.effects.get(branch.name, 1.0) < _IDLE_EFFECT
        and 0 < progress[list(branch.parameters)].sum() < ms / backward_ms / 2
    }
    layers = {data.model.parameters[n].layer for branch in idle for n in branch.parameters}
    forward_ms = sum(time.forward for name, time in module_times(data).items() if name in layers)
    share = min(1.0, (sum(idle.values()) + forward_ms) / graph.step_ms)
    if share <= _IDLE_TIME:
        return None
    earned = sum(progress[list(branch.parameters)].sum() for branch in idle)
    return Finding(
        "idle_branches",
        "info",
        tuple(branch.name for branch in idle),
        f"{len(idle)} of {len(branches)} residual branches hardly change the gradient. They take "
        f"{share:.0%} of training time and earn {earned:.0%} of the loss decrease.",
        "The model may be too deep for this task. Try fewer blocks, which shortens the forward "
        "pass too.",
        run.first_step,
        share,
    )
