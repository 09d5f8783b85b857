"""FSDP2 on the CPU, for the releases of torch in which it runs only on an accelerator."""

import torch

#: Whether this torch needs no help. The others also cannot average over gloo, except in float64.
SHARDS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")


def complete_cpu_streams():
    if not SHARDS_ON_CPU:
        torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
        torch.cpu.Stream.wait_event = lambda stream, event: None
