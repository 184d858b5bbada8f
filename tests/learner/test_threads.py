import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from slipring.compiling.side_thread import SideThread
from slipring.learner.threads import Teams, ThreadTuner, UpdateThreads, team_choices


def run(tuner, free_cores, seconds):
    """Updates of 8 ms of work that stall when threads outnumber cores. Returns each one's time."""
    times = []
    while seconds > 0:
        cores = min(tuner.teams.threads, free_cores)
        times.append(0.008 / cores * (1 if tuner.teams.threads == cores else 3))
        tuner.observe(times[-1])
        seconds -= times[-1]
    return times


def test_threads_follow_the_free_cores_down_and_up_again():
    applied = []
    tuner = ThreadTuner(team_choices(8, split=0), applied.append)
    for free_cores in (8, 2, 1, 8):
        run(tuner, free_cores, 10)
        times = run(tuner, free_cores, 60)
        assert sum(times) / len(times) == pytest.approx(0.008 / free_cores, rel=0.03)
    assert {teams.threads for teams in applied} == {1, 2, 4, 8}


def test_two_teams_come_first_only_if_every_update_is_split():
    assert [team_choices(4, split=share)[0] for share in (0, 0.5, 1)] == [(1, 4), (1, 4), (2, 2)]


def test_one_thread_is_left_alone():
    applied = []
    run(ThreadTuner(team_choices(1, split=1), applied.append), 8, 10)
    assert applied == [Teams(1, 1)]


@pytest.mark.parametrize("best", team_choices(6, split=1))
def test_the_fastest_teams_are_found_and_kept(best):
    tuner, used = ThreadTuner(team_choices(6, split=1), lambda _: None), []
    for _ in range(20_000):
        used.append(tuner.teams)
        tuner.observe(0.002 * (1 + abs(used[-1].threads - best.threads) + (used[-1] != best)))
    assert used[-10_000:].count(best) > 9500


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_thread_that_works_alone_again_may_use_either_core():
    def cores_allowed():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        threads = UpdateThreads(side, pin=True)
        order = Teams(1, 2), Teams(1, 1), Teams(2, 1)
        return [threads.use(teams) or os.sched_getaffinity(0) for teams in order]

    threads, side = torch.get_num_threads(), SideThread()
    with ThreadPoolExecutor(1) as pool:
        allowed = pool.submit(cores_allowed).result()
    torch.set_num_threads(threads)
    side.prepare(lambda: allowed.append(os.sched_getaffinity(0)))
    assert [len(cores) for cores in allowed] == [1, 2, 1, 1] and allowed[2] != allowed[3]
