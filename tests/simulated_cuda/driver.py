"""A stand-in for `libcuda`. Shared device memory is a nameless file that other processes open."""

import contextlib
import ctypes
import mmap
import os

import torch

from slipring.ipc.linux import nameless_memory
from tests.simulated_cuda.queues import Gpu, on_the_host

FREE_BYTES = 8 * 2**30
_INVALID_CONTEXT, _ALREADY_REGISTERED = 201, 712
# By address: each block's descriptor and bytes, and each pinned range's size.
blocks, _pinned = {}, {}


def mapped(address):
    return blocks[address][1]


def is_pinned(address):
    return any(start <= address < start + size for start, size in _pinned.items())


def _map(pointer, descriptor):
    with on_the_host():
        values = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
    pointer.value = values.data_ptr()
    blocks[pointer.value] = descriptor, values


class Library:
    """`failing` names the calls that return an error."""

    def __init__(self, failing=()):
        self.failing, self.depth = failing, 0

    def __getattr__(self, name):
        def function(*arguments):
            if name in self.failing or (name.startswith(("cuMem", "cuIpc")) and not self.depth):
                return _INVALID_CONTEXT
            method = getattr(type(self), f"_{name}", None)
            return method and method(self, *(getattr(a, "_obj", a) for a in arguments))

        return function

    # ruff: disable[N802]
    def _cuCtxPushCurrent_v2(self, context):
        self.depth += 1

    def _cuCtxPopCurrent_v2(self, context):
        self.depth -= 1

    def _cuGetErrorName(self, code, text):
        text.value = b"CUDA_ERROR_%d" % code

    def _cuMemGetInfo_v2(self, free, total):
        free.value = FREE_BYTES

    def _cuMemHostRegister_v2(self, address, size, flags):
        if is_pinned(address.value):
            return _ALREADY_REGISTERED
        _pinned[address.value] = size.value
        return 0

    def _cuMemHostUnregister(self, address):
        del _pinned[address.value]

    def _cuMemAlloc_v2(self, pointer, size):
        memory = nameless_memory()
        os.write(descriptor := os.dup(memory.fd), b"\xff" * size.value)
        _map(pointer, descriptor)

    def _cuIpcGetMemHandle(self, handle, pointer):
        path = b"/proc/%d/fd/%d" % (os.getpid(), blocks[pointer.value][0])
        ctypes.memmove(ctypes.byref(handle), path, len(path))

    def _cuIpcOpenMemHandle_v2(self, pointer, handle, flags):
        path = bytes(handle).rstrip(b"\0")
        # As in CUDA, a process cannot open its own handle.
        if not path.startswith(b"/proc/%d/" % os.getpid()):
            with contextlib.suppress(OSError):
                return _map(pointer, os.open(path, os.O_RDWR))
        return _INVALID_CONTEXT

    def _cuMemFree_v2(self, pointer):
        assert not any(stream.queue for stream in Gpu.current.streams)
        os.close(blocks.pop(pointer.value)[0])

    # ruff: enable[N802]
