"""A simulator and components, joined into an ordinary vector environment."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from slipring.compiling.binding import argument_names, bind, flat_arguments
from slipring.compiling.compiler import Compiled, compile_calls
from slipring.compiling.verification import restoring, step_down, verify
from slipring.configs import ConfigError
from slipring.configs.tree import NEAR
from slipring.data.layout import ACTION_INFO_KEYS, PLAIN_KEY
from slipring.mdp.combiners import GRACE_STEPS
from slipring.mdp.component import ComponentError, MdpComponent
from slipring.mdp.graph import KINDS, Outputs, Rules, TaskGraph, as_terms
from slipring.mdp.metadata import KEYS
from slipring.mdp.paths import forget
from slipring.mdp.spaces import space_of
from slipring.mdp.stateful import ObservationView, StatefulReward

Components = Mapping[str, MdpComponent | Mapping[str, Any]]


class Simulator(Protocol):
    """The physics of a component task: N environments, and the context that describes them.

    It may also have `benchmark`, `[N]` integers that number the problems; `render`; `close`.
    """

    num_envs: int
    device: str
    # Of one environment.
    action_space: Any
    # Up to date after every call. Its fields keep their shapes, and are all set after a reset.
    context: Any

    def seed(self, seed: int) -> None: ...
    def reset(self, mask: Tensor) -> None: ...
    def step(self, actions: Tensor) -> None: ...


class ComponentEnv:
    """A vector environment made of a simulator and components.

    Takes and returns tensors on the simulator's device, and resets in the same step.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    takes_reset_mask = True

    def __init__(
        self,
        simulator: Simulator,
        *,
        observations: MdpComponent | Components,
        rewards: Mapping[str, MdpComponent | StatefulReward | Mapping[str, Any]],
        terminations: Components | None = None,
        evaluations: Components | None = None,
        infos: Components | None = None,
        views: Components | None = None,
        max_episode_steps: int | None = None,
        grace_steps: int = GRACE_STEPS,
        region_weights: Tensor | None = None,
    ) -> None:
        """`infos` go into `info`, as `cost` or `action_mask` do. `views` are further observations
        that only stateful rewards see, computed when one asks."""
        self.simulator, self.num_envs, self.device = simulator, simulator.num_envs, simulator.device
        self._plain = isinstance(observations, MdpComponent)
        named = (
            {PLAIN_KEY: observations} if isinstance(observations, MdpComponent) else observations
        )
        given = (named, infos, rewards, terminations, evaluations, views)
        self.terms = dict(zip((*KINDS, "view"), map(as_terms, given), strict=True))
        self._rules = Rules(max_episode_steps=max_episode_steps, grace_steps=grace_steps)
        self._steps = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        self._episodes = torch.zeros_like(self._steps)
        regions = torch.as_tensor(1.0 if region_weights is None else region_weights)
        self._regions = regions.float().to(self.device).contiguous()
        self._warn: Callable[[str], None] | None = None
        self._assemble()
        self.single_action_space = simulator.action_space
        self.single_observation_space = space_of(self.reset(seed=0)[0])

    def _assemble(self) -> None:
        self._graph = TaskGraph(self.terms, self._rules, self._steps.device)
        self._viewed = self.terms["observation"] | self.terms["view"]
        self._stateful = [t for t in self.terms["reward"].values() if isinstance(t, StatefulReward)]
        self._compiled: Compiled | None = None
        self._places: dict[str, tuple[str, str, str]] | None = None

    def override(self, changes: Mapping[str, Any]) -> None:
        """Set constants, by component. Where a name is used twice, put its kind before it."""
        places = {
            f"{kind}.{name}": (kind, name) for kind, own in self.terms.items() for name in own
        }
        kinds = self.terms.keys() - {name for _, name in places.values()}
        for label, values in changes.items():
            if label in kinds and isinstance(values, Mapping):
                for name, constants in values.items():
                    self._override(f"{label}.{name}", constants, places)
            else:
                self._override(label, values, places)
        self._assemble()
        self.single_observation_space = space_of(self.reset(seed=0)[0])

    def _override(self, label: str, values: Any, places: Mapping[str, tuple[str, str]]) -> None:
        key = f"env.components.{label}"
        found = [full for full, (_, name) in places.items() if label in (full, name)]
        if not found:
            names = [name for _, name in places.values()]
            near = difflib.get_close_matches(label, names, 1, NEAR)
            hint = f"the nearest is {near[0]}" if near else f"there are: {', '.join(names)}"
            raise ConfigError(key, f"no such component; {hint}")
        if len(found) > 1:
            raise ConfigError(key, f"names several components; write {' or '.join(found)}")
        if not isinstance(values, Mapping):
            raise ConfigError(key, "expected constants by name, such as `weight: 2`")
        kind, name = places[found[0]]
        try:
            if isinstance(term := self.terms[kind][name], StatefulReward):
                term.set_params(values)
            else:
                term = self.terms[kind][name] = term.with_params(values)
        except ComponentError as error:
            raise ConfigError(key, str(error)) from None
        if "weight" in values and term.metadata.multiplicative:
            raise ConfigError(key, "is multiplicative, so a weight would change nothing")

    def constants(self) -> dict[str, tuple[str, str, str]]:
        """The kind, component and parameter of all that `set_constant` takes, by dotted name."""
        if self._places is None:
            self._places, names = {}, [name for own in self.terms.values() for name in own]
            for kind, own in self.terms.items():
                for name, term in own.items():
                    for parameter in _variable(kind, term):
                        labels = [f"{kind}.{name}", *[name] * (names.count(name) == 1)]
                        place = kind, name, parameter
                        self._places |= {f"{label}.{parameter}": place for label in labels}
        return self._places

    def set_constant(self, label: str, value: Any) -> None:
        """Change a constant in mid-episode.

        A number that a function takes becomes a tensor, so only its first change compiles again.
        """
        kind, name, parameter = self.constants()[label]
        term, graph = self.terms[kind][name], self._graph
        if isinstance(term, StatefulReward):
            term.set_params({parameter: value})
        elif term.takes(parameter):
            if not torch.is_tensor(old := term.static_params[parameter]):
                old = torch.tensor(old, dtype=torch.float64)
                term = MdpComponent(
                    term.compute_func,
                    term.dynamic_vars,
                    term.static_params | {parameter: old},
                    term.compile,
                )
            term = self.terms[kind][name] = term.with_params({parameter: value})
        else:
            term = self.terms[kind][name] = term.with_params({parameter: value})
        if kind == "reward":
            graph.weights[list(self.terms[kind]).index(name)] = term.metadata.weight or 0.0
        if isinstance(term, MdpComponent) and term.takes(parameter):
            compiled = self._compiled
            self._assemble()
            if self._graph.tensors.keys() == graph.tensors.keys():
                self._compiled = compiled
            elif self._warn:
                self.compile(self._warn)

    def compile(self, warn: Callable[[str], None] = print) -> None:
        """Make all components one graph. If that fails or disagrees, they go on eagerly."""
        self._warn = warn
        # Copies, since two fields may be one tensor now and two after a step.
        function, inputs = bind(self._graph, self._arguments(None))
        inputs = [tensor.clone() for tensor in inputs]
        self._signature = [(tensor.shape, tensor.dtype) for tensor in inputs]
        named = {f"input {index}": tensor for index, tensor in enumerate(inputs)}
        try:
            with restoring(named):
                (compiled,) = compile_calls([(function, inputs)])
            verify(lambda: compiled([*inputs]), lambda: function(*inputs), named)
        except Exception as error:
            warn(step_down(error, "Compiling the task's components", "they run eagerly"))
        else:
            self._compiled = compiled

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Every environment, or those of `options["reset_mask"]`."""
        if seed is not None:
            self.simulator.seed(seed)
        everyone = torch.ones_like(self._steps, dtype=torch.bool)
        outputs = self._restart((options or {}).get("reset_mask", everyone))
        return self._observed(outputs), outputs.infos

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        self.simulator.step(actions)
        self._steps += 1
        shown = outputs = self._last = self._evaluate(self._look())
        info: dict[str, Any] = {
            "log": dict(zip(self._graph.logged, outputs.means.unbind(), strict=True))
        }
        info |= outputs.infos
        # On a GPU, asking whether any episode ended would cost more than resetting none.
        if not outputs.ended.is_cpu or outputs.ended.any():
            shown, action_info = (
                self._restart(outputs.ended),
                info.keys() & ACTION_INFO_KEYS.values(),
            )
            info["final_obs"] = self._observed(outputs)
            info["final_info"] = {key: info[key] for key in action_info}
            info |= {key: shown.infos[key] for key in action_info}
        return self._observed(shown), outputs.reward, outputs.terminated, outputs.truncated, info

    def last_step_info(self) -> dict[str, Any]:
        """The last step's `info`, logging each environment's terminations and evaluations."""
        rewards = len(self.terms["reward"])
        log = zip(self._graph.logged[rewards:], self._last.values[rewards:], strict=True)
        return self._last.infos | {"log": dict(log)}

    def _observed(self, outputs: Outputs) -> Any:
        return outputs.observations[PLAIN_KEY] if self._plain else outputs.observations

    def _look(self) -> ObservationView:
        forget(self.simulator.context)
        return ObservationView(self.simulator.context, self._viewed)

    def _restart(self, mask: Tensor) -> Outputs:
        self.simulator.reset(mask)
        self._steps.masked_fill_(mask, 0)
        view = self._look()
        # With no benchmarks, each episode is a problem of its own.
        self._episodes = self._episodes + mask
        for reward in self._stateful:
            benchmark = getattr(self.simulator, "benchmark", self._episodes)
            reward.reset(torch.as_tensor(benchmark, device=self.device), view, mask)
        return self._evaluate(None)

    def _arguments(self, view: ObservationView | None) -> Any:
        """The graph's. Without a `view` no step was taken, so stateful rewards are not asked."""
        context, graph, adopt = self.simulator.context, self._graph, self._adopt
        outside = {}
        for key, term in graph.outside.items():
            if isinstance(term, MdpComponent):
                outside[key] = adopt(term.compute(context))
            else:
                outside[key] = adopt((self._steps if view is None else term(view)).double())
        return {
            "steps": self._steps,
            "regions": self._regions,
            "weights": graph.weights,
            "fields": {path: adopt(c.read(context, path)) for path, c in graph.paths.items()},
            "tensors": graph.tensors,
            "outside": outside,
        }

    def _adopt(self, value: Any) -> Tensor:
        return torch.as_tensor(value, device=self.device).contiguous()

    def _evaluate(self, view: ObservationView | None) -> Outputs:
        arguments = self._arguments(view)
        if self._compiled is None:
            return self._graph.name(self._graph(**arguments))
        inputs = flat_arguments(arguments)
        # Compiled code would read them as they were, and beyond their ends.
        if (signature := [(tensor.shape, tensor.dtype) for tensor in inputs]) != self._signature:
            names = argument_names(arguments)
            name, old, new = next(
                t for t in zip(names, self._signature, signature, strict=True) if t[1] != t[2]
            )
            raise ComponentError(
                f"{name} changed from {old} to {new}; it must keep its shape and type"
            )
        return self._graph.name(self._compiled(inputs))

    def render(self) -> Any:
        return self.simulator.render() if hasattr(self.simulator, "render") else None

    def close(self) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()


def _variable(kind: str, term: MdpComponent | StatefulReward) -> list[str]:
    """The constants of a term that may change in a run: its weight, and its function's numbers."""
    weighted = ["weight"] * (kind == "reward" and not term.metadata.multiplicative)
    if isinstance(term, StatefulReward):
        return weighted
    return weighted + [
        name
        for name, value in term.static_params.items()
        if name not in KEYS and (torch.is_tensor(value) or type(value) in (int, float))
    ]
