import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from slipring.learner.threads import CorePinning, ThreadTuner


def run(tuner, free_cores, seconds):
    """Updates of 8 ms of work that stall when threads outnumber cores. Returns each one's time."""
    times = []
    while seconds > 0:
        cores = min(tuner.threads, free_cores)
        times.append(0.008 / cores * (1 if tuner.threads == cores else 3))
        tuner.observe(times[-1])
        seconds -= times[-1]
    return times


def test_threads_follow_the_free_cores_down_and_up_again():
    applied = []
    tuner = ThreadTuner(8, applied.append)
    for free_cores in (8, 2, 1, 8):
        run(tuner, free_cores, 10)
        times = run(tuner, free_cores, 60)
        assert sum(times) / len(times) == pytest.approx(0.008 / free_cores, rel=0.03)
    assert set(applied) == {1, 2, 4, 8}


def test_one_thread_is_left_alone():
    applied = []
    run(ThreadTuner(1, applied.append), 8, 10)
    assert not applied


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_thread_that_works_alone_again_may_use_either_core():
    def cores_allowed():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        pinning = CorePinning(wanted=True)
        return [pinning.use(n) or len(os.sched_getaffinity(0)) for n in (2, 1, 2)]

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(1) as pool:
        allowed = pool.submit(cores_allowed).result()
    torch.set_num_threads(threads)
    assert allowed == [1, 2, 1]
