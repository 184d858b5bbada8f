"""Fields of a task's context: a path on the class, and a value on an instance."""

import copy
import functools
from collections.abc import Callable
from typing import Any


class FieldPath:
    """A field of a task's context: its path on the class, and its value on an instance.

    `FieldPath()` is a value that the simulator sets, and `FieldPath(View)` one that holds an
    instance of a class with fields of its own. `@FieldPath.lazy` makes a method a field that is
    computed on first use in each step.
    """

    def __init__(self, view: type | None = None) -> None:
        self._view = view
        self._compute: Callable[[Any], Any] | None = None
        self.path = ""

    @classmethod
    def lazy(cls, compute: Callable[[Any], Any]) -> "FieldPath":
        field = cls()
        field._compute = compute
        return field

    def __set_name__(self, owner: type, name: str) -> None:
        self.path = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        # A value in the instance's own dictionary is found without coming here.
        if instance is None:
            return self
        if self._compute is None:
            raise AttributeError(f"{type(instance).__name__}.{self.path} is not set")
        value = vars(instance)[self.path] = self._compute(instance)
        return value

    def __getattr__(self, name: str) -> "FieldPath":
        if name.startswith("_"):
            raise AttributeError(name)
        if not isinstance(field := getattr(self._view, name, None), FieldPath):
            raise AttributeError(f"{self.path} has no field {name!r}")
        nested = copy.copy(field)
        nested.path = f"{self.path}.{name}"
        return nested

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"<FieldPath {self.path}>"


class Context:
    """An optional parent for a task's context, which takes its fields' values as keywords."""

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - _fields(type(self)).keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        vars(self).update(values)


def _find_fields(kind: type) -> dict[str, FieldPath]:
    return {n: f for n in dir(kind) if isinstance(f := getattr(kind, n, None), FieldPath)}


_fields: Callable[[type], dict[str, FieldPath]] = functools.cache(_find_fields)


def forget(context: Any) -> None:
    """Drop the values of lazy fields, in nested views too. A new step has begun."""
    values = vars(context)
    for name, field in _fields(type(context)).items():
        if field._compute:
            values.pop(name, None)
        elif field._view and values.get(name) is not None:
            forget(values[name])


def resolve(context: Any, path: str) -> Any:
    """The value at a dotted path of a context.

    Raises `AttributeError` for a field that is missing or not set.
    """
    for name in path.split("."):
        context = getattr(context, name)
    if context is None:
        raise AttributeError(f"{path} is None")
    return context
