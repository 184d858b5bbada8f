"""What each kind of config value may be. A rule returns the clean value or names the fault.

OmegaConf's own conversions are too loose and too strict at once: they read `2` as true and
accept `nan`, yet refuse `1e6` for a count. Pydantic reads `true` as a count of 1, or in strict mode
refuses `1e6`, and gives one message for each side of `auto` or a number. So each rule would still
need its function, and each collector would import a library for 0.2 s.
"""

import contextlib
import math
import re
import reprlib
from collections.abc import Callable
from typing import Any

from slipring.configs.errors import ConfigError, ConfigTypeError
from slipring.configs.objects import Factory, name_of

Rule = Callable[[str, Any], Any]

# Counts are kept in int64 and pass through float64.
LARGEST_COUNT = 2**53


def _refuse(key: str, value: Any, expected: str, *, right_type: bool) -> ConfigError:
    shown = "null" if value is None else reprlib.repr(value)
    error = ConfigError if right_type else ConfigTypeError
    return error(key, f"expected {expected}, got {shown}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _unquoted(value: Any) -> Any:
    """The number that text spells, as quotes and `${oc.env:NAME}` give it; else `value`."""
    for parse in (int, float) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return parse(value)
    return value


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _is_null(value: Any) -> bool:
    return value is None or _word(value) in ("null", "none")


def count(least: int = 1, most: int = LARGEST_COUNT, *, allow_text: bool = True) -> Rule:
    """The rule for a whole number from `least` to `most`."""
    highest = "2**53" if most == LARGEST_COUNT else f"{most:,}"
    expected = f"a whole number from {least} to {highest}"

    def check(key: str, value: Any) -> int:
        value = _unquoted(value) if allow_text else value
        whole = _is_number(value) and (isinstance(value, int) or value.is_integer())
        if not whole or not least <= value <= most:
            raise _refuse(key, value, expected, right_type=whole)
        return int(value)

    return check


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Rule:
    """A finite number in [low, high], or in (low, high] when `above`."""
    expected = "a finite number"
    if low > -math.inf:
        expected += f" {'above' if above else 'of at least'} {low:g}"
    if high < math.inf:
        expected += f" and at most {high:g}"

    def check(key: str, value: Any) -> float:
        value = _unquoted(value)
        fits = _is_number(value) and abs(value) < 1e38 and low <= value <= high
        if not fits or (above and value == low):
            raise _refuse(key, value, expected, right_type=_is_number(value))
        return float(value)

    return check


def flag(key: str, value: Any) -> bool:
    if _word(value) in ("true", "false"):
        return bool(_word(value) == "true")
    if not isinstance(value, bool):
        raise _refuse(key, value, "true or false", right_type=False)
    return value


def text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _refuse(key, value, "text (put it in quotes)", right_type=False)
    if not value.strip() or not value.strip().isprintable():
        raise _refuse(key, value, "one line of text", right_type=True)
    return value.strip()


def factory(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _refuse(key, value, "module:function, or from Python a callable", right_type=False)
    return value if isinstance(value, Factory) else text(key, value)


def wrappers(key: str, value: Any) -> list[dict[str, dict[str, Any]]]:
    """The rule for a list of wrappers. Each becomes a mapping of its name to its keywords."""
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    found = []
    for item in items:
        entries = list(item.items()) if isinstance(item, dict) else [(item, None)]
        if len(entries) != 1:
            expected = "module:Class, or that with its keywords indented under it"
            raise _refuse(key, item, expected, right_type=True)
        ((name, keywords),) = entries
        name = factory(key, name_of(name) if callable(name) else name)
        found.append({name: mapping(key, keywords)})
    return found


def choice(*words: str, or_import: bool = False) -> Rule:
    """One of `words`, or with `or_import` a "module:Class"."""

    def check(key: str, value: Any) -> str:
        if or_import and isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", value.strip()):
            return value.strip()
        if _word(value) not in words:
            expected = f"one of {', '.join(words)}{', module:Class' * or_import}"
            raise _refuse(key, value, expected, right_type=isinstance(value, str))
        return str(_word(value))

    return check


def device(key: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", _word(value)):
        raise _refuse(key, value, "cpu, cuda or cuda:N", right_type=isinstance(value, str))
    return str(_word(value))


def cluster_address(key: str, value: Any) -> str:
    """The rule for `host:port` or `auto`.

    Other forms that Ray takes would start a cluster, or go through a proxy.
    """
    if not isinstance(value, str) or not re.fullmatch(r"auto|[\w.-]+:[0-9]{1,5}", _word(value)):
        raise _refuse(key, value, "host:port or auto", right_type=isinstance(value, str))
    return str(_word(value))


def mapping(key: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
        raise _refuse(key, value, "a mapping of names to values", right_type=False)
    return value


def several(rule: Rule, most: int) -> Rule:
    """A list of values that pass `rule`. A lone value is a list of one."""

    def check(key: str, value: Any) -> tuple[Any, ...]:
        values = value if isinstance(value, list | tuple) else [value]
        if not 1 <= len(values) <= most:
            raise _refuse(key, value, f"a list of 1 to {most} values", right_type=True)
        return tuple(rule(key, item) for item in values)

    return check


def pair(rule: Rule) -> Rule:
    """The rule for a list of two values."""

    def check(key: str, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise _refuse(key, value, "a list of two values", right_type=True)
        return tuple(rule(key, item) for item in value)

    return check


def span(rule: Rule) -> Rule:
    """`[low, high]`. A lone value is both."""

    def check(key: str, value: Any) -> tuple[Any, ...]:
        low, high = pair(rule)(key, value if isinstance(value, list | tuple) else [value] * 2)
        if low > high:
            raise _refuse(key, value, "[low, high]", right_type=True)
        return low, high

    return check


def optional(rule: Rule) -> Rule:
    return lambda key, value: None if _is_null(value) else rule(key, value)


def auto_or(rule: Rule) -> Rule:
    """`auto`, which null also means, or a value that passes `rule`."""

    def check(key: str, value: Any) -> Any:
        if _is_null(value) or _word(value) == "auto":
            return "auto"
        try:
            return rule(key, value)
        except ConfigError as error:
            raise type(error)(key, error.cause.replace("expected", "expected auto or", 1)) from None

    return check
