"""The tensors that nodes save for the backward pass: whether hooks hold them, and freeing them.

The engine frees only the nodes that it runs. The others would keep their activations for as long
as the user keeps the loss: through the next forward pass, or for good if the losses are summed.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.checkpoint import _CheckpointFrame

from gradsift.attach.compat.autograd import saved_names
from gradsift.attach.compat.patches import SAVED_TENSOR_HOOKS
from gradsift.errors import GradsiftError

#: Whether a saved tensor shows its hook and its data, as it does from torch 2.8 on.
READABLE = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


def hooks_are_on() -> bool:
    """Whether tensors that are saved now go through hooks."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


class UnpackHooks:
    """Tells whether reading a node's saved tensors calls Python, as under a checkpoint.

    Where torch does not show that, any node may if such hooks were on between `start` and now.
    """

    def __init__(self) -> None:
        self._were_on = False

    def start(self) -> None:
        if READABLE:
            return
        SAVED_TENSOR_HOOKS.listen(self._on_enter)
        self._were_on = self._were_on or hooks_are_on()

    def stop(self) -> None:
        SAVED_TENSOR_HOOKS.stop(self._on_enter)

    def used_by(self, node: Any) -> bool:
        if not READABLE:
            return self._were_on
        found = (getattr(node, name) for name in saved_names(node.__class__))
        groups = (saved if isinstance(saved, tuple) else [saved] for saved in found)
        return any(one.unpack_hook for group in groups for one in group if one)

    def _on_enter(self, *_: Any) -> None:
        self._were_on = True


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
                if not READABLE:
                    with contextlib.suppress(RuntimeError):  # It has hooks, or no data.
                        one.register_hooks(_forget, _refuse)
                elif (hook := one.unpack_hook) is not None:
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
                # Older releases keep them in a node of their own.
                if (saver := vars(cell.cell_contents).get("input_saver")) is not None:
                    free([saver.grad_fn])
                cell.cell_contents.recompute_fn = _refuse


def saved_by(node: Any) -> list[Tensor]:
    """What a node has saved. Only for one whose tensors no hook holds."""
    found: list[Tensor | None] = []
    for name in saved_names(node.__class__):
        with contextlib.suppress(RuntimeError):  # It was freed, or changed in place.
            if READABLE:
                raw = getattr(node, name)
                found += [one.data for one in (raw if isinstance(raw, tuple) else [raw]) if one]
            else:
                saved = getattr(node, name.removeprefix("_raw"), None)
                found += saved if isinstance(saved, tuple) else [saved]
    return [tensor for tensor in found if tensor is not None]
