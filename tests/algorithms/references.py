"""Pieces of plain torch that the algorithms are checked against."""

import torch
from torch import nn

from slipring import TransitionBatch
from slipring.algorithms import make_algorithm
from slipring.configs import AlgoConfig
from slipring.data.layout import ObservationLayout, pack_columns
from slipring.policies.actions import ActionSpec, BoxPart

# The actor sees b; the critic sees b and then a.
LEAVES = pack_columns({("a",): ((2,), "float32"), ("b",): ((3,), "float32")})
LAYOUT = ObservationLayout(leaves=LEAVES, actor=(1,), critic=(1, 0))
BOX = ActionSpec(parts=(BoxPart(low=(-1, -1), high=(1, 1)),), shape=(2,), dtype="float32")


def start(layout=LAYOUT, actions=BOX, **keys):
    """An algorithm and its state, with gamma 0.9, tau 0.1 and a learning rate of 0.01."""
    torch.manual_seed(0)
    keys = {"learning_rate": 0.01, "gamma": 0.9, "tau": 0.1, "hidden_sizes": (16, 8)} | keys
    algorithm = make_algorithm(AlgoConfig(**keys), layout, actions)
    state = algorithm.initial_state(torch.Generator().manual_seed(0))
    return algorithm, state | {k: torch.tensor(v) for k, v in algorithm.hyperparameters().items()}


def random_batch(**fields):
    values = {
        "state": torch.randn(32, 5),
        "next_state": torch.randn(32, 5),
        "action": torch.rand(32, 2),
        "reward": torch.randn(32),
        "done": torch.rand(32) < 0.3,
        "truncated": torch.rand(32) < 0.3,
        "time_diff": torch.randint(1, 4, (32,)),
    }
    return TransitionBatch(**values | fields)


def as_module(state, name, twin=None, activation=nn.ReLU):
    def get(layer, part):
        return state[f"{name}.{layer}.{part}"][... if twin is None else twin]

    layers = []
    for layer in range(3):
        layers.append(nn.Linear(*get(layer, "weight").shape))
        layers[-1].load_state_dict(
            {"weight": get(layer, "weight").T, "bias": get(layer, "bias")[0]}
        )
        if f"{name}.{layer}.scale" in state:
            layers.append(nn.LayerNorm(layers[-1].out_features))
            layers[-1].load_state_dict(
                {"weight": get(layer, "scale")[0], "bias": get(layer, "shift")[0]}
            )
        layers.append(activation())
    return nn.Sequential(*layers[:-1])


def twins(state, name, count=2, **keys):
    return nn.ModuleList(as_module(state, name, twin, **keys) for twin in range(count))


def outputs(critics, observations, actions):
    inputs = torch.cat([observations[:, 2:], observations[:, :2], actions], 1)
    return torch.stack([critic(inputs) for critic in critics]).squeeze(-1)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def follow(target, module):
    for slow, fast in zip(target.parameters(), module.parameters(), strict=True):
        slow.data = 0.9 * slow.data + 0.1 * fast.data


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=5e-5, rtol=0)
