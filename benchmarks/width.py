"""Settings that nothing was tuned to, beside SBX, which is the fastest peer where it runs."""

from benchmarks.whole_run import Workload, main, settings


def drift(envs, updates, steps, *more, size=17, parts=0, systems=("sbx",)):
    task = [
        "env.id=null",
        "env.factory=benchmarks.tasks:Drift",
        f"env.kwargs={{size: {size}, parts: {parts}}}",
    ]
    return Workload(
        "halfcheetah", settings(envs, updates, steps, *task, *more), "steps_per_second", systems
    )


_SMALL = ["algo.hidden_sizes=[64,64]", "algo.batch_size=64"]
WORKLOADS = {
    "1 env": drift(1, 1, 500),
    "4096 envs": drift(4096, 4, 40 * 4096, "algo.learning_starts=4096"),
    "n_step 3, 10M rows": drift(
        16, 4, 2000, "algo.n_step=3", "algo.replay_capacity=1e7", systems=("slipring.launch", "sbx")
    ),
    "400 values in a dict": drift(16, 4, 1200, "algo.replay_capacity=1e5", size=400, parts=4),
    "3 values, 64x64, batch 64": drift(8, 4, 8000, *_SMALL, size=3),
    "1024x1024": drift(16, 4, 240, "algo.hidden_sizes=[1024,1024]"),
    "batch 8192": drift(16, 2, 240, "algo.batch_size=8192"),
}

if __name__ == "__main__":
    main("width", WORKLOADS, __doc__)
