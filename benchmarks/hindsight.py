"""Hindsight replay on FetchReach beside Stable-Baselines3's, at the same settings.

The method is that of `benchmarks.whole_run`. It needs gymnasium-robotics, and so MuJoCo 3.3.
"""

from benchmarks import whole_run
from benchmarks.whole_run import Workload, settings

_PLAIN = ["algo.normalize_observations=false", "algo.initial_temperature=1"]
WORKLOADS = {
    "fetch-reach": Workload(
        "fetch-reach", settings(8, 8, 1600, *_PLAIN), "updates_per_second", ("sbx", "sb3")
    )
}

if __name__ == "__main__":
    whole_run.main("hindsight", WORKLOADS, __doc__)
