"""Frees what a node saved for a backward pass that will never run it.

The engine frees only the nodes that it runs. The others would keep their activations for as long
as the user keeps the loss: through the next forward pass, or for good if the losses are summed.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any, NoReturn

from torch.utils.checkpoint import _CheckpointFrame

from gradsift.attach.compat.autograd import saved_names
from gradsift.errors import GradsiftError


def _forget(tensor: object) -> None:
    return None


def _refuse(*args: object) -> NoReturn:
    raise GradsiftError(
        "This graph's saved tensors were freed by an earlier backward(). "
        "Pass retain_graph=True to that call."
    )


def free(nodes: Iterable[Any]) -> set[Any]:
    """Returns the unpack hooks of the tensors that it could not free, as hooks hold them."""
    hooks = set()
    for node in nodes:
        for name in saved_names(node.__class__):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # A list of tensors that an earlier pass has freed.
                continue
            for one in saved if type(saved) is tuple else (saved,):
                if (hook := one.unpack_hook) is not None:
                    hooks.add(hook)
                elif one.data is not None:
                    one.register_hooks(_forget, _refuse)
    return hooks


def free_checkpoint_inputs(unpack_hooks: Iterable[Any]) -> None:
    """After the pass: a non-reentrant checkpoint keeps its inputs in its unpack hook."""
    for hook in filter(inspect.isfunction, unpack_hooks):
        for cell in hook.__closure__ or ():
            if isinstance(cell.cell_contents, _CheckpointFrame):
                cell.cell_contents.saved_args = []
                cell.cell_contents.recompute_fn = _refuse
