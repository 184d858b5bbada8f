"""Tensors that behave as if they were on a GPU.

The program holds a CPU tensor whose own memory is never written. Its values are in a `Block`, which
only queued kernels touch, so reading too early gives what a GPU would give: something else.
"""

import contextlib
import functools
import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_cuda import driver
from tests.simulated_cuda.queues import (
    Generator,
    Gpu,
    current_stream,
    forbid_in_capture,
    on_the_host,
    thread,
)

aten, DEVICE = torch.ops.aten, torch.device("cuda", 0)
# NaN as a float, and -1 as an integer.
POISON = 255
# These take their indices from the host too.
_MIXING = (aten.index.Tensor, aten.index_put_.default, aten.lift_fresh_copy.default)


class _Call(threading.local):
    # Whether new tensors go to the device, and the generator that was passed.
    on_device, generator = False, None


call = _Call()


class Block:
    """Device memory. Once freed, the stream that allocated it may overwrite it at once."""

    def __init__(self, values):
        self.values, self.stream = values, current_stream()
        # A graph's own pool is never given out again.
        self.private = thread.capturing is not None
        self.shared, self.recorded = False, []

    def __del__(self):
        if self.shared and not self.private:
            for stream in self.recorded:
                self.stream.wait_stream(stream)
            self.stream.put(functools.partial(self.values.fill_, POISON))


def block_of(value):
    if type(value) not in (Tensor, torch.nn.Parameter):
        return None
    with torch._C.DisableTorchFunction():
        return getattr(value.untyped_storage(), "block", None)


def _allocate(shape, stride, dtype, values=None):
    with on_the_host():
        tensor = torch.empty_strided(shape, stride, dtype=dtype)
        storage = tensor.untyped_storage()
        if values is None:
            values = torch.full((storage.nbytes(),), POISON, dtype=torch.uint8)
        storage.block = Block(values)
    return tensor


def _memory(value):
    """What a kernel gets: a device tensor's real memory, or a host tensor's values as of now."""
    if (block := block_of(value)) is None:
        return value.clone() if isinstance(value, Tensor) else value
    block.shared |= thread.capturing is not None or block.stream is not current_stream()
    view = (value.storage_offset(), value.shape, value.stride())
    return torch.empty(0, dtype=value.dtype).set_(block.values.untyped_storage(), *view)


