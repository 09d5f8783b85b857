"""Why extra backward passes could change a watched run, or end it. Any reason stops the probe."""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch

from gradsift.attach.compat import engines, internals
from gradsift.attach.hooks.activations import ActivationWatch
from gradsift.attach.model.target import Target
from gradsift.highway.passes import Passes

_CHECKPOINTS = "profile some steps without gradient checkpointing or offloading"
_HOOKS = "it would run your own hooks again; profile some steps without hooks on activations"
# Our estimate of a probe's memory is rough, and the run itself still has to allocate.
_HEADROOM = 2


def hazard(passes: Passes, activations: ActivationWatch, target: Target) -> str | None:
    seen = passes.seen
    if internals.in_dispatch_mode():
        return "a torch dispatch mode is active, and would see the extra passes"
    if (
        target.sharded
        or not passes.parameters
        or not all(
            isinstance(leaf, torch.nn.Parameter) and leaf.untyped_storage().size() >= leaf.nbytes
            for leaf in passes.parameters.values()
            if leaf.layout == torch.strided
        )
    ):
        return "the parameters are sharded or offloaded; profile some steps in one process"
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
                return f"a reentrant checkpoint allows one backward pass only; {_CHECKPOINTS}"
            if op.name.startswith("BackwardHookFunction"):
                return f"{_HOOKS} or modules"
            return f"the graph has a custom function ({op.name}), which may not bear running twice"
        if op.sequence < activations.since:
            return "part of the graph was built before the step began"
        if op.sequence in activations.hooked or internals.has_hooks(node, ours):
            return _HOOKS
        if internals.unpacks_by_hook(node):
            return f"each pass would recompute or reload activations; {_CHECKPOINTS}"
    return None


def shortage(needed: int, device: torch.device) -> str | None:
    free = _free_bytes(device)
    if free is None or _HEADROOM * needed <= free:
        return None
    return (
        f"memory is short: it wants {_HEADROOM * needed / 2**20:,.0f} MiB, and "
        f"{free / 2**20:,.0f} MiB are free; profile some steps with a smaller batch"
    )


def _free_bytes(device: torch.device) -> int | None:
    """None if it cannot be told."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return _free_on_host(Path("/"))


def _free_on_host(root: Path) -> int | None:
    """The least that the machine and the process's control groups leave, on Linux."""
    found = []
    with contextlib.suppress(OSError, ValueError):
        found.append(1024 * _field(root / "proc/meminfo", "MemAvailable:"))
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                for group in (Path(name), *Path(name).parents):
                    folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
                    found += _free_in_group(folder, first_version=bool(controllers))
    return min(found, default=None)


def _free_in_group(folder: Path, *, first_version: bool) -> list[int]:
    names = ("limit_in_bytes", "usage_in_bytes") if first_version else ("max", "current")
    try:
        limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
        return [limit - used + _field(folder / "memory.stat", "inactive_file")]
    except (OSError, ValueError):  # It has no limit.
        return []


def _field(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])
