"""The environment's parameters, as the launcher sets, stores and reports them."""

import json
import threading
from collections.abc import Mapping
from typing import Any

from slipring.configs import ConfigError
from slipring.configs.curriculum import plain_value, values_at
from slipring.envs.parameters import no_such_parameter
from slipring.envs.source import EnvSource
from slipring.health.files import FORMAT_VERSION, NotARunError, read_json
from slipring.ipc.parameter_board import ParameterBoard
from slipring.storage.run_directory import RunDirectory

FILE = "env_parameters.json"


class EnvParameters:
    """The values that `set_env` gave in any launch of a run, laid over its curriculum."""

    def __init__(
        self, source: EnvSource, board: ParameterBoard, run_dir: RunDirectory, steps: int
    ) -> None:
        """It fills the board for a run at so many `steps`, so it comes before any worker."""
        self._source, self._board, self._run_dir = source, board, run_dir
        self._lock, self._open = threading.Lock(), True
        try:
            self._given = (read_json(run_dir.path, FILE) or {"values": {}})["values"]
        except NotARunError as error:
            cause = f"{run_dir.in_words(str(error))}; delete it to go on without set_env's values"
            raise ConfigError("training.run_dir", cause) from None
        board.steps.array()[0] = steps
        board.publish(self._given)

    def set(self, values: Mapping[str, Any]) -> None:
        """For any thread. Raises `ConfigError`, and sets nothing, for a wrong name or value."""
        known = self._source.parameters
        for name in values:
            if known is not None and known.isdisjoint((name, name.partition(".")[0])):
                raise ConfigError("set_env", no_such_parameter(name))
        plain = {name: plain_value(name, value) for name, value in values.items()}
        with self._lock:
            if self._open and (given := self._given | plain) != self._given:
                try:
                    self._board.publish(given)
                except ValueError as error:
                    raise ConfigError("set_env", str(error)) from None
                self._given = given
                content = json.dumps({"format_version": FORMAT_VERSION, "values": given}, indent=1)
                self._run_dir.keep(FILE, content.encode())

    def metrics(self) -> dict[str, Any]:
        steps = int(self._board.steps.array()[0])
        values = values_at(self._source.config.curriculum, steps) | self._given
        return {f"curriculum/{name}": value for name, value in values.items()}

    def close(self) -> None:
        with self._lock:
            self._open = False
