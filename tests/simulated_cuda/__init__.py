"""A simulated GPU, on which the product's real CUDA branches run on a CPU.

It keeps CUDA's rules about order, pinning, capture and sharing. It knows nothing of speed, of
Triton's kernels or of NCCL.
"""

import contextlib
import os
import threading
import types
from pathlib import Path
from unittest import mock

import torch

from slipring.compiling import compiler
from slipring.ipc import cuda_driver, one_off
from slipring.runtime import child
from tests.simulated_cuda import driver, queues, tensors

_real_main, _real_call = child.main, one_off.call


@contextlib.contextmanager
def simulated(seed=0, failing=(), contexts=None):
    """One GPU, for this process, its threads, and the workers that it starts.

    `failing` names driver calls that fail. Each process that uses the GPU leaves a file in the
    folder `contexts`.
    """
    gpu = queues.Gpu(seed, contexts and Path(contexts, str(os.getpid())).touch)
    library, bootstrap = driver.Library(failing), threading.Thread._bootstrap_inner
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: gpu.use(),
        "get_device_capability": lambda device=None: (7, 5),
        "get_device_properties": lambda device: types.SimpleNamespace(
            name="simulated", total_memory=2 * driver.FREE_BYTES
        ),
        "synchronize": gpu.synchronize,
        "current_stream": queues.current_stream,
        "stream": queues.use_stream,
        "Stream": queues.Stream,
        "CUDAGraph": queues.Graph,
        "graph_pool_handle": object,
        "default_generators": (gpu.generator,),
        "get_rng_state": lambda device: gpu.generator.get_state(),
        "set_rng_state": lambda state, device: gpu.generator.set_state(state),
        "manual_seed_all": gpu.generator.manual_seed,
    }
    patches = [
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.object(torch.Tensor, "record_stream", tensors.record_stream),
        mock.patch.object(torch, "Generator", queues.Generator),
        mock.patch.object(
            torch._C,
            "_cuda_endAllocateToPool",
            lambda index, pool: gpu.open_pools.remove(pool),
            create=True,
        ),
        mock.patch.object(cuda_driver, "_library", return_value=library),
        mock.patch.object(compiler, "compile_in_process", _traced),
        mock.patch.object(child, "main", _Simulating(_real_main, seed, failing, contexts)),
        mock.patch.object(
            one_off, "call", lambda f: _real_call(_Simulating(f, seed, failing, None))
        ),
        mock.patch.object(threading.Thread, "_bootstrap_inner", _with_modes(bootstrap)),
    ]
    with contextlib.ExitStack() as stack:
        for context in (*patches, tensors.Devices(), tensors.Kernels()):
            stack.enter_context(context)
        yield gpu


def _with_modes(function):
    def wrapped(*arguments):
        with tensors.Devices(), tensors.Kernels():
            function(*arguments)

    return wrapped


def _traced(function, inputs):
    """The traced graph, in which Python values are frozen as they are in a compiled one."""
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        graph = compiler.trace(function, [torch.empty_like(tensor) for tensor in inputs])

    def run(given):
        with torch._C.DisableTorchFunction(), tensors.making(True):
            return graph(*given)

    return run


class _Simulating:
    """A function that another process calls, under a simulation of its own."""

    def __init__(self, function, seed, *others):
        # A worker's entry point cannot be pickled while its name leads to this stand-in.
        self.function, self.options = None if function is _real_main else function, (seed, *others)

    def __call__(self, *arguments):
        with simulated(*self.options):
            return (self.function or _real_main)(*arguments)
