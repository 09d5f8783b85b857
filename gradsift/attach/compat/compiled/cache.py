"""How full Dynamo's cache is, and how long it took to fill."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable
from types import CodeType
from typing import Any

from torch import nn
from torch._dynamo import config, convert_frame, eval_frame, external_utils, utils


def source_files(function: Any) -> set[str]:
    """With those of its decorators, as Dynamo keeps the versions on the outermost function."""
    layers: list[Any] = []
    layers.append(inspect.unwrap(function, stop=layers.append))
    return {one.__code__.co_filename for one in layers if hasattr(one, "__code__")}


def _with_wrappers(files: Collection[str]) -> set[str]:
    """Dynamo compiles torch's own modules inside a function of its own, which they all share."""
    return {*files, external_utils.__file__}


def _entries(files: Collection[str]) -> dict[CodeType, int]:
    wanted = _with_wrappers(files)
    codes = (reference() for reference in convert_frame.input_codes.seen)
    ours = (code for code in codes if code is not None and code.co_filename in wanted)
    return {code: len(eval_frame._debug_get_cache_entry_list(code)) for code in ours}


def most_entries(files: Collection[str]) -> int:
    """The most compiled versions that any one function of these files has."""
    return max(_entries(files).values(), default=0)


def default_limit() -> int:
    """Past this many versions, a function runs eagerly, or raises under `fullgraph=True`."""
    return config.cache_size_limit  # From torch 2.7 on, it is an alias of `recompile_limit`.


def own_limit(callback: Any) -> int | None:
    """The `recompile_limit` that `torch.compile` was given, where it takes one."""
    return getattr(getattr(callback, "_torchdynamo_orig_backend", None), "_recompile_limit", None)


def callback_of(module: nn.Module) -> Any:
    """Dynamo's compiler for a compiled module, or None."""
    for name in ("_compiled_call_impl", "forward"):
        if inspect.isfunction(function := vars(module).get(name)):
            cells = dict(
                zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            )
            if "callback" in cells:
                return cells["callback"].cell_contents
    return None


def recheck_parameters(modules: Iterable[nn.Module]) -> None:
    """Have Dynamo notice that the `requires_grad` of these modules' own parameters has changed.

    Older versions skip their guards on parameters while the dict that holds them is unchanged.
    """
    for module in modules:
        if isinstance(table := module._parameters, dict) and table:
            name, last = table.popitem()
            table[name] = last


def compile_seconds(files: Collection[str]) -> float:
    """The time that it took to compile each function of these files once, with its backward pass.

    Of several compilations it takes the quickest, as the first also pays for starting the compiler.
    """
    metrics = list(utils.get_compilation_metrics())
    # For each function: whether a compilation had no backward pass, as in evaluation, and its time.
    found: dict[tuple[Any, ...], list[tuple[bool, int]]] = defaultdict(list)
    for place, one in enumerate(metrics):
        if one.is_forward and one.graph_op_count:
            same = (later for later in metrics[place + 1 :] if later.compile_id == one.compile_id)
            after = next(same, None)  # Ids start again after `torch.compiler.reset`.
            backward = (after.duration_us or 0) if after and not after.is_forward else 0
            function = one.co_filename, one.co_name, one.co_firstlineno
            found[function].append((not backward, (one.duration_us or 0) + backward))
    held = (
        found[code.co_filename, code.co_name, code.co_firstlineno][-count:]
        for code, count in _entries(files).items()
        if count
    )
    return sum(min(times)[1] for times in held if times) / 1e6