def _mapped(function, tree):
    if isinstance(tree, dict):
        return {key: _mapped(function, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([_mapped(function, value) for value in tree])
    return function(tree)


def _tensors_in(*trees):
    found = []
    _mapped(lambda value: isinstance(value, Tensor) and found.append(value), trees)
    return found


def _is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False) or driver.is_pinned(tensor.data_ptr())


def _copy(target, source, non_blocking=False):
    stream, host = current_stream(), next((t for t in (target, source) if not block_of(t)), None)
    queued = host is None or (non_blocking and _is_pinned(host))
    if not queued:
        forbid_in_capture("a copy that waits")
    ends = [t if t is host and (queued or t is target) else _memory(t) for t in (target, source)]
    stream.launch(lambda: ends[0].copy_(ends[1]))
    # Pageable memory is staged on its way to the device, and waited for on its way back.
    if not queued and (host is target or not non_blocking):
        stream.synchronize()
    return target


_outputs = {}


def _outputs_of(func, args, kwargs):
    """The results as meta tensors, or None where they depend on values."""

    def describe(v):
        return (v.shape, v.stride(), v.dtype) if isinstance(v, Tensor) else v

    def hollow(v):
        if isinstance(v, Tensor):
            return torch.empty_strided(v.shape, v.stride(), dtype=v.dtype, device="meta")
        return torch.device("meta") if isinstance(v, torch.device) else v

    if (key := (func, repr(_mapped(describe, (args, kwargs))))) not in _outputs:
        try:
            _outputs[key] = func(*_mapped(hollow, args), **_mapped(hollow, kwargs))
        except RuntimeError:
            _outputs[key] = None
    return _outputs[key]


def _like(result):
    if not isinstance(result, Tensor):
        return result
    return _allocate(result.shape, result.stride(), result.dtype)


def _queue(func, args, kwargs):
    generator = None
    if torch.Tag.nondeterministic_seeded in func.tags:
        generator = call.generator or Gpu.current.generator
        if type(generator) is not Generator:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        kwargs = {name: None if name == "generator" else v for name, v in kwargs.items()}
    stream, (given, named) = current_stream(), _mapped(_memory, (args, kwargs))
    if func._schema.is_mutable:
        stream.launch(lambda: func(*given, **named), generator)
        return kwargs["out"] if "out" in kwargs else args[0]
    if (hollow := _outputs_of(func, args, kwargs)) is None:
        stream.synchronize()
        values = func(*given, **named)
        return _copy(_like(values), values) if isinstance(values, Tensor) else values
    results = _mapped(_like, hollow)
    targets = [_memory(result) for result in _tensors_in(results)]

    def kernel():
        values = func(*given, **named)
        for target, value in zip(targets, _tensors_in(values), strict=True):
            target.copy_(value)

    if "empty" not in func.__name__:
        stream.launch(kernel, generator)
    return results


@functools.cache
def _is_composite(func):
    return func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


class Kernels(TorchDispatchMode):
    """Queues every operation on device tensors."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, tensors = kwargs or {}, _tensors_in(args, kwargs)
        hosts = [tensor for tensor in tensors if not block_of(tensor)]
        makes = call.on_device and (not tensors or func is aten.lift_fresh_copy.default)
        if len(hosts) == len(tensors) and not makes:
            return func(*args, **kwargs)
        if _is_composite(func):
            # Inference mode leaves these whole.
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        with on_the_host():
            if func is aten.copy_.default:
                return _copy(*args, **kwargs)
            if any(host.ndim for host in hosts):
                if func not in _MIXING or (tensors[0] is hosts[0] and not makes):
                    raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
                if not makes:
                    forbid_in_capture("a copy that waits")
            return _queue(func, args, kwargs)


@contextlib.contextmanager
def making(on_device, generator=None):
    before = call.on_device, call.generator
    call.on_device, call.generator = on_device, generator
    try:
        yield
    finally:
        call.on_device, call.generator = before


def _is_cuda(device):
    return str(device).startswith("cuda")


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (DEVICE if block_of(args[0]) else "cpu", args[0].dtype)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    here = bool(block_of(tensor))
    if device is None or _is_cuda(device) == here:
        return tensor.to(*[] if device is None else ["cpu" if here else device], dtype, copy=copy)
    with making(not here):
        moved = torch.empty(tensor.shape, dtype=dtype or tensor.dtype)
    moved.untyped_storage().pinned = non_blocking
    return moved.copy_(tensor, non_blocking)


def _from_data(func, data, dtype=None, device=None, **kwargs):
    if not isinstance(data, Tensor) and hasattr(data, "__cuda_array_interface__"):
        values = driver.mapped(data.__cuda_array_interface__["data"][0])
        data = _allocate(values.shape, (1,), torch.uint8, values)
        block_of(data).private = True
    if not block_of(data):
        data = func(data, dtype=dtype, **kwargs)
    return _to(data, device=device, dtype=dtype)


def record_stream(tensor, stream):
    block_of(tensor).recorded.append(stream)


def _refuse_numpy(*_, **__):
    raise TypeError("can't convert cuda:0 device type tensor to numpy")


_OF_A_DEVICE_TENSOR = {
    Tensor.device.__get__: lambda _: DEVICE,
    Tensor.is_cuda.__get__: lambda _: True,
    Tensor.is_cpu.__get__: lambda _: False,
    Tensor.cpu: lambda tensor: _to(tensor, "cpu"),
    Tensor.tolist: lambda tensor: _to(tensor, "cpu").tolist(),
    Tensor.__repr__: lambda tensor: f"{_to(tensor, 'cpu')} on {DEVICE}",
    Tensor.numpy: _refuse_numpy,
    Tensor.__array__: _refuse_numpy,
}


class Devices(TorchFunctionMode):
    """Takes the device out of a call, and answers questions about it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is Tensor.to:
            return _to(*args, **kwargs)
        if func is Tensor.cuda:
            return _to(args[0], DEVICE)
        if func in (torch.as_tensor, torch.tensor):
            return _from_data(func, *args, **kwargs)
        if func in _OF_A_DEVICE_TENSOR and block_of(args[0]):
            return _OF_A_DEVICE_TENSOR[func](*args, **kwargs)
        if on_device := _is_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": "cpu"}
        on_device = on_device or any(map(block_of, _tensors_in(args)))
        with making(on_device, kwargs.get("generator")):
            return func(*args, **kwargs)
