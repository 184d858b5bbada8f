"""Public names that import on first use, so that collectors and `--help` never load torch."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any


def lazy_exports(package: str, names: Sequence[str], homes: Sequence[str]) -> Callable[[str], Any]:
    """A module `__getattr__` that looks for `names` in the modules `homes`, in order."""

    def find(name: str) -> Any:
        for home in homes if name in names else ():
            module = importlib.import_module(f"slipring.{home}")
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
