"""Functions of named tensors, as the functions of a flat list that compilers take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

# Takes tensors, may change them in place, and returns a tuple of new ones.
Function = Callable[..., tuple[Tensor, ...]]
# A function's arguments by keyword: each a tensor, or a dictionary of tensors.
Arguments = Mapping[str, Tensor | dict[Any, Tensor]]


def flat_arguments(arguments: Arguments) -> list[Tensor]:
    """Their tensors, in the order in which a bound function takes them."""
    return [
        tensor
        for value in arguments.values()
        for tensor in (value.values() if isinstance(value, dict) else (value,))
    ]


def argument_names(arguments: Arguments) -> list[Any]:
    """The key or else the keyword of each of `flat_arguments`."""
    return [
        name
        for keyword, value in arguments.items()
        for name in (value if isinstance(value, dict) else (keyword,))
    ]


def bind(function: Function, arguments: Arguments) -> tuple[Function, list[Tensor]]:
    """`function` as one of positional tensors, and those of `arguments` in its order."""
    keys = {k: list(value) if isinstance(value, dict) else None for k, value in arguments.items()}
    return _ByName(function, keys), flat_arguments(arguments)


@dataclass(frozen=True)
class _ByName:
    function: Function
    keys: dict[str, list[Any] | None]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        supply = iter(tensors)
        arguments = {
            keyword: next(supply) if keys is None else {key: next(supply) for key in keys}
            for keyword, keys in self.keys.items()
        }
        return self.function(**arguments)
