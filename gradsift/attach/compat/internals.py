"""The names under which `profiler/probes/safety.py` imports parts of `autograd.py`."""

from gradsift.attach.compat.autograd import has_hooks, in_dispatch_mode, unpacks_by_hook

__all__ = ["has_hooks", "in_dispatch_mode", "unpacks_by_hook"]
