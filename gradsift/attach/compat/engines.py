"""Tells what spreads a model over processes. It holds the private APIs of DDP and FSDP2."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradsift.attach.compat import shards
from gradsift.errors import UnsupportedError
from gradsift.records import Engine

#: With `find_unused_parameters`, it hands gradients on unchanged.
DDP_SINK = "_DDPSinkBackward"
_FSDP = "torch.distributed.fsdp._fully_shard"


@dataclass(frozen=True)
class Parallelism:
    """How a model is trained across several processes."""

    engine: Engine
    #: Global ranks. The first stores the run.
    ranks: tuple[int, ...]
    wrappers: Sequence[Any] = ()
    #: Whether a forward pass has a collective of all the ranks. A hybrid's has not.
    meets_in_forward: bool = False

    @property
    def static_graph(self) -> bool:
        return any(wrapper.static_graph for wrapper in self.wrappers)

    @property
    def uneven(self) -> bool:
        """Under `Join`, a rank may stop taking steps while the others go on."""
        return any(wrapper._join_config.enable for wrapper in self.wrappers)

    @property
    def bucket_bytes(self) -> int:
        return min(wrapper.bucket_bytes_cap for wrapper in self.wrappers)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def key_value_store() -> Any:
    """The one that the ranks met through. Holding on to it would keep its port open."""
    return dist.distributed_c10d._get_default_store()


def find_parallelism(
    modules: Sequence[nn.Module], parameters: Sequence[Tensor], wrappers: Sequence[Any]
) -> Parallelism | None:
    """None in one process, and under any engine but these two."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    if sharded := [parameter for parameter in parameters if shards.is_sharded(parameter)]:
        managed = {id(one.sharded_param) for one in _fsdp_parameters(modules)}
        meshes = {shards.mesh_ranks(one) if id(one) in managed else None for one in sharded}
        ranks = meshes.pop()
        flat = all(one.device_mesh.ndim == 1 for one in sharded)  # type: ignore[attr-defined]
        return (
            None if ranks is None or meshes else Parallelism("FSDP2", ranks, meets_in_forward=flat)
        )
    wrappers = wrappers or _wrappers_of(parameters)
    groups = {tuple(dist.get_process_group_ranks(one.process_group)) for one in wrappers}
    return Parallelism("DDP", groups.pop(), wrappers) if len(groups) == 1 else None


def _wrappers_of(parameters: Sequence[Tensor]) -> list[Any]:
    """Trainers hand their callbacks the inner model, which has no link to its wrapper."""
    gc.collect()  # One that was replaced may linger in a cycle.
    ours = set(map(id, parameters))
    return [
        one
        for one in gc.get_objects()
        if issubclass(type(one), DistributedDataParallel)
        and "reducer" in vars(one)
        and not ours.isdisjoint(map(id, one.parameters()))
    ]


def data_parallel_of(model: nn.Module) -> nn.Module:
    """The `DataParallel` that wraps the model, or else the model."""
    wrappers = (one for one in gc.get_objects() if issubclass(type(one), nn.DataParallel))
    return next((one for one in wrappers if getattr(one, "module", None) is model), model)


def refuse_deepspeed(optimizers: object) -> None:
    """Raises if DeepSpeed has given one of these optimizers its own copies of the weights."""
    kind = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    if kind is None:
        return
    given = [*optimizers] if isinstance(optimizers, list | tuple) else [optimizers]
    for one in given:  # Each wrapper holds the next.
        inner = getattr(one, "optimizer", None)
        if inner is not None and not any(inner is known for known in given):
            given.append(inner)
    for engine in (one for one in gc.get_objects() if issubclass(type(one), kind)):
        basic = vars(engine).get("basic_optimizer")
        if any(basic is one for one in given) and vars(engine).get("optimizer") is not basic:
            raise UnsupportedError(
                "DeepSpeed keeps its own copies of the weights and gradients under ZeRO, fp16 and "
                "bf16, and gradsift can neither read nor skip those. Use DDP or FSDP2 instead."
            )


def gathered_copies(modules: Iterable[nn.Module]) -> dict[int, Tensor]:
    """By the id of each gathered copy that FSDP2 computes with, the parameter that it is of."""
    return {
        id(one._unsharded_param): one.sharded_param
        for one in _fsdp_parameters(modules)
        if hasattr(one, "_unsharded_param")
    }


def class_name(module: nn.Module) -> str:
    """FSDP2 gives a module a subclass of its own."""
    return type(module).__name__.removeprefix("FSDP" if _is_unit(module) else "")


def checkpointed(module: nn.Module) -> nn.Module | None:
    """The module that `checkpoint_wrapper` wrapped, if this is its wrapper."""
    # A scripted module's table of children has no `get`.
    return dict(module._modules.items()).get("_checkpoint_wrapped_module")


def _is_unit(module: nn.Module) -> bool:
    return _FSDP in sys.modules and isinstance(module, sys.modules[_FSDP].FSDPModule)


def _fsdp_parameters(modules: Iterable[Any]) -> Iterator[Any]:
    for module in modules:
        if not _is_unit(module):
            continue
        state = module._get_fsdp_state()
        # Older releases have one group at most.
        many = hasattr(state, "_fsdp_param_groups")
        for group in state._fsdp_param_groups if many else filter(None, [state._fsdp_param_group]):
            yield from group.fsdp_params


def collective_calls(engine: Engine) -> list[tuple[type, str]]:
    """The methods in which a step waits for other ranks, apart from DDP's all-reduce."""
    if engine == "DDP":
        return [(DistributedDataParallel, "_sync_buffers")]
    group = sys.modules[f"{_FSDP}._fsdp_param_group"].FSDPParamGroup
    names = ("unshard", "wait_for_unshard", "post_backward", "finalize_backward")
    return [(group, name) for name in names]
