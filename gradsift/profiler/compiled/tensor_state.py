"""Watches the operators of an extra pass, and undoes what they wrote to older tensors."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from gradsift.attach.compat.compiled.isolation import unwatched
from gradsift.attach.compat.compiled.operators import Operator, OperatorMode, version_kept
from gradsift.attach.compat.tensors import tensors_in
from gradsift.profiler.compiled.refusal import Refusal
from gradsift.profiler.probes.safety import why_memory_is_short

# Free memory is read again after this much has been allocated, or a quarter of all so far.
_FEWEST_BYTES = 2**25


class TensorState:
    """Copies a tensor just before the pass first writes to it, unless the pass made it.

    It ends the pass before a collective, and before free memory falls under `reserve` bytes.
    """

    def __init__(self, device: torch.device, reserve: int) -> None:
        self._device = device
        self._reserve = reserve
        self._undo = contextlib.ExitStack()
        # The addresses of the storages that the pass made, or that have been copied.
        self._own: set[int] = set()
        self._copied: set[int] = set()
        self._allocated = self._checked_up_to = 0

    def watching(self) -> OperatorMode:
        return OperatorMode(self._before, self._after)

    def restore(self) -> None:
        self._undo.close()

    @unwatched
    def _before(self, operator: Operator) -> None:
        if operator.collective:
            raise Refusal(f"it would start a collective ({operator.name}) on one rank alone")
        for tensor in operator.written:
            self._save(tensor)
        if (generator := operator.generator) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        self._make_room(operator.growth)

    @unwatched
    def _after(self, args: Any, result: Any) -> None:
        given = {_address(one) for one in args if isinstance(one, Tensor)}
        for tensor in (result,) if isinstance(result, Tensor) else tensors_in(result):
            address = _address(tensor)
            if address and address not in given and address not in self._copied:
                self._own.add(address)
                self._allocated += tensor.untyped_storage().nbytes()

    def _make_room(self, coming: int) -> None:
        if self._allocated + coming >= self._checked_up_to:
            ahead = max(coming, _FEWEST_BYTES, self._allocated // 4)
            if why := why_memory_is_short(self._reserve + ahead, self._device):
                raise Refusal(why)
            self._checked_up_to = self._allocated + ahead

    def _save(self, tensor: Tensor) -> None:
        address = _address(tensor)
        if address is None:
            raise Refusal(f"the model changes a {type(tensor).__name__} that is not a dense tensor")
        if address in self._own:
            return
        self._undo.enter_context(version_kept(tensor))
        if address and address not in self._copied:
            storage = tensor.untyped_storage()
            self._make_room(storage.nbytes())
            self._allocated += storage.nbytes()
            self._undo.callback(_write_back, storage, storage.clone())
            self._copied.add(address)


def _address(tensor: Tensor) -> int | None:
    """0 for an empty tensor, and None for one whose memory cannot be seen."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    return tensor.untyped_storage().data_ptr()


def _write_back(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)
