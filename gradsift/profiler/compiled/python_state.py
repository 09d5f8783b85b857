"""Saves the Python objects that an extra pass can reach, and puts back those that it changed."""

from __future__ import annotations

import contextlib
import dis
import functools
import logging
import operator
import random
import sys
import threading
import types
import weakref
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradsift.attach.compat.compiled.isolation import is_compiler_object
from gradsift.profiler.compiled.refusal import Refusal

_MOST_OBJECTS, _MOST_ARRAY_BYTES = 500_000, 2**26
_CONSTANTS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHED = type(functools.cache(print))
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "gradsift"}
_GLOBAL_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_MISSING = object()


def package_of(name: object) -> str:
    return name.partition(".")[0] if isinstance(name, str) else ""


class PythonState:
    """Follows attributes by name: an object's is saved once code that has that name has run.

    So a model may hold its trainer or its data loader, as long as its forward pass leaves them be.
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        # The objects are held, so that no id is used twice.
        self._seen: dict[int, object] = {}
        self._names: set[str] = set()
        self._codes: set[types.CodeType] = set()
        # What is saved as soon as code with this name, or this very code, runs.
        self._by_name: dict[str, list[object]] = defaultdict(list)
        self._by_code: dict[types.CodeType, list[types.FunctionType]] = defaultdict(list)

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def knows_function(self, code: types.CodeType) -> bool:
        return code in self._by_code

    def before_running(self, code: types.CodeType, globals_: dict[str, Any]) -> None:
        """Save all that this code has a name for."""
        self._codes.add(code)
        for function in self._by_code.get(code, ()):
            self.save(self._enclosed(function), used=True)
        names = {*code.co_names, *(one for one in code.co_consts if isinstance(one, str))}
        names, self._names = names - self._names, self._names | names
        for name in names:
            self.save(self._by_name.pop(name, ()), used=True)
        if package_of(globals_.get("__name__")) not in _LIBRARIES:
            for name in _global_names(code):
                value = globals_.get(name, _MISSING)
                self._undo.append(functools.partial(_put_back, globals_, name, value))
                self.save([value], used=True)
            self.save(map(sys.modules.get, code.co_names))  # It may import them itself.

    def save(self, values: Iterable[object], *, used: bool = False) -> None:
        """`used` says that code has a name for them. Then they must be possible to put back."""
        waiting = [(value, used) for value in values]
        while waiting:
            value, named = waiting.pop()
            if type(value) in _CONSTANTS:
                continue
            if named and (hasattr(type(value), "__next__") or type(value) in _LOCKS):
                raise Refusal(
                    f"the model's code uses an iterator or a lock ({type(value).__name__}), whose "
                    "state cannot be put back"
                )
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                if len(self._seen) > _MOST_OBJECTS:
                    raise Refusal(f"the model's code can reach over {_MOST_OBJECTS:,} objects")
                waiting += ((inside, named) for inside in self._save_contents(value))
                waiting += self._save_attributes(value)

    def _save_contents(self, value: Any) -> Iterable[object]:
        """Save what is not in its attributes. Returns the objects that it holds there."""
        kind, undo = type(value), self._undo.append
        if issubclass(kind, dict):
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            items = dict(base.items(value))
            undo(functools.partial(_refill_dict, base, value, items))
            return items.values()
        for base in (list, deque, set):
            if issubclass(kind, base):
                members = list(base.__iter__(value))
                undo(functools.partial(_refill, base, value, members))
                return members
        if issubclass(kind, tuple | frozenset):
            return value
        if issubclass(kind, Tensor):
            undo(_tensor_restorer(value))
        elif issubclass(kind, np.ndarray | bytearray | array):
            undo(_array_restorer(value))
        elif issubclass(kind, torch.Generator | np.random.RandomState):
            undo(functools.partial(value.set_state, value.get_state()))
        elif issubclass(kind, np.random.Generator):
            undo(
                functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
            )
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            undo(functools.partial(value.setstate, value.getstate()))
        elif kind is types.FunctionType:
            self._by_code[value.__code__].append(value)
            return self._enclosed(value) if value.__code__ in self._codes else ()
        elif kind is _CACHED:
            if not value.cache_info().currsize:  # Dynamo goes round the cache, so it stays empty.
                undo(value.cache_clear)
            return [value.__wrapped__]
        elif kind is functools.partial:
            return [value.func, value.args, value.keywords]
        elif kind is property:
            return [value.fget, value.fset]
        elif kind is weakref.ref:
            return [value()]
        elif kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
            return [getattr(value, "__func__", None), getattr(value, "__self__", None)]
        return ()

    def _save_attributes(self, value: Any) -> Iterator[tuple[object, bool]]:
        kind, is_module = type(value), issubclass(type(value), nn.Module)
        if issubclass(kind, type):
            if package_of(value.__module__) in _LIBRARIES:
                return
            attributes: Mapping[str, object] = dict(vars(value))
            self._undo.append(functools.partial(_refill_class, value, attributes))
            yield from ((base, False) for base in value.__bases__)
        elif _is_left_alone(value):
            return
        else:
            own = _dict_of(value)
            attributes = dict(own)
            self._undo.append(functools.partial(_refill_dict, dict, own, attributes))
            attributes = {**attributes, **self._save_slots(value)}
            yield kind, False
        for name, inside in attributes.items():
            if type(inside) in _CONSTANTS:
                continue
            if name in self._names:
                yield inside, True
                continue
            self._by_name[name].append(inside)
            # A module's own state is often reached by a computed name, and torch calls `forward`.
            if is_module or issubclass(kind, type):
                yield inside, False

    def _save_slots(self, value: object) -> dict[str, object]:
        found = {}
        for name, slot in _slots(type(value)):  # type: ignore[arg-type]
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(value)
                self._undo.append(functools.partial(slot.__set__, value, found[name]))
        return found

    def _enclosed(self, function: types.FunctionType) -> list[object]:
        """Save the variables that it shares with the function around it."""
        found: list[object] = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is still empty.
                contents = cell.cell_contents
                found.append(contents)
                if id(cell) not in self._seen:
                    self._seen[id(cell)] = cell
                    self._undo.append(functools.partial(setattr, cell, "cell_contents", contents))
        return found


def _is_left_alone(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return package_of(vars(value).get("__name__")) in _LIBRARIES
    ours = package_of(kind.__module__) == "gradsift" or is_compiler_object(value)
    return issubclass(kind, logging.Logger) or (ours and not issubclass(kind, nn.Module))


def _dict_of(value: object) -> dict[str, object]:
    """Without `__getattr__`, which would run code of the object's own."""
    try:
        found = type(value).__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


