"""An accelerator made of the CPU, as a `PrivateUse1` back end. It counts waits and copies.

Its tensors are plain ones of the device type `sim`, over the CPU's memory, and autograd gives it a
thread of its own. Each operator runs at once, but is booked on a made-up clock, on which the host
takes a fixed time to launch it, and the device a time by its size. A copy that does not block holds
rubbish until the device gets to it. It has no `take`.

Torch cannot unregister a back end, so `register` is for a process of its own.
"""

import collections
import contextlib
import ctypes
import functools
import types

import torch
from torch.utils import backend_registration

aten = torch.ops.aten
LAUNCH_S, EVENT_S = 10e-6, 4e-6
# A launch blocks while this many are waiting, as on CUDA.
_QUEUE = 1024
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_EXTERNAL = 12
_libraries = []


class State:
    """The made-up clocks, and the counts. `work_s` is the device's time for each element."""

    def __init__(self, work_s=1e-6):
        self.work_s = work_s
        self.now = self.done_at = 0.0
        self.waits = self.copies = self.largest_pinned = 0
        self.capturing, self.has_fp64 = False, True
        self._queue = collections.deque()
        self._arriving = collections.deque()

    def read_clock(self):
        self.now += 1e-9  # So that work on the CPU takes some time too.
        return self.now

    def launch(self, elements):
        self.now += LAUNCH_S
        if len(self._queue) == _QUEUE:
            self.now = max(self.now, self._queue.popleft())
        self.done_at = max(self.done_at, self.now) + elements * self.work_s
        self._queue.append(self.done_at)

    def wait_until(self, moment):
        assert not self.capturing, "waited for the device during a capture"
        self.waits += 1
        self.now = max(self.now, moment)
        self.deliver()

    def deliver(self):
        while self._arriving and self._arriving[0][0] <= self.now:
            _, destination, values = self._arriving.popleft()
            destination.copy_(values)

    def copy_to_host(self, destination, source, non_blocking):
        self.copies += 1
        self.launch(0)
        if not non_blocking:
            self.wait_until(self.done_at)
            return destination.copy_(source)
        self._arriving.append((self.done_at, destination.detach(), source.clone()))
        pinned = sum(values.nbytes for _, _, values in self._arriving)
        self.largest_pinned = max(self.largest_pinned, pinned)
        return destination.fill_(7)


state = State()


class Event:
    def __init__(self, enable_timing=False):
        self.at = None

    def record(self, stream=None):
        assert not state.capturing, "recorded an event during a capture"
        state.now += EVENT_S
        self.at = max(state.done_at, state.now)

    def query(self):
        assert not state.capturing, "queried an event during a capture"
        state.deliver()
        return self.at <= state.now

    def synchronize(self):
        state.wait_until(self.at)

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return 1e3 * (later.at - self.at)


class Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    Event = Event
    Stream = current_stream = staticmethod(lambda device=None: None)
    memory_allocated = memory_reserved = staticmethod(lambda device: 0)
    mem_get_info = staticmethod(lambda device: (1 << 34, 1 << 34))
    is_current_stream_capturing = staticmethod(lambda: state.capturing)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda saved, device=None: torch.set_rng_state(saved))
    device = staticmethod(lambda device: contextlib.nullcontext())

    def get_device_properties(self, device):
        return types.SimpleNamespace(name="Simulated GPU", has_fp64=state.has_fp64)

    def synchronize(self, device=None):
        state.wait_until(state.done_at)


def _on_host(tensor):
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_device(tensor):
    """DLPack is the one way from Python to label memory as another device's."""
    if tensor.dtype == torch.float64 and not state.has_fp64:
        raise TypeError("This device has no float64.")
    capsule = torch._C._to_dlpack(tensor)
    device_type = _pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int32.from_address(device_type).value = _DLPACK_EXTERNAL
    return torch._C._from_dlpack(capsule)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _mapped(function, value):
    """Torch's `tree_map` would take half of an operator's time."""
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, one) for one in value)
    return function(value)


def _run(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(_CPU, *args, **kwargs)
    if op is aten.take.default:
        raise NotImplementedError("This device has no take.")
    given, resized = {}, []
    outs = {id(kwargs.get(one.name)) for one in op._schema.arguments if one.is_out}

    def unwrap(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not _is_ours(value):
            return value
        if id(value) in outs and not value.numel():
            resized.append((value, host := torch.empty(0, dtype=value.dtype, device="cpu")))
        else:
            host = _on_host(value)
        given[id(host)] = value, host
        return host

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)][0] if id(value) in given else _on_device(value)

    args = _mapped(unwrap, args)
    kwargs = {name: _mapped(unwrap, value) for name, value in kwargs.items()}
    # Torch hands Python a number in place of the tensor that it had wrapped it in.
    args = [
        torch.tensor(value)
        if isinstance(value, int | float) and str(one.type) == "Tensor"
        else value
        for one, value in zip(op._schema.arguments, args, strict=False)
    ]
    result = op(*args, **kwargs)
    for out, host in resized:
        out.set_(_on_device(host))
    if not op.__name__.startswith("empty"):
        state.launch(sum(host.numel() for _, host in given.values()))
    if op in _WAITING:
        state.copies += 1
        state.wait_until(state.done_at)
    return _mapped(wrap, result)


def _copy(destination, source, non_blocking=False):
    if not _is_ours(destination):
        return state.copy_to_host(destination, _on_host(source), non_blocking)
    _on_host(destination).copy_(_on_host(source) if _is_ours(source) else source)
    state.launch(destination.numel())
    if not _is_ours(source) and not non_blocking:
        state.wait_until(state.done_at)
    return destination


def _to_copy(tensor, *, non_blocking=False, pin_memory=None, **options):
    return torch.empty_like(tensor, **options).copy_(tensor, non_blocking)


def _resize(tensor, size, memory_format=None):
    if tensor.shape != tuple(size):
        tensor.set_(tensor.new_empty(size))
    return tensor


def _gru_cell(from_input, from_hidden, hidden, input_bias, hidden_bias):
    """Torch expects a fused cell of every device but the CPU."""
    (*gates, new), (*others, old) = (
        one.chunk(3, 1) for one in (from_input + input_bias, from_hidden + hidden_bias)
    )
    reset, update = map(torch.sigmoid, map(torch.add, gates, others))
    return (new + reset * old).tanh().lerp(hidden, update), hidden.new_empty(0)


# Their result, or its shape, depends on values.
_WAITING = (
    *(aten._local_scalar_dense.default, aten.equal.default),
    *(aten.nonzero.default, aten.masked_select.default),
)
# Otherwise torch would split these up, or look for a kernel of another name.
_WHOLE = (
    *("convolution", "convolution_backward", "native_layer_norm", "_foreach_norm.Scalar"),
    *("empty.memory_format", "empty_strided", "mm", "addmm", "bmm", "add.Tensor", "mul.Tensor"),
    *("_reshape_alias", "view", "as_strided", "cat"),
)


def register():
    backend_registration._setup_privateuseone_for_python_backend("sim", Module())
    library, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallback.fallback(_run, "PrivateUse1")
    for name in _WHOLE:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, functools.partial(_run, op), "PrivateUse1")
    for name, kernel in {"copy_": _copy, "_to_copy": _to_copy, "resize_": _resize}.items():
        library.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    _libraries.extend([library, fallback])
