"""Runs the exported policy in a plain MuJoCo loop, as a robot would: no Slipring, and no torch.

python examples/quadruped/deploy.py policy.onnx [EPISODES]
"""

import sys
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime


def episode(model, policy, random):
    """Its return, and the mean errors in speed and in turning."""
    data = mujoco.MjData(model)
    data.qpos[7:] = random.uniform(-0.1, 0.1, 8)
    command, action = random.uniform((-0.5, -1), (1, 1)), np.zeros(8)
    total, errors, turned = 0.0, [], np.zeros(9)
    for step in range(1, 201):
        readings = {
            "sensors_orientation": data.qpos[3:7],
            "sensors_gyro": data.qvel[3:6],
            "sensors_joint_pos": data.qpos[7:],
            "sensors_joint_vel": data.qvel[6:],
            "command": command,
            "action": action,
        }
        previous = action
        action = policy.run(None, {k: np.float32([v]) for k, v in readings.items()})[0][0]
        data.ctrl = action
        mujoco.mj_step(model, data, nstep=5)

        # The rest only keeps the score, to compare with `slipring eval`.
        mujoco.mju_quat2Mat(turned, data.qpos[3:7])
        nose, up = turned[[0, 3]] / np.hypot(*turned[[0, 3]]), turned[6:]
        speed = np.linalg.norm(data.qvel[:2] - command[0] * nose)
        turn = abs(data.qvel[5] - command[1])
        errors.append((speed, turn))
        total += 1 / (1 + (speed / 0.25) ** 2) / (1 + (turn / 0.5) ** 2)
        total -= min(0.03 * np.sum((action - previous) ** 2), 0.1) + min(up[:2] @ up[:2], 0.2)
        total -= min(0.3 * data.qvel[2] ** 2, 0.1) * (step > 5)
        if up[2] < 0.5 or data.qpos[2] < 0.05:
            break
    return total, *np.mean(errors, axis=0)


if __name__ == "__main__":
    model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("robot.xml")))
    policy, random = onnxruntime.InferenceSession(sys.argv[1]), np.random.default_rng(0)
    results = [episode(model, policy, random) for _ in range(int([*sys.argv, 96][2]))]
    print("return {:.2f}, off by {:.3f} m/s and {:.3f} rad/s".format(*np.mean(results, axis=0)))