@functools.lru_cache(maxsize=512)
def _slots(kind: type) -> list[tuple[str, Any]]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [
        pair for items in members for pair in items if type(pair[1]) is types.MemberDescriptorType
    ]


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> set[str]:
    return {one.argval for one in dis.get_instructions(code) if one.opname in _GLOBAL_OPS}


def _same(these: Iterable[object], those: Iterable[object]) -> bool:
    these, those = list(these), list(those)
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _put_back(namespace: dict[str, Any], name: str, value: object) -> None:
    if value is _MISSING:
        namespace.pop(name, None)
    elif namespace.get(name, _MISSING) is not value:
        namespace[name] = value


def _refill_dict(base: Any, table: Any, items: dict[Any, object]) -> None:
    """An unchanged one is left untouched, as Dynamo's guards notice any write."""
    if not _same(base.keys(table), items):
        for key in [key for key in base.keys(table) if key not in items]:
            base.__delitem__(table, key)
        if not _same(base.keys(table), items):
            base.clear(table)
    for key, value in items.items():
        if dict.get(table, key, _MISSING) is not value:
            base.__setitem__(table, key, value)


def _refill(base: Any, collection: Any, members: list[object]) -> None:
    if not _same(base.__iter__(collection), members):
        base.clear(collection)
        (base.update if base is set else base.extend)(collection, members)


def _refill_class(kind: type, attributes: Mapping[str, object]) -> None:
    for name in vars(kind).keys() - attributes.keys():
        delattr(kind, name)
    for name, value in attributes.items():
        if vars(kind).get(name, _MISSING) is not value:
            setattr(kind, name, value)


def _tensor_restorer(tensor: Tensor) -> Callable[[], None]:
    """For what can be assigned to. `TensorState` looks after its values."""
    if not tensor.is_leaf or nn.parameter.is_lazy(tensor):
        return lambda: None
    data, gradient, requires = tensor.data, tensor.grad, tensor.requires_grad
    plain = type(data) is Tensor and data.layout == torch.strided and not data.is_nested

    def restore() -> None:
        if not tensor.is_leaf:
            tensor.detach_()
        if plain and _place(tensor) != _place(data):
            tensor.data = data
        if tensor.requires_grad != requires:
            tensor.requires_grad = requires
        if tensor.grad is not gradient:
            tensor.grad = gradient

    return restore


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _array_restorer(values: Any) -> Callable[[], object]:
    if not isinstance(values, np.ndarray):
        return functools.partial(values.__setitem__, slice(None), values[:])
    if not values.flags.writeable:
        return lambda: None
    if values.nbytes > _MOST_ARRAY_BYTES:
        raise Refusal(f"the model holds a NumPy array of {values.nbytes / 2**20:,.0f} MiB")
    return functools.partial(np.copyto, values, values.copy())
