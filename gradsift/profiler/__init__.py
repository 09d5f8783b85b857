"""Watches a run: gradient statistics, timings and kernels. It never changes or ends one."""

from gradsift.profiler.run import profile

__all__ = ["profile"]
