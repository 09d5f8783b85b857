"""Predicts the time that a policy's actions save, on the measured backward graph.

An operation runs if the loss still reaches it and it still leads to something that trains. So
where a layer sits matters more than its size: one trainable embedding keeps a whole pass alive.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from gradsift.advisor.cost.highway_speed import Speeds
from gradsift.advisor.cost.replay import SimulatedRun, simulate
from gradsift.policy import Policy, SkipRows, StepPlan, Truncate
from gradsift.records import Flags, Floats, Graph, Model, RunData

#: Stands in for an unknown length, which hardly matters to a policy that counts in shares.
ANY_LENGTH = 10_000
# A copy reads and writes, where a norm only reads.
_COPY_OVER_READ = 2.0


def priceable(data: RunData) -> Graph | None:
    """The run's graph, if it shows the whole backward pass and what that took."""
    graph = data.graph
    return None if graph is None or graph.reentrant or data.info.launch_times else graph


def predict(policy: Policy, data: RunData, total_steps: int) -> float:
    """The share of a whole run's time that the policy saves. Its own cost can make it negative."""
    return saving(simulate(policy, data, total_steps), data)


def saving(simulated: SimulatedRun, data: RunData) -> float:
    graph = data.graph
    assert graph is not None
    saved = float(simulated.shares @ saved_ms(simulated.plans, data.model, graph))
    if any(plan.of(Truncate) for plan in simulated.plans):
        speeds = Speeds(data)
        saved += graph.step_ms * float(
            simulated.shares @ [speeds.saving(p) for p in simulated.plans]
        )
    all_read = sum(p.size for p in data.model.parameters if p.trainable and not p.unused)
    passed_over = simulated.elements_read + _COPY_OVER_READ * simulated.elements_copied
    own = graph.reading_ms * float(passed_over) / max(all_read, 1)
    if any(plan.actions for plan in simulated.plans):
        own += _bookkeeping_ms(data, graph)
    own += len(compiled_sets(simulated.plans)) * graph.compile_ms / max(simulated.edges[-1], 1)
    return min(1.0, (saved - own) / graph.step_ms)


def exact_saving(simulated: SimulatedRun, data: RunData) -> float:
    """The part of `saving` that leaves the gradients as they are: that of the exact rules alone."""
    plans = [plan.exact_only(()) for plan in simulated.plans]
    if not any(plan.actions for plan in plans):
        return 0.0
    exact = dataclasses.replace(simulated, plans=plans, elements_read=0.0, elements_copied=0.0)
    return saving(exact, data)


def compiled_sets(plans: Sequence[StepPlan]) -> set[frozenset[int]]:
    """A compiled model is compiled again for each set of parameters whose flags are cleared."""
    return {plan.cleared for plan in plans if plan.cleared}


def _bookkeeping_ms(data: RunData, graph: Graph) -> float:
    """What an applied run spends on any step: about what a profile's lightest steps did."""
    spent = [step.overhead_ms for step in data.steps if not step.traced]
    if not spent or data.info.detail != "standard":
        return 0.0
    if data.info.device != "cpu" and not graph.host_times:
        return 0.0  # A device that has work left goes on with it meanwhile.
    # There, each sample is a launch, so the steps that take them are far from the lightest.
    return max(0.0, float(np.quantile(spent, 0.2 if graph.host_times else 0.5)) - graph.reading_ms)


def flags(sets: Sequence[Collection[int]], width: int) -> Flags:
    """A column for each set, with a row for each possible member. Many are often one object."""
    distinct = {id(members): members for members in sets}
    found = np.zeros((width, len(distinct)), dtype=bool)
    for column, members in enumerate(distinct.values()):
        found[list(members), column] = True
    columns = {key: column for column, key in enumerate(distinct)}
    return found.take([columns[id(members)] for members in sets], axis=1)


def dropped_flags(plans: Sequence[StepPlan], model: Model) -> Flags:
    """A row for each of the model's branches, and a column for each plan."""
    rows = {branch.name: row for row, branch in enumerate(model.branches or ())}
    return flags([[rows[name] for name in plan.dropped] for plan in plans], len(rows))


def _bits(rows: Flags) -> list[int]:
    packed = np.packbits(rows, axis=1, bitorder="little")
    return [int.from_bytes(row.tobytes(), "little") for row in packed]


