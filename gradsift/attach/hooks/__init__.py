"""The hooks that see module calls, optimizer steps, clipping and the wait for data."""
