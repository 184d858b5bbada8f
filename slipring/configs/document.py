"""YAML text to plain values, within limits that keep a hostile file cheap to refuse."""

import re
from pathlib import Path
from typing import Any

import yaml

from slipring.configs.errors import ConfigError

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
# Counted after aliases are expanded.
MAX_VALUES = 10_000

_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_REPLACED = (_INT, _FLOAT, "tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value")


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them: `3e-4` is one, `010` is ten, and `12:30` is text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_DIGITS = "[0-9][0-9_]{0,99}"
_DECIMAL = rf"({_DIGITS}\.?[0-9_]{{0,99}}|\.{_DIGITS})([eE][-+]?[0-9]+)?"
_Loader.add_implicit_resolver(_INT, re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _FLOAT,
    re.compile(rf"([-+]?({_DECIMAL}|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$"),
    list("-+0123456789."),
)
_Loader.add_constructor(_INT, lambda _, node: int(node.value.replace("_", "")))


def read_document(path: Path) -> Any:
    """The plain values of a UTF-8 YAML file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(None, f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(None, f"is larger than the limit of {MAX_BYTES // 1024} KiB")
    try:
        return parse_document(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        cause = f"is not UTF-8 text (at byte {error.start}); save it as UTF-8"
        raise ConfigError(None, cause) from None


def parse_document(text: str, key: str | None = None) -> Any:
    """The value of `text`. `key` is where it stands in the config, when it is not the whole."""
    try:
        _check_nesting(text, key)
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, key)
        return loader.construct_document(root)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        raise ConfigError(key, _describe(error, text)) from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        # The last three come from PyYAML's constructors, on an explicit tag that does not fit.
        raise ConfigError(key, f"is not valid YAML: {str(error).splitlines()[0]}") from None


def too_deep(key: str | None) -> ConfigError:
    """The error for a value beyond `MAX_DEPTH`."""
    return ConfigError(key, f"is nested deeper than the limit of {MAX_DEPTH} levels")


def _check_nesting(text: str, key: str | None) -> None:
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise too_deep(key)


def _check_nodes(root: yaml.Node, key: str | None) -> None:
    """Refuse repeated keys, and aliases that expand past the limits."""
    pending = [(root, key, 0)]
    for seen, (node, path, depth) in enumerate(pending):
        if seen > MAX_VALUES or len(pending) > MAX_VALUES:
            raise ConfigError(key, f"holds more than the limit of {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise too_deep(key)
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, path, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for name, value in node.value:
                line = name.start_mark.line + 1
                if not isinstance(name, yaml.ScalarNode):
                    raise ConfigError(path, f"line {line}: a key must be plain text")
                inner = f"{path}.{name.value}" if path else name.value
                if inner in lines:
                    raise ConfigError(inner, f"duplicate key, on lines {lines[inner]} and {line}")
                lines[inner] = line
                pending.append((value, inner, depth + 1))


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    line = "".join(text.splitlines()[number : number + 1])
    problem = " ".join(part for part in (error.context, error.problem) if part)
    if "'\\t'" in problem:
        problem = "a tab is not allowed here; use spaces"
    elif "\xa0" in text:
        number = text[: text.index("\xa0")].count("\n")
        line, problem = text.split("\n")[number], "a no-break space is not a space; retype it"
    return f"line {number + 1} ({line.strip()[:80]!r}): {problem}"
