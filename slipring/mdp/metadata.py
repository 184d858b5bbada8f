"""What a component's constants say to the combiners."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from slipring.configs import ConfigError, rules


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """The constants of a component that the combiners read."""

    # For rewards.
    weight: float | None = None
    multiplicative: bool = False
    zero_during_grace_period: bool = False
    use_region_weights: bool = False
    min_value: float | None = None
    max_value: float | None = None
    # For evaluations.
    threshold: float | None = None
    fail_above: bool = True

    @classmethod
    def parse(cls, constants: Mapping[str, Any]) -> Self:
        """From those of `constants` that are metadata. Raises `ValueError`, naming the key."""
        values = {}
        for field in dataclasses.fields(cls):
            if field.name in constants:
                value = constants[field.name]
                rule = rules.optional(rules.number()) if field.default is None else rules.flag
                try:
                    values[field.name] = rule(
                        field.name, getattr(value, "tolist", lambda v=value: v)()
                    )
                except ConfigError as error:
                    raise ValueError(f"{field.name}: {error.cause}") from None
        found = cls(**values)
        if (
            None not in (found.min_value, found.max_value)
            and values["min_value"] > values["max_value"]
        ):
            raise ValueError("min_value is above max_value")
        return found


KEYS = frozenset(field.name for field in dataclasses.fields(Metadata))
