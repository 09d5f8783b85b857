"""What Lightning's and Transformers' trainers log."""

from __future__ import annotations

import importlib
import numbers
from collections.abc import Mapping
from typing import Any, SupportsFloat

from torch import Tensor

from gradsift.attach.compat.patches import FunctionPatch, trainer_patch


def numbers_in(logs: Mapping[str, Any]) -> dict[str, SupportsFloat]:
    """A trainer's logs may also hold text, lists and images."""
    return {
        str(name): value
        for name, value in logs.items()
        if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def lightning_logs(package: str) -> FunctionPatch:
    """The method that all of Lightning's logs pass through, even if the trainer has no logger.

    A callback is told of none of them, and a logger of ours would move the trainer's checkpoints.
    """
    name = f"{package}.trainer.connectors.logger_connector.logger_connector"
    return trainer_patch(importlib.import_module(name)._LoggerConnector, "log_metrics")
