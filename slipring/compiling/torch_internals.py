"""Every use of torch beyond its public interface.

Each is looked up when it is needed. Where a version of torch lacks one, the run goes on in a slower
way and says so: these functions warn, or raise `MissingInternalError` to a caller that steps down.
"""

import contextlib
import ctypes
import pkgutil
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_DIVISIONS = ("truediv", "reciprocal", "sqrt", "rsqrt")


class MissingInternalError(RuntimeError):
    """This version of torch lacks a private name."""


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise MissingInternalError(f"torch {torch.__version__} has no {name}") from error


def trace_on_fake_tensors(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
    """The flat graph of a call."""
    return _find("torch.fx.experimental.proxy_tensor:make_fx")(function, tracing_mode="fake")(
        *tensors
    )


def build_library(graph: Any, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> str:
    """Compile `graph` ahead of time. Returns the library's path."""
    if any("c10d" in str(node.target) for node in graph.graph.nodes):
        # Inductor looks up a collective's group by name. The library finds the real one as it runs.
        store = _find("torch.testing._internal.distributed.fake_pg:FakeStore")()
        torch.distributed.init_process_group("fake", store=store, rank=0, world_size=2)
    # These last for the rest of the process, and most graphs build without them.
    for change in (
        _mend_loop_fusion,
        _hoist_divisions,
        _drop_input_checks,
        _compile_wrapper_meanwhile,
    ):
        with contextlib.suppress(MissingInternalError):
            change()
    return str(_find("torch._inductor:aot_compile")(graph, tuple(tensors), options=options))


def _mend_loop_fusion() -> None:
    """Inductor asks each user of a buffer how it reads it, and fails on one that does not."""
    body = _find("torch._inductor.loop_body:LoopBody")
    read = _find("torch._inductor.loop_body:LoopBody.get_read_expr")

    def read_if_any(self: Any, buffer: str) -> Any:
        with contextlib.suppress(KeyError):
            return read(self, buffer)

    body.get_read_expr = read_if_any


def _hoist_divisions() -> None:
    """Inductor would work out a norm layer's roots and quotients again for every row."""
    name = "torch._inductor.ir:StorageBox"
    decide = _find(f"{name}.should_realize_on_reuse")
    pointwise = _find("torch._inductor.ir:Pointwise")

    def keep_if_slow(self: Any, users: int, **options: Any) -> bool:
        # A broadcast counts each row as a user.
        wide = users >= 16 and isinstance(self.data, pointwise) and self.data.get_numel() != 1
        used = self.data.inner_fn_opcount().used_ops if wide else ()
        return any(op in used for op in _DIVISIONS) or decide(self, users, **options)

    _find(name).should_realize_on_reuse = keep_if_slow


def _drop_input_checks() -> None:
    """Only a debugging variable runs them, and they take a third of the wrapper's build."""
    name = "torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu"
    write = _find(f"{name}.generate_input_output_runtime_checks")
    current = _find("torch._inductor.virtualized:V")

    def write_none(self: Any) -> None:
        with mock.patch.object(current.graph, "graph_inputs", {}):
            write(self)

    _find(name).generate_input_output_runtime_checks = write_none


def _compile_wrapper_meanwhile() -> None:
    """Inductor compiles the wrapper and then the kernels, which need nothing of each other."""
    name = "torch._inductor.cpp_builder:CppBuilder"
    build, target = _find(f"{name}.build"), _find(f"{name}.get_target_file_path")
    pool, begun = ThreadPoolExecutor(1), list[Future[None]]()

    def build_early(self: Any) -> None:
        if target(self).endswith(".wrapper.o"):
            begun.append(pool.submit(build, self))
            return
        while begun and not target(self).endswith(".o"):
            begun.pop().result()
        build(self)

    _find(name).build = build_early


def load_library(path: Path) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """The library as a function. The public loader would import the compiler, for seconds."""
    return _find("torch:_C._aoti.AOTIModelContainerRunnerCpu")(str(path), 1).run


def bind_library(path: Path, tensors: Sequence[Tensor]) -> Callable[[], None]:
    """A call of a library that has no results, on these tensors, which lets other threads run.

    torch's own runner holds the GIL, so this goes through AOTInductor's C interface.
    """
    library, pointer, count = ctypes.CDLL(str(path)), ctypes.c_void_p, ctypes.c_size_t(len(tensors))
    container, zero = pointer(), ctypes.c_size_t(0)
    create = library.AOTInductorModelContainerCreateWithDevice
    if create(ctypes.byref(container), ctypes.c_size_t(1), b"cpu", None):
        raise RuntimeError(f"{path} could not be loaded")
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsules = _find("torch:_C._aoti.unsafe_alloc_void_ptrs_from_tensors")(list(tensors))
    kept = [pointer(unwrap(capsule, None)) for capsule in capsules]
    # A run frees the handles that it is given, so each gets new ones.
    given, shim = (pointer * len(kept))(), ctypes.PyDLL(str(path))
    slots = [ctypes.byref(given, index * ctypes.sizeof(pointer)) for index in range(len(kept))]
    duplicate, call = shim.aoti_torch_new_tensor_handle, library.AOTInductorModelContainerRun

    def run() -> None:
        if any(map(duplicate, kept, slots)) or call(
            container, given, count, None, zero, None, None
        ):
            raise RuntimeError("the compiled update failed; the log says why")

    def free() -> None:
        library.AOTInductorModelContainerDelete(container)
        for handle in kept:
            shim.aoti_torch_delete_tensor_object(handle)

    weakref.finalize(run, free).atexit = False
    return run


def copier(targets: list[Tensor], sources: list[Tensor]) -> Callable[[], None]:
    """One call that copies each source into its target."""
    return partial(_find("torch:_foreach_copy_"), targets, sources) if targets else lambda: None


def compile_graph(graph: Any, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> Any:
    """Inductor's wrapper around its kernels for `graph`, without Dynamo."""
    return _find("torch._inductor:compile")(graph, list(tensors), dict(options))


def watching_operations(see: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which `see(operation, args, kwargs)` runs each of torch's operations."""

    class Watcher(_find("torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Skipping it would import it, which takes over a second.
            return False

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return see(func, args, kwargs or {})

    return Watcher()


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return _find("torch.utils._pytree:tree_map_only")(Tensor, change, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def changed_arguments(operation: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that an operation writes to. Batch norm's schema leaves its statistics out."""
    parameters = operation._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    names = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    names += ["running_mean", "running_var"] * bool(given.get("training"))
    return tensors_in([given.get(name) for name in names])


def count_flops(operation: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Those of a matrix product, a convolution or an attention, and otherwise 0."""
    formula = _find("torch.utils.flop_counter:flop_registry").get(operation.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def end_graph_allocations(device_index: int, pool: tuple[int, int]) -> None:
    """Take the allocator out of capture mode, in which a failed capture leaves it."""
    _find("torch:_C._cuda_endAllocateToPool")(device_index, pool)


def sum_over_group(tensor: Tensor, group_name: str) -> Tensor:
    """An all-reduce over the default group, as a functional collective that a graph can hold."""
    try:
        reduce = _find("torch:ops._c10d_functional.all_reduce")
        wait = _find("torch:ops._c10d_functional.wait_tensor")
    except MissingInternalError as error:
        warnings.warn(f"{error}, so several learners may update eagerly", stacklevel=1)
        torch.distributed.all_reduce(tensor := tensor.clone())
        return tensor
    return wait(reduce(tensor, "sum", group_name))


def has_native_bf16() -> bool:
    """Whether this processor multiplies bfloat16 itself."""
    names = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    try:
        return any(_find(f"torch.cpu:{name}")() for name in names)
    except MissingInternalError as error:
        warnings.warn(f"{error}, so training.precision: auto is fp32", stacklevel=1)
        return False


def on_each_thread(function: Callable[[], None], threads: int) -> None:
    """Call `function` on each thread of the OpenMP team that torch's parallel loops use."""
    try:
        parallel = ctypes.CDLL(_find("torch:_C.__file__")).GOMP_parallel
    except (MissingInternalError, AttributeError) as error:
        warnings.warn(f"{error}, so the update's threads are not pinned to cores", stacklevel=1)
    else:
        parallel(ctypes.CFUNCTYPE(None)(function), None, threads, 0)
