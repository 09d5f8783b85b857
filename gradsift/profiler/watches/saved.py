"""Reads what a backward graph has saved: its size, and the results of activation functions.

The graph shows `F.relu` as well as `nn.ReLU`, which module hooks do not.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from gradsift.attach.compat import autograd, node_names
from gradsift.attach.compat.backward.saved_tensors import UnpackHooks, saved_by
from gradsift.attach.compat.tensors import has_storage, tensors_in
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.tensors import Values
from gradsift.attach.graph.calls import ModuleCalls
from gradsift.attach.graph.folds import nodes_inside
from gradsift.attach.graph.ops import Op, walk
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.profiler.watches.units import dead_share, is_readable, saturated_share
from gradsift.records import DEAD_AFTER, MEMORY, SATURATED_AFTER, SAVED_ABOVE, Memory

# For each layer. One that is called for each token has the same units every time.
_MOST_READINGS = 4


class SavedTensorReader:
    """Reads one graph. A tensor that a checkpoint or an offloading hook holds is left alone."""

    def __init__(
        self, target: Target, clock: Clock, calls: ModuleCalls, unpack_hooks: UnpackHooks
    ) -> None:
        self._target = target
        self._clock = clock
        self._calls = calls
        self._unpack_hooks = unpack_hooks
        self._by_module: dict[int | None, int] = defaultdict(int)
        # By the last parameter that the forward pass used before it saved them.
        self._by_parameter: dict[int, int] = defaultdict(int)
        # By series and layer.
        self._shares: dict[tuple[str, int], list[Values]] = defaultdict(list)
        # The most that saved tensors and gradients take together.
        self._peak = 0
        self._has_sizes = False

    def read(self, roots: list[Tensor], *, open_folds: bool) -> None:
        """Without `open_folds`, a graph with a folded call has its units read, and no sizes."""
        target = self._target
        ops, nodes = walk(roots, target)
        self._has_sizes = open_folds or not any(op.folded for op in ops)
        buffers = (one for module in target.modules for one in module.buffers(recurse=False))
        known = set(_storages([*target.parameters, *buffers]))
        latest, convolved = _latest_parameters(ops)
        hidden = _before_a_parameter(ops)
        # A tensor that several nodes saved stays until the last of them has run.
        sizes: list[dict[int, int]] = []
        for index, (op, node) in enumerate(zip(ops, nodes, strict=True)):
            unread = op.sequence is None or self._unpack_hooks.used_by(node)
            saved = [] if unread else saved_by(node)
            if op.folded and open_folds:
                saved = [tensor for one in nodes_inside(node) for tensor in saved_by(one)]
            sizes.append({key: size for key, size in _storages(saved).items() if key not in known})
            if saved and (parameter := latest[index]) is not None and index in hidden:
                self._read_units(op, saved[0], target.owners[parameter], convolved[index])
        first = {key: index for index in reversed(range(len(ops))) for key in sizes[index]}
        last = {key: index for index in range(len(ops)) for key in sizes[index]}
        freed = [0] * len(ops)
        for key, index in last.items():
            size = sizes[index][key]
            freed[index] += size
            self._by_module[self._calls.owner(ops[index].sequence or 0)] += size
            if (parameter := latest[first[key]]) is not None:
                self._by_parameter[parameter] += size
        self._peak = self._most_held(ops, nodes, freed)

    def add_to(self, pending: PendingStep, modules: list[int]) -> None:
        pending.jobs.append(self._store_shares)
        if not self._has_sizes:
            return
        target = self._target
        states = [list(optimizer.state.values()) for optimizer in target.optimizers]
        weights, optimizers = _bytes(target.parameters), _bytes(tensors_in(states))
        memory = Memory(
            weights=weights,
            gradients=_bytes(target.gradients(range(len(target.parameters))).values()),
            optimizers=optimizers,
            saved=sum(self._by_module.values()),
            peak=weights + optimizers + self._peak,
        )
        pending.jobs.append(functools.partial(self._store, modules, memory))

    def _store(self, modules: list[int], memory: Memory, done: PendingStep) -> None:
        width = len(self._target.modules)
        done.row("saved_bytes", width).set(modules, [self._by_module[one] for one in modules])
        above = self._by_parameter
        done.row(SAVED_ABOVE, len(self._target.parameters)).set([*above], [*above.values()])
        sizes = dataclasses.astuple(memory)
        done.row(MEMORY, len(sizes)).set([*range(len(sizes))], sizes)

    def _store_shares(self, done: PendingStep) -> None:
        width = len(self._target.modules)
        for (name, layer), shares in self._shares.items():
            done.row(name, width).set(layer, min(float(share()[0]) for share in shares))

    def _read_units(self, op: Op, result: Tensor, layer: int, convolved: bool) -> None:
        bounds = node_names.BOUNDED.get(op.name)
        name = DEAD_AFTER if bounds is None else SATURATED_AFTER
        if bounds is None and op.name != node_names.RELU:
            return
        # A recurrent layer's gates saturate by design.
        if hasattr(self._target.modules[layer], "weight_hh_l0") or not is_readable(result):
            return
        if len(self._shares.get((name, layer), ())) < _MOST_READINGS:
            share = (
                dead_share(result, convolved)
                if bounds is None
                else saturated_share(result, *bounds)
            )
            if share is not None:
                self._shares[name, layer].append(self._clock.fetch(share, fresh=True))

    def _most_held(self, ops: Sequence[Op], nodes: Sequence[object], freed: list[int]) -> int:
        """As the pass goes on, saved tensors are freed and gradients are made."""
        target = self._target
        held = most = sum(freed) + _bytes(target.gradients(range(len(target.parameters))).values())
        made: set[int] = set()
        for op, size in zip(ops, freed, strict=True):
            for below in op.inputs:
                if ops[below].parameter is not None and below not in made:
                    made.add(below)
                    leaf = autograd.leaf_of(nodes[below])
                    held += _bytes([leaf]) if leaf.grad is None else 0
            most, held = max(most, held), held - size
        return most


def _latest_parameters(ops: Sequence[Op]) -> tuple[list[int | None], list[bool]]:
    """For each op: the last parameter used below it, and whether its last product convolved."""
    used: list[tuple[int, int | None]] = [(-1, None)] * len(ops)
    convolved = [False] * len(ops)
    for index, op in reversed(list(enumerate(ops))):
        for below in op.inputs:
            own = ops[below].parameter
            found = used[below] if own is None else (op.sequence or 0, own)
            if found[0] > used[index][0]:
                used[index] = found
        if op.heavy:
            convolved[index] = op.name == node_names.CONVOLUTION
        else:
            convolved[index] = any(convolved[below] for below in op.inputs)
    return [parameter for _, parameter in used], convolved


def _before_a_parameter(ops: Sequence[Op]) -> set[int]:
    """The ops whose result goes on into a product. A model's last sigmoid is meant to saturate."""
    found: set[int] = set()
    for index, op in enumerate(ops):
        if op.heavy or index in found:
            found.update(op.inputs)
    return found


def _storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """The bytes of each, by its address."""
    storages = (one.untyped_storage() for one in tensors if has_storage(one))
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(one.nbytes for one in tensors if has_storage(one))
