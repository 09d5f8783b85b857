"""A gradient profiler for PyTorch.

The names in `__all__` are the public API. So are the two `GradsiftCallback` classes in
`integrations`; all else in the submodules is private.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from gradsift.errors import GradsiftError, GradsiftWarning

if _typing.TYPE_CHECKING:
    from gradsift.api import load, recommend
    from gradsift.perforate import apply
    from gradsift.policy import Policy
    from gradsift.profiler import profile
    from gradsift.trials.function import trial

__all__ = [
    "GradsiftError",
    "GradsiftWarning",
    "Policy",
    "apply",
    "load",
    "log",
    "profile",
    "recommend",
    "trial",
]

# Loaded on first use, so that browsing never waits for torch.
_HOMES = {
    "Policy": "gradsift.policy",
    "apply": "gradsift.perforate",
    "load": "gradsift.api",
    "profile": "gradsift.profiler",
    "recommend": "gradsift.api",
    "trial": "gradsift.trials.function",
}


def log(**values: _typing.SupportsFloat) -> None:
    """Store numbers, or tensors of one element, with this process's latest run.

    Unlike `run.log`, it also stores what comes after a profile's last step, or after the run has
    ended. With no run it does nothing, so a script that calls it still runs under plain `python`.
    """
    # If this module was never loaded there is no run, and loading it would import torch.
    logger = _sys.modules.get("gradsift.attach.lifecycle.metric_logger")
    if logger is not None and logger.LastingLog.latest is not None:
        logger.LastingLog.latest.log(values)


def __getattr__(name: str) -> _typing.Any:
    if name == "__version__":
        return _importlib.import_module("importlib.metadata").version("gradsift")
    if name not in _HOMES:
        raise AttributeError(f"module 'gradsift' has no attribute {name!r}")
    return getattr(_importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
