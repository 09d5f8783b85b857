"""Checks of where the time goes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from gradsift.advisor.analysis.layers import module_times
from gradsift.advisor.analysis.ranks import communication_share, slowest_rank
from gradsift.advisor.analysis.step_time import step_time, typical_module_times
from gradsift.advisor.cost.pricing import priceable, saved_ms
from gradsift.advisor.cost.reliability import ALLOCATOR, heavy_faults, is_host_bound
from gradsift.advisor.findings.check import Observation, check
from gradsift.advisor.findings.run_statistics import MIN_STEPS, FlaggedLayers, RunStatistics
from gradsift.policy import StepPlan
from gradsift.records import UPDATE_TIMES, ZERO_ROWS

# The shares of a step from which each thing is reported.
_COSTLY_BACKWARD = 0.1
_WAITING = 0.3
_SLOW_OPTIMIZER = 0.05
_RANK_LAG = 0.1
_PADDING = 0.1
_IDLE_TIME = 0.15
# A rank that is the slowest in this share of steps is named as the cause.
_MOSTLY_SLOWEST = 0.8
# A branch is idle under this effect, if its share of the loss decrease is also under half of its
# share of the time.
_IDLE_EFFECT = 0.15


@check("Slow backward pass", statistic="backward_ms")
def costly_backward(run: RunStatistics) -> Iterator[Observation]:
    # The host's time for a module says nothing of its kernels.
    if run.data.graph is None or run.data.graph.host_times or run.data.info.launch_times:
        return
    time, times = step_time(run.data), typical_module_times(run.data)
    assert time is not None
    shares = {
        module: times[module].backward / time.step_ms
        for module in run.data.model.modules
        if module in times and times[module].backward > _COSTLY_BACKWARD * time.step_ms > 0
    }
    if shares and run.long_enough:
        yield Observation(
            "info",
            f"The backward pass of each of these modules takes over {_COSTLY_BACKWARD:.0%} of a "
            f"step. The slowest takes {max(shares.values()):.0%}.",
            "See which kernels take that time, and look for a faster implementation of them.",
            FlaggedLayers(tuple(shares), int(run.data.series["backward_ms"].steps[0])),
        )


@check("Waiting for data", statistic="data_ms")
def input_bound(run: RunStatistics) -> Iterator[Observation]:
    # Sums rather than medians: a loader with workers delivers in bursts.
    steps = [(s.step, s.data_ms, s.wall_ms) for s in run.data.steps if s.data_ms is not None]
    if len(steps) < MIN_STEPS - 1:
        return
    share = sum(data for _, data, _ in steps) / sum(wall for _, _, wall in steps)
    if share > _WAITING:
        yield Observation(
            "info",
            f"{share:.0%} of training time passes between an optimizer step and the next forward "
            "pass.",
            "That is usually data loading. Add DataLoader workers, or prepare the data beforehand. "
            "Skipping backward work cannot shorten this wait.",
            FlaggedLayers((), next(step for step, data, wall in steps if data > _WAITING * wall)),
            time_at_stake=share,
        )


@check("The device waits for the host", statistic="wall_ms")
def host_bound(run: RunStatistics) -> Iterator[Observation]:
    if is_host_bound(run.data) and run.long_enough:
        assert run.data.graph is not None
        yield Observation(
            "info",
            f"In {run.data.graph.host_bound_share:.0%} of steps, the device ran the backward pass "
            "as fast as the host (Python and PyTorch on the CPU) could launch its operations. So "
            "their number sets the time of a step, and their size does not.",
            "A larger batch will cost little more time for each step. To launch fewer operations, "
            'use torch.compile(model, mode="reduce-overhead") and a fused optimizer. Skipping '
            "saves only the launches that it leaves out, and adds work for the host.",
        )


@check("Slow communication between ranks", statistic="communication_ms")
def communication_bound(run: RunStatistics) -> Iterator[Observation]:
    share = communication_share(run.data)
    if share > _WAITING and run.long_enough:
        yield Observation(
            "info",
            f"Every rank spends at least {share:.0%} of a typical step waiting for collective "
            "operations to finish.",
            "Skipping backward work does not shrink DDP's all-reduce. Compress it by passing "
            "bf16_compress_hook or powerSGD_hook to register_comm_hook(), or accumulate gradients "
            "under no_sync()."
            if run.data.model.engine == "DDP"
            else "Send less data with a MixedPrecisionPolicy. Or send it less often, with "
            "reshard_after_forward=False or a larger batch for each rank.",
            time_at_stake=share,
        )


@check("Waiting for a slow rank", statistic="lag_ms")
def slow_rank(run: RunStatistics) -> Iterator[Observation]:
    slowest = slowest_rank(run.data)
    if slowest is not None and slowest.lag_share > _RANK_LAG and run.long_enough:
        yield Observation(
            "info",
            f"The fastest rank spends {slowest.lag_share:.0%} of a typical step waiting for the "
            f"slowest. In {slowest.share_of_steps:.0%} of steps, that is rank {slowest.rank}.",
            f"Check the device of rank {slowest.rank}, its data loading, and any work that only "
            "this rank does."
            if slowest.share_of_steps >= _MOSTLY_SLOWEST
            else "The slowest rank varies, so give the ranks equal work, for example by batching "
            "sequences of similar length.",
            time_at_stake=slowest.lag_share,
        )


@check("Slow optimizer step", statistic="optimizer_ms")
def slow_optimizer(run: RunStatistics) -> Iterator[Observation]:
    steps = [step for step in run.data.steps[1:] if not step.traced]
    all_ms = sum(step.wall_ms - step.overhead_ms for step in steps)
    if not run.data.model.unfused or not run.long_enough or all_ms <= 0:
        return
    model, each = run.data.model, run.data.series[UPDATE_TIMES]
    spent_ms = sum(step.optimizer_ms for step in steps)
    if len(each.steps):
        own = each.at(np.array([step.step for step in steps])).values
        spent_ms = float(np.nansum(own[:, np.isin(model.optimizer_names, model.unfused)]))
    if (share := spent_ms / all_ms) > _SLOW_OPTIMIZER:
        name = " and ".join(dict.fromkeys(model.unfused))
        yield Observation(
            "info",
            f"{name} takes {share:.0%} of training time, and its fused implementation is not in "
            "use.",
            f"Pass fused=True to {name}. It computes the same update in one pass over memory.",
            time_at_stake=share,
        )


@check("Time lost to page faults", statistic="page_faults")
def page_faults(run: RunStatistics) -> Iterator[Observation]:
    faults = heavy_faults(run.data)
    if faults is not None and run.long_enough:
        yield Observation(
            "info",
            f"A typical step causes {faults.per_step:,.0f} page faults, and the operating system "
            f"takes {faults.share:.0%} of the process's CPU time.",
            "This usually means that the allocator hands memory back to the system at every step, "
            f"and then asks for it again. With glibc, start Python with {ALLOCATOR} to stop that.",
            time_at_stake=faults.share,
        )


@check("Time spent on padding", statistic=ZERO_ROWS)
def padding(run: RunStatistics) -> Iterator[Observation]:
    graph = run.data.graph
    if graph is None or not graph.padding or graph.host_times or not run.long_enough:
        return
    time = step_time(run.data)
    assert time is not None
    passes = min(1.0, ((time.forward_ms or 0.0) + (time.backward_ms or 0.0)) / time.step_ms)
    if (share := graph.padding * passes) > _PADDING:
        yield Observation(
            "info",
            f"{graph.padding:.0%} of the positions in a batch get no gradient in any linear layer, "
            f"as padding does. They take about {share:.0%} of a step.",
            "Batching sequences of similar length (bucketing), or joining them so that none is "
            "padded (packing), would save that time in the forward pass too. The rows rule needs "
            "no change to the data, but saves only the backward pass's part.",
            time_at_stake=share,
        )


@check("Residual branches that contribute little", statistic="loss_decrease", also="backward_ms")
def idle_branches(run: RunStatistics) -> Iterator[Observation]:
    data, graph = run.data, priceable(run.data)
    branches = data.model.branches
    if graph is None or not branches or not run.long_enough:
        return
    loss_shares = run.estimates.harm.loss_shares
    plain = dataclasses.replace(data.model, compiled=())  # A branch's time, even if it must run.
    saved = saved_ms([StepPlan.dropping(b.name) for b in branches], plain, graph)
    backward_ms = sum(node.ms for node in graph.nodes) + graph.optimizer_ms
    idle = {
        branch: ms
        for branch, ms in zip(branches, saved.tolist(), strict=True)
        if graph.effects.get(branch.name, 1.0) < _IDLE_EFFECT
        and 0 < loss_shares[list(branch.parameters)].sum() < ms / backward_ms / 2
    }
    layers = {data.model.parameters[n].layer for branch in idle for n in branch.parameters}
    forward_ms = sum(time.forward for name, time in module_times(data).items() if name in layers)
    share = min(1.0, (sum(idle.values()) + forward_ms) / graph.step_ms)
    if share > _IDLE_TIME:
        decrease = sum(loss_shares[list(branch.parameters)].sum() for branch in idle)
        yield Observation(
            "info",
            f"{len(idle)} of {len(branches)} residual branches (the f in x + f(x)) hardly change "
            f"the gradient that reaches earlier layers. They take {share:.0%} of training time, "
            f"but their share of the loss decrease is {decrease:.0%}.",
            "The model may be deeper than this task needs. Try fewer blocks, which also shortens "
            "the forward pass.",
            FlaggedLayers(tuple(branch.name for branch in idle), run.first_step),
            time_at_stake=share,
        )
