"""Watches the Python code of an extra pass, and ends it before it acts outside the process."""

from __future__ import annotations

import contextlib
import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from gradsift.attach.compat.compiled import isolation
from gradsift.profiler.compiled.python_state import PythonState, package_of
from gradsift.profiler.compiled.refusal import Refusal

#: The code that earlier passes ran, with its globals. Saving its state up front spares the timings.
KnownCode = dict[CodeType, dict[str, Any]]

# Functions in C that change only their arguments or a random state, by their module or package.
_HARMLESS = {
    *("torch", "numpy", "builtins", "math", "cmath", "operator", "functools", "itertools", "abc"),
    *("collections", "contextvars", "re", "sre", "random", "bisect", "heapq", "array", "struct"),
    *("json", "weakref", "warnings", "typing", "string", "datetime", "time", "sys", "optree"),
}
_ACTING = {"print", "open", "input", "breakpoint", "exit", "tofile", "dump"}
_READING = {"get_ident", "getpid", "fspath", "release", "__exit__"}
_ACTING_MODULES = ("torch.serialization", "torch.utils.tensorboard", "torch.utils.data")
# An import must not be cut short, and `isolated` drops what is logged.
_UNWATCHED = ("importlib", "logging")


class PythonGuard:
    """Has the state saved that each function can reach, just before that function first runs."""

    def __init__(self, state: PythonState, known: KnownCode) -> None:
        #: Called when code of the user's, or of `torch.distributed`, starts.
        self.on_foreign_code: Any = None
        self._state = state
        self._known = known
        # Whether each code object that has run is foreign.
        self._foreign: dict[CodeType, bool] = {}
        self._nested: set[CodeType] = set()
        self._unwatched: FrameType | None = None
        for code, globals_ in known.items():
            self._prepare(code, globals_)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._unwatched is not None:
            if event == "return" and frame is self._unwatched:
                self._unwatched = None
        elif event == "call":
            foreign = self._foreign.get(frame.f_code)
            if foreign is None:
                foreign = self._on_new_code(frame)
            if foreign and self.on_foreign_code is not None:
                self.on_foreign_code()
        elif event == "c_call" and _package(frame) not in ("torch", "gradsift"):
            self._check(frame, argument)

    def _on_new_code(self, frame: FrameType) -> bool:
        code, package = frame.f_code, _package(frame)
        module = str(frame.f_globals.get("__name__"))
        if package in _UNWATCHED or "importlib" in module or isolation.is_unwatched(code):
            self._unwatched = frame
            return False
        if module.startswith(_ACTING_MODULES) or isolation.is_update(code):
            raise Refusal(f"the model's code calls {module}.{code.co_qualname}")
        if package == "gradsift":
            self._foreign[code] = False
            return False
        users = package != "torch" and package not in sys.stdlib_module_names
        if code not in self._known:
            self._prepare(code, frame.f_globals)
            self._known[code] = frame.f_globals
        if users and code not in self._nested and not self._state.knows_function(code):
            # Something that cannot be looked into holds it, as a tensor holds its hooks.
            if _assigns_outside(code):
                raise Refusal(f"{code.co_qualname} assigns to a nonlocal variable")
            self._state.save(frame.f_locals.values())
        self._foreign[code] = users or module.startswith("torch.distributed")
        return self._foreign[code]

    def _prepare(self, code: CodeType, globals_: dict[str, Any]) -> None:
        self._nested.update(filter(inspect.iscode, code.co_consts))
        self._state.before_running(code, globals_)

    def _check(self, frame: FrameType | None, function: Any) -> None:
        name, module = function.__name__, _module_of(function)
        harmless = package_of(module).lstrip("_") in _HARMLESS and name not in _ACTING
        if harmless or name in _READING:
            return
        while frame is not None and _package(frame) in sys.stdlib_module_names:
            frame = frame.f_back
        if frame is not None and _package(frame) not in ("torch", "gradsift"):
            raise Refusal(
                f"{frame.f_code.co_qualname} calls {module}.{name}, which may not be safe to run "
                "twice"
            )


def _package(frame: FrameType) -> str:
    return package_of(frame.f_globals.get("__name__"))


def _module_of(function: Any) -> str:
    """For a method, that of the class in C that defines it."""
    owner = getattr(function, "__self__", None)
    if function.__module__ or owner is None or isinstance(owner, ModuleType):
        return str(function.__module__ or getattr(owner, "__name__", "builtins"))
    bases = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    defining = [base for base in bases if function.__name__ in vars(base)]
    return defining[-1].__module__ if defining else type(owner).__module__


def _assigns_outside(code: CodeType) -> bool:
    stores = (one for one in dis.get_instructions(code) if one.opname == "STORE_DEREF")
    return any(one.argval in code.co_freevars for one in stores)
