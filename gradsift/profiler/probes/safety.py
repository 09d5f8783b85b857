"""Finds reasons not to probe a step: its extra backward passes could change the run, or end it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from gradsift.attach.compat import autograd, engines
from gradsift.attach.device.backends import backend_of
from gradsift.attach.hooks.activations import ActivationWatch
from gradsift.attach.model.target import Target
from gradsift.highway.passes import Passes

_WITHOUT_CHECKPOINTS = "Profile some steps without gradient checkpointing or offloading"
_WITHOUT_HOOKS = (
    "the extra backward passes would run your own hooks again. Profile some steps without hooks "
    "on activations"
)
_ROOT = Path("/")
# By the controller that /proc/self/cgroup names: none in version 2, and "memory" in version 1.
_LIMIT_AND_USAGE = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}
# Our estimate of a probe's memory is rough, and the run itself still has to allocate.
_HEADROOM = 2


def why_unsafe(passes: Passes, activations: ActivationWatch, target: Target) -> str | None:
    seen = passes.seen
    if autograd.in_dispatch_mode():
        return (
            "a torch dispatch mode, such as FlopCounterMode, is active and would see the extra "
            "backward passes. Profile some steps outside it"
        )
    if (
        target.sharded
        or not passes.parameters
        or not all(
            isinstance(leaf, torch.nn.Parameter) and leaf.untyped_storage().size() >= leaf.nbytes
            for leaf in passes.parameters.values()
            if leaf.layout == torch.strided
        )
    ):
        return "the parameters are sharded or offloaded. Profile some steps in one process"
    # A static graph's sink starts the all-reduce.
    harmless = (
        engines.DDP_SINK if target.parallelism and not target.parallelism.static_graph else None
    )
    ours = {handle.id for handle in seen.handles}
    for op, node in zip(seen.ops, seen.nodes, strict=True):
        if op.sequence is None:
            continue
        if (op.custom and op.name != harmless) or "CppNode" in op.name:
            if op.name.startswith("CheckpointFunction"):
                return (
                    f"a reentrant checkpoint allows only one backward pass. {_WITHOUT_CHECKPOINTS}"
                )
            if op.name.startswith("BackwardHookFunction"):
                return f"{_WITHOUT_HOOKS} or modules"
            return f"the custom autograd function {op.name} may not be safe to run twice"
        if op.sequence < activations.since:
            return "part of the autograd graph was built before the step began"
        if op.sequence in activations.hooked or autograd.has_hooks(node, ours):
            return _WITHOUT_HOOKS
        if activations.unpack_hooks.used_by(node):
            return f"each extra pass would recompute or reload activations. {_WITHOUT_CHECKPOINTS}"
    return None


def why_memory_is_short(needed: int, device: torch.device) -> str | None:
    free = _free_bytes(device)
    if _HEADROOM * needed <= free:
        return None
    return (
        f"memory is short. The probe needs {_HEADROOM * needed / 2**20:,.0f} MiB, but only "
        f"{free / 2**20:,.0f} MiB are free. Profile some steps with a smaller batch"
    )


def _free_bytes(device: torch.device) -> int:
    if (free := backend_of(device).free_bytes()) is not None:
        return free
    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    """The bytes left under each memory limit of a Linux container or job.

    psutil sees only the machine. cgroupspy reads only version 1 of cgroups, and cgroup-monitor
    neither finds the process's groups nor leaves out the file cache that the kernel can drop.
    """
    listing = _ROOT / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        for group in (Path(name), *Path(name).parents) if controller in _LIMIT_AND_USAGE else ():
            folder = _ROOT / "sys/fs/cgroup" / controller / group.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # This group has no limit.
                limit, used = (int((folder / n).read_text()) for n in _LIMIT_AND_USAGE[controller])
                stats = (folder / "memory.stat").read_text().split()
                yield limit - used + int(stats[stats.index("inactive_file") + 1])