def saved_ms(plans: Sequence[StepPlan], model: Model, graph: Graph) -> Floats:
    """The time that each of these steps saves.

    The integers below have a bit for each plan, which is far quicker than an array for each node.
    """
    always, width = (1 << len(plans)) - 1, len(model.parameters)
    trains = _bits(~flags([plan.skipped for plan in plans], width))
    cleared = [plan.skipped if model.engine == "FSDP2" else plan.cleared for plan in plans]
    requires = _bits(~flags(cleared, width))
    names = (branch.name for branch in model.branches or ())
    kept = dict(zip(names, _bits(~dropped_flags(plans, model)), strict=True))

    nodes, compacting = graph.nodes, _skipping_rows(plans, model)
    # Whether the backward pass needs each node, and whether the forward pass records it.
    needed, recorded = [0] * len(nodes), [0] * len(nodes)
    for index, node in reversed(list(enumerate(nodes))):
        if node.parameter is not None:
            needed[index], recorded[index] = trains[node.parameter], requires[node.parameter]
        elif not node.inputs:
            needed[index] = recorded[index] = always  # An input that asks for its own gradient.
        for below in node.inputs:
            needed[index] |= needed[below]
            recorded[index] |= recorded[below]
        if node.branch is not None:
            needed[index] &= kept.get(node.branch, always)
    # Compiled code runs all that its forward pass recorded, if any of that is needed.
    parts: dict[str | None, int] = defaultdict(int)
    for node, bits in zip(nodes, needed, strict=True) if model.compiled else ():
        parts[node.compiled] |= bits
    parts.pop(None, None)
    for index, node in enumerate(nodes) if parts else ():
        if node.compiled is not None:
            needed[index] = recorded[index] & parts[node.compiled]

    # By the plans that still spend it, the time that the others save.
    spent: dict[int, float] = defaultdict(float)
    reached: dict[int, int] = {}
    updated: dict[int, int] = defaultdict(int)
    for index, node in enumerate(nodes):
        runs = reached.pop(index, always) & needed[index]
        for below in node.inputs:
            reached[below] = reached.get(below, 0) | runs
        if node.parameter is not None and model.parameters[node.parameter].trainable:
            updated[node.parameter] |= runs
        wanted = recorded if node.compiled in parts else needed
        shares = [(s, runs & wanted[n]) for s, n in zip(node.shares, node.inputs, strict=False)]
        shares.append((1 - sum(node.shares), runs))
        compacts = compacting.get(node.module, 0) if node.compiled is None else 0
        left_out = node.zero_rows if compacts else 0.0
        for share, bits in shares:
            spent[bits] += node.ms * share * (1 - left_out)
        if compacts:
            for share, bits in shares:
                spent[bits & ~compacts] += node.ms * share * left_out
            spent[always ^ (runs & compacts)] -= node.rows_ms
        spent[recorded[index]] += node.ms * graph.forward_relief

    stale = _bits(flags([plan.stale for plan in plans], width))
    elements = sum(model.parameters[number].size for number in updated)
    after: dict[int, float] = defaultdict(float)
    for number, moved in updated.items() if elements else ():
        share = model.parameters[number].size / elements
        after[moved] += share * graph.clipping_ms
        after[moved | stale[number]] += share * graph.optimizer_ms
    saved = _unspent(spent, len(plans))
    if graph.hidden_ms:  # A shorter backward pass leaves more of the all-reduce to wait for.
        saved = saved.clip(max=max(0.0, sum(node.ms for node in nodes) - graph.hidden_ms))
    return saved + _unspent(after, len(plans))


def _skipping_rows(plans: Sequence[StepPlan], model: Model) -> dict[int | None, int]:
    """For each module: the plans that leave out its zero rows."""
    by_modules: dict[frozenset[str], int] = defaultdict(int)
    for number, plan in enumerate(plans):
        for action in plan.of(SkipRows):
            by_modules[action.modules] |= 1 << number
    found: dict[int | None, int] = defaultdict(int)
    for modules, bits in by_modules.items():
        for number, name in enumerate(model.modules):
            found[number] |= bits * (name in modules)
    return found


def _unspent(spent: dict[int, float], plans: int) -> Floats:
    size, always = (plans + 7) // 8, (1 << plans) - 1
    packed = b"".join((always ^ bits).to_bytes(size, "little") for bits in spent)
    rows = np.frombuffer(packed, np.uint8).reshape(len(spent), size)
    return np.array([*spent.values()]) @ np.unpackbits(rows, 1, plans, "little")
