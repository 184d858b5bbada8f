import pytest

from slipring.learner.threads import ThreadTuner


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
