"""Starts torch's profiler and reads it, through private APIs, leaving no trace of it behind."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

#: The event of an autograd node has this, and then the node's name.
NODE_PREFIX = "autograd::engine::evaluate_function: "
#: The event around an optimizer's `step` or `zero_grad` has this, and then the method's name.
OPTIMIZER_PREFIX = "Optimizer."
#: The private operators whose work is counted, without `aten::`.
SOFTMAX_BACKWARD, LOG_SOFTMAX_BACKWARD = "_softmax_backward_data", "_log_softmax_backward_data"

#: Held while a run has the profiler on. There is one for the process, and a second start crashes.
IN_USE = threading.Lock()

_CONVOLUTION = "aten::convolution_backward"
_LOG_LEVEL = "KINETO_LOG_LEVEL"
_DTYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
}


def is_attention_backward(operator: str) -> bool:
    return operator.startswith("_scaled_dot_product") and operator.endswith("_backward")


def start_profiler(on_cuda: bool) -> Any:
    _spare_forks()
    # Kineto reads this once, and would otherwise print two lines into the user's log each time.
    quieted = _LOG_LEVEL not in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        # Unlike `torch.profiler.profile`, this leaves the user's step counter alone.
        return torch.autograd.profiler.profile(
            use_kineto=True, record_shapes=True, use_device="cuda" if on_cuda else None
        ).__enter__()
    finally:
        if quieted:
            del os.environ[_LOG_LEVEL]


@functools.cache
def _spare_forks() -> None:
    """Kineto leaves a thread that polls for settings. A forked child would hang on it at exit."""
    if "KINETO_USE_DAEMON" in os.environ:  # Then the thread is the user's own.
        return
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
        loader = library["_ZN9libkineto12ConfigLoader8instanceEv"]
        stop = library["_ZN9libkineto12ConfigLoader10stopThreadEv"]
        loader.restype, stop.restype, stop.argtypes = ctypes.c_void_p, None, [ctypes.c_void_p]
        os.register_at_fork(before=lambda: stop(loader()))


class Event(NamedTuple):
    """An operator call or a device kernel that torch's profiler recorded."""

    name: str
    id: int
    #: The id of the operator that started a device kernel, or 0.
    launched_by: int
    on_host: bool
    thread: int
    start_ns: int
    end_ns: int
    sequence: int
    #: One entry for each argument. Only a tensor has a dtype, and only the others a scalar.
    shapes: Sequence[Sequence[int]] = ()
    #: Known only for a convolution's backward operator.
    strides: Sequence[Any] = ()
    dtypes: Sequence[torch.dtype | None] = ()
    scalars: Sequence[Any] = ()


def profiler_events(
    profiler: Any, needs_arguments: Callable[[str], bool] = lambda name: True
) -> list[Event]:
    """A finished profiler's raw events. Its public `events()` takes twenty times as long.

    An event's arguments take longer to read than all the rest, so only some kinds have them.
    """
    results, cpu = profiler.kineto_results, torch.autograd.DeviceType.CPU  # type: ignore[attr-defined]
    events, strides = [], None
    for event in results.events():
        name, number = event.name(), event.correlation_id()
        arguments: tuple[Any, ...] = ()
        if needs_arguments(name):
            if strides is None and name == _CONVOLUTION:
                strides = _convolution_strides(results)
            dtypes = [_DTYPES.get(dtype) for dtype in event.dtypes()]
            own = (strides or {}).get(number, ())
            arguments = event.shapes(), own, dtypes, event.concrete_inputs()
        events.append(
            Event(
                name,
                number,
                event.linked_correlation_id(),
                event.device_type() == cpu,
                event.start_thread_id(),
                event.start_ns(),
                event.end_ns(),
                event.sequence_nr(),
                *arguments,
            )
        )
    return events


def _convolution_strides(results: Any) -> dict[int, list[Any]]:
    """By the event's id. Only new releases have them in the flat list of events too."""
    strides, events = {}, results.experimental_event_tree()
    for event in events:
        if event.name == _CONVOLUTION:
            given = event.extra_fields.inputs
            strides[event.correlation_id] = [getattr(one, "strides", []) for one in given]
        else:
            events += event.children
    return strides


def other_profiler_in_use() -> bool:
    """Whether a `torch.profiler` is recording or about to. Starting a second one can segfault."""
    profiler = torch.autograd.profiler
    try:
        # A scheduled profiler that is waiting or warming up shows only in the step tracker.
        return bool(
            torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
            or profiler._is_profiler_enabled
            or "ProfilerStep" in profiler.KinetoStepTracker._step_dict
            # One that is used a second time, or driven by hand, does not show even there.
            or any(
                type(other) is profiler.profile
                and other.enabled
                and other.entered
                and other.kineto_results is None
                for other in gc.get_referrers(profiler.profile)
            )
        )
    except AttributeError:
        return True
