from slipring.learner.threads import ThreadTuner


def run(tuner, free_cores, seconds):
    """Updates of 8 ms of work that stall when threads outnumber cores. Returns each one's count."""
    counts = []
    while seconds > 0:
        cores = min(tuner.threads, free_cores)
        took = 0.008 / cores * (1 if tuner.threads == cores else 3)
        counts.append(tuner.threads)
        tuner.observe(took, took * cores)
        seconds -= took
    return counts


def test_threads_follow_the_free_cores_down_and_up_again():
    applied = []
    tuner = ThreadTuner(8, applied.append)
    assert set(run(tuner, 8, 60)) == {8} and not applied
    for free_cores in (2, 1, 8):
        run(tuner, free_cores, 20)
        counts = run(tuner, free_cores, 60)
        assert counts.count(free_cores) > 0.95 * len(counts)
    assert applied[-1] == 8
