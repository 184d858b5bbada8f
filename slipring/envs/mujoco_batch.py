"""MuJoCo's native batch stepper, as the part of a simulator that every robot shares."""

import mujoco
import numpy as np

try:
    from mujoco.batch import Batch
except ModuleNotFoundError as error:
    cause = f"the batch stepper needs MuJoCo 4.2 or later, and this is {mujoco.__version__}"
    raise ImportError(f"{cause}; upgrade it, or use env.backend: gymnasium") from error

_BLOW_UPS = [
    int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC")
]


class MujocoBatch:
    """N simulations of one MuJoCo model.

    `qpos` and `qvel` are `[N, ...]` arrays that the simulations read and write in place.
    """

    def __init__(self, model: mujoco.MjModel, num_envs: int, *, persistent: bool = False) -> None:
        # Collectors are the parallelism, so the batch keeps to one thread.
        self.batch = Batch(model, num_envs, nthread=1, persistent=persistent)
        self.qpos, self.qvel = self.batch.bind("qpos"), self.batch.bind("qvel")

    def place(self, rows: np.ndarray, qpos: np.ndarray, qvel: np.ndarray) -> None:
        """Start those simulations afresh, from these states."""
        self.batch.reset(rows, stage=int(mujoco.mjtStage.mjSTAGE_NONE))
        self.qpos[rows], self.qvel[rows] = qpos, qvel
        self.batch.forward(rows)

    def advance(self, controls: np.ndarray, substeps: int) -> None:
        self.batch.ctrl = controls
        self.batch.step(nstep=substeps)
        # MuJoCo answers a blow-up by resetting the simulation, which would pass for a transition.
        if (blown := self.batch.warning[:, _BLOW_UPS, 1].any(1)).any():
            self.qpos[blown] = self.qvel[blown] = np.nan
