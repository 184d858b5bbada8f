"""Tasks written as small pure tensor functions."""

from slipring.mdp.combiners import combine_evaluations, combine_rewards, combine_terminations
from slipring.mdp.component import ComponentError, MdpComponent
from slipring.mdp.env import ComponentEnv, Simulator
from slipring.mdp.metadata import Metadata
from slipring.mdp.paths import Context, FieldPath
from slipring.mdp.stateful import (
    BaselineImprovement,
    CostReduction,
    NormalizedCostReduction,
    ObservationView,
    StatefulReward,
)

__all__ = [
    "BaselineImprovement",
    "ComponentEnv",
    "ComponentError",
    "Context",
    "CostReduction",
    "FieldPath",
    "MdpComponent",
    "Metadata",
    "NormalizedCostReduction",
    "ObservationView",
    "Simulator",
    "StatefulReward",
    "combine_evaluations",
    "combine_rewards",
    "combine_terminations",
]
