"""The errors that a bad config raises."""


class ConfigError(ValueError):
    """A config that cannot run. Reads as `source: key: cause`."""

    def __init__(self, key: str | None, cause: str) -> None:
        super().__init__(key, cause)
        self.key = key
        self.cause = cause
        self.source: str | None = None

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source, self.key, self.cause) if part)


class ConfigTypeError(ConfigError, TypeError):
    """A value of the wrong kind, such as text for a count."""
