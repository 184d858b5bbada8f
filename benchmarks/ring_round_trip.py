"""A request and its answer between two processes: the inference ring beside `mp.Queue`."""

import multiprocessing
import statistics
import time

import numpy as np

from benchmarks.report import parser, report
from slipring.ipc.arena import Arena
from slipring.ipc.inference_ring import InferenceRings, RequestReader, RequestWriter
from slipring.ipc.linux import Doorbell

OBSERVATION, ACTION = 17, 6
SPAWN = multiprocessing.get_context("spawn")


def serve_ring(rings, server, client):
    slots = RequestReader(rings, [client] * len(rings.rows))
    while True:
        if pending := slots.pending():
            slots.answer(pending, slots.requests(pending).view(np.float32)[:, :ACTION], 0)
        else:
            server.wait(1)


def serve_queue(requests, answers):
    while True:
        answers.put(requests.get()[:, :ACTION])


def measure(server, round_trip, trips):
    server.start()
    try:
        round_trip()
        times = []
        for _ in range(trips):
            began = time.perf_counter()
            round_trip()
            times.append((time.perf_counter() - began) * 1e6)
    finally:
        server.kill()
        server.join()
    return {"median us": statistics.median(times), "p99 us": statistics.quantiles(times, n=100)[-1]}


def over_ring(observations, idle, trips):
    rings = InferenceRings(
        *[Arena()] * 2, [[len(observations)]] * (1 + idle), 4 * OBSERVATION, ACTION
    )
    server, client = Doorbell(), Doorbell()
    slot = RequestWriter(rings, 0, server)

    def round_trip():
        slot.request[:] = observations.view(np.uint8)
        slot.ask()
        while slot.answer() is None:
            client.wait(1)
        return slot.answers.copy()

    return measure(
        SPAWN.Process(target=serve_ring, args=(rings, server, client)), round_trip, trips
    )


def over_queue(observations, trips):
    requests, answers = SPAWN.Queue(), SPAWN.Queue()

    def round_trip():
        requests.put(observations)
        return answers.get()

    return measure(SPAWN.Process(target=serve_queue, args=(requests, answers)), round_trip, trips)


def main():
    options = parser("ring_round_trip", __doc__)
    options.add_argument("--trips", type=int, default=10_000)
    arguments, rows = options.parse_args(), []
    for count in (1, 64, 4096):
        observations = np.ones((count, OBSERVATION), np.float32)
        for transport, figures in {
            "ring": over_ring(observations, 0, arguments.trips),
            "ring, 127 idle collectors": over_ring(observations, 127, arguments.trips),
            "mp.Queue": over_queue(observations, arguments.trips),
        }.items():
            rows.append({"observations": count, "transport": transport, **figures})
    report(rows, arguments.out)


if __name__ == "__main__":
    main()
