"""A pure tensor function, bound to the fields of a task's context."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from slipring.mdp.metadata import KEYS, Metadata
from slipring.mdp.paths import FieldPath, resolve


class ComponentError(ValueError):
    pass


class MdpComponent:
    """A pure tensor function, bound to the fields of a task's context.

    `dynamic_vars` maps parameters to paths, and `static_params` to constants. Metadata is given
    among the constants, and reaches the function only if its signature names it. With
    `compile=False` the function stays out of the task's graph, and may do anything.
    """

    def __init__(
        self,
        compute_func: Callable[..., Tensor],
        dynamic_vars: Mapping[str, FieldPath | str],
        static_params: Mapping[str, Any] | None = None,
        compile: bool = True,
    ) -> None:
        self.compute_func, self.compile = compute_func, compile
        self.name: str = getattr(compute_func, "__name__", repr(compute_func))
        self.static_params = dict(static_params or {})
        for parameter, path in dynamic_vars.items():
            if not isinstance(path, FieldPath | str):
                raise self._error(
                    f"dynamic_vars[{parameter!r}] is a {type(path).__name__}; give a path, from "
                    "the context's class and not an instance, or move it to static_params"
                )
        self.dynamic_vars = {parameter: str(path) for parameter, path in dynamic_vars.items()}
        self._constants = self._check_parameters()
        # A tensor under one of metadata's names can only be meant for the function.
        own = {k for k, v in self._constants.items() if getattr(v, "ndim", 0) > 0}
        try:
            self.metadata = Metadata.parse(
                {k: v for k, v in self.static_params.items() if k not in own}
            )
        except ValueError as error:
            raise self._error(str(error)) from None
        self._moved: dict[torch.device, dict[str, Any]] = {}

    def _error(self, cause: str) -> ComponentError:
        return ComponentError(f"component {self.name}: {cause}")

    def _check_parameters(self) -> dict[str, Any]:
        """Returns the constants that the function takes."""
        parameters = inspect.signature(self.compute_func).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        constants = {k: v for k, v in self.static_params.items() if k in named or k not in KEYS}
        given = self.dynamic_vars.keys() | constants.keys()
        if both := self.dynamic_vars.keys() & constants.keys():
            raise self._error(f"{min(both)!r} is in both dynamic_vars and static_params")
        unknown = given - named.keys()
        if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
            raise self._error(f"it has no parameter {min(unknown)!r}; it has: {', '.join(named)}")
        if missing := [k for k, p in named.items() if p.default is p.empty and k not in given]:
            raise self._error(f"{missing[0]!r} is in neither dynamic_vars nor static_params")
        return constants

    def get_bindings_dict(self) -> dict[str, str]:
        """Each dynamic parameter's path."""
        return dict(self.dynamic_vars)

    def takes(self, parameter: str) -> bool:
        """Whether the function itself is given this constant."""
        return parameter in self._constants

    def constants_on(self, device: torch.device) -> dict[str, Any]:
        if device not in self._moved:
            self._moved[device] = {
                k: v.to(device) if torch.is_tensor(v) else v for k, v in self._constants.items()
            }
        return self._moved[device]

    def read(self, ctx: Any, path: str) -> Any:
        try:
            return resolve(ctx, path)
        except AttributeError as error:
            raise self._error(f"cannot read {path}: {error}") from error

    def resolve_args(self, ctx: Any) -> dict[str, Any]:
        """The function's keyword arguments, with constant tensors on the inputs' device."""
        values = {parameter: self.read(ctx, path) for parameter, path in self.dynamic_vars.items()}
        device = next((v.device for v in values.values() if torch.is_tensor(v)), None)
        return values | (self._constants if device is None else self.constants_on(device))

    def compute(self, ctx: Any) -> Tensor:
        return self.compute_func(**self.resolve_args(ctx))

    def with_params(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other constants. A list or number that replaces a tensor becomes one."""
        constants = self.static_params | dict(changes)
        for key, new in changes.items():
            old = self.static_params.get(key)
            try:
                if torch.is_tensor(old):
                    constants[key] = torch.as_tensor(new, dtype=old.dtype).expand_as(old).clone()
                elif type(old) in (int, float) and key not in KEYS:
                    constants[key] = new if type(new) in (int, float) else float(new)
            except (TypeError, ValueError, RuntimeError):
                raise self._error(f"{key} is {old!r}, which {new!r} cannot replace") from None
        return type(self)(self.compute_func, self.dynamic_vars, constants, self.compile)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as YAML holds them. The function must be importable."""
        function = self.compute_func
        if "<" in (name := getattr(function, "__qualname__", "<")):
            raise self._error("only a function at the top of a module can be named in a dictionary")
        return {
            "compute_func": f"{function.__module__}:{name}",
            "dynamic_vars": self.get_bindings_dict(),
            "static_params": {key: _plain(value) for key, value in self.static_params.items()},
            "compile": self.compile,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        try:
            constants = {k: _revive(v) for k, v in (stored.get("static_params") or {}).items()}
            function = pkgutil.resolve_name(stored["compute_func"])
            return cls(
                **{
                    "dynamic_vars": {},
                    **stored,
                    "compute_func": function,
                    "static_params": constants,
                }
            )
        except (ImportError, AttributeError, KeyError, TypeError) as error:
            name = stored.get("compute_func")
            raise ComponentError(f"component {name}: {type(error).__name__}: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_moved": {}}


def _plain(value: Any) -> Any:
    if torch.is_tensor(value):
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _revive(value: Any) -> Any:
    if isinstance(value, Mapping) and "tensor" in value:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value.get("dtype", "float32")))
    return value
