"""Messages and timings between the ranks of a DDP or FSDP2 run."""
