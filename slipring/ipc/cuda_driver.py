"""The few calls that Slipring makes to the CUDA driver, beneath torch.

Memory from here does not depend on how torch's allocator is configured, and has no reference count
that a killed process would leave raised. A failed call leaves no error behind for torch to find.
"""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

_PEER_ACCESS = _PORTABLE = 1


class DriverError(RuntimeError):
    pass


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@functools.cache
def _library() -> Any:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DriverError(str(error)) from None
    library.cuInit(0)
    return library


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), name)(*arguments):
        _library().cuGetErrorName(code, byref(text := c_char_p()))
        raise DriverError(f"{name} gave {(text.value or b'an unknown error').decode()}")


@contextlib.contextmanager
def context(device: str) -> Iterator[None]:
    """Hold the context that torch uses on `device`. If nothing else holds it, it then ends."""
    _call("cuDeviceGet", byref(gpu := c_int()), torch.device(device).index or 0)
    _call("cuDevicePrimaryCtxRetain", byref(primary := c_void_p()), gpu)
    _call("cuCtxPushCurrent_v2", primary)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(primary))
        _call("cuDevicePrimaryCtxRelease_v2", gpu)


def free_memory(device: str) -> int:
    """The bytes that are free on `device` while this process has a context there."""
    with context(device):
        _call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
    return free.value


@contextlib.contextmanager
def pinned(memory: mmap.mmap, device: str) -> Iterator[None]:
    """Page-lock host memory where it is, so that copies to and from it are queued."""
    address = c_void_p(torch.frombuffer(memory, dtype=torch.uint8).data_ptr())
    with context(device):
        _call("cuMemHostRegister_v2", address, c_size_t(len(memory)), _PORTABLE)
    try:
        yield
    finally:
        torch.cuda.synchronize(device)
        with context(device):
            _call("cuMemHostUnregister", address)


class DeviceBlock:
    """Bytes on a GPU that other processes can map. `torch.as_tensor` gives a view of them."""

    def __init__(self, device: str, nbytes: int, handle: bytes | None = None) -> None:
        """Allocates them, or maps those that another process's `handle` names."""
        self._device, self._address = device, c_uint64()
        # The memory lasts as long as the context, which torch holds from here on.
        torch.cuda.synchronize(device)
        with context(device):
            if handle is None:
                _call("cuMemAlloc_v2", byref(self._address), c_size_t(nbytes))
                _call("cuIpcGetMemHandle", byref(named := _Handle()), self._address)
            else:
                named = _Handle.from_buffer_copy(handle)
                _call("cuIpcOpenMemHandle_v2", byref(self._address), named, _PEER_ACCESS)
        self.handle = bytes(named)
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (self._address.value, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }

    def free(self) -> None:
        """For the process that allocated them, once no other is left."""
        torch.cuda.synchronize(self._device)
        with context(self._device):
            _call("cuMemFree_v2", self._address)
