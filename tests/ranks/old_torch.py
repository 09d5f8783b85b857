"""FSDP2 on the CPU, for the releases of torch in which it runs only on an accelerator."""

import contextlib

import torch

#: Whether this torch needs no help. The others also cannot average over gloo, except in float64.
SHARDS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")
#: Unwatched, their float64 training differs from one process's by the rounding of float32.
SHARDING_ERROR = 0.0 if SHARDS_ON_CPU else 1e-5


def allow_fsdp2_on_cpu():
    if SHARDS_ON_CPU:
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups

    gather, copy_out = groups.foreach_all_gather, groups.foreach_all_gather_copy_out

    def with_no_event(*args):
        """One wait for that event calls CUDA."""
        return gather(*args)._replace(all_gather_event=None)

    def unnoticed_by_autograd(result, parameters, group):
        """As CUDA's kernel is."""
        with contextlib.ExitStack() as stack:
            for tensor in (one for each in parameters for one in each.all_gather_outputs):
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))
            copy_out(result, parameters, group)

    groups.foreach_all_gather = with_no_event
    groups.foreach_all_gather_copy_out = unnoticed_by_autograd
    torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda stream, event: None
