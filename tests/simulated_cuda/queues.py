"""Streams, events, graphs and generators of a simulated GPU.

A kernel is a closure in its stream's queue. It runs when the host waits for it, or sooner at
random, so every run takes one of the orders that CUDA allows. What a killed process had queued
never runs.
"""

import contextlib
import random
import threading
import time
from collections import deque
from functools import partial

import torch

_Generator = torch.Generator


class _Thread(threading.local):
    stream = None
    capturing = None


thread = _Thread()


@contextlib.contextmanager
def on_the_host():
    """Tensors are what they really are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Gpu:
    """What one process sees of the device. `current` is the one in use."""

    current = None

    def __init__(self, seed, first_use):
        self.random, self.lock, self.first_use = random.Random(seed), threading.RLock(), first_use
        self.streams = []
        # Pools that the allocator still takes for being captured into.
        self.open_pools = set()
        Gpu.current = self
        self.default_stream, self.generator = Stream(), Generator("cuda")

    def use(self):
        if self.first_use:
            self.first_use()
            self.first_use = None

    def drift(self):
        """Let each stream get on, or not. It stays lazy or eager for a while."""
        for stream in self.streams:
            if stream.queue:
                if self.random.random() < 0.02:
                    stream.haste = self.random.choice([0, 0, 0.2, 1])
                if self.random.random() < stream.haste:
                    for _ in range(self.random.randint(1, len(stream.queue))):
                        stream.advance()

    def finish(self, stream, position):
        forbid_in_capture("waiting for the device")
        if stream.done < position and self.random.random() < 0.1:
            # So that another process can get ahead of this one's queue.
            time.sleep(0.001)
        with self.lock:
            self.drift()
            while stream.done < position:
                if not stream.advance():
                    self.finish(*stream.queue[0])

    def synchronize(self, device=None):
        self.use()
        for stream in self.random.sample(self.streams, len(self.streams)):
            stream.synchronize()


def forbid_in_capture(what):
    if thread.capturing:
        thread.capturing.invalid = True
        raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")


class Stream:
    def __init__(self, device=None, priority=0):
        self.gpu, self.priority, self.haste = Gpu.current, priority, 0
        # Kernels, and the (stream, position) of each event that it waits for.
        self.queue, self.issued, self.done = deque(), 0, 0
        self.gpu.streams.append(self)

    def put(self, item):
        with self.gpu.lock:
            self.queue.append(item)
            self.issued += 1

    def launch(self, kernel, generator=None):
        """A kernel that draws random numbers takes its seed from `generator` as it is queued."""
        self.gpu.use()
        if graph := thread.capturing:
            assert self is graph.stream, "a kernel went to a stream that is not being captured"
            if generator not in (None, self.gpu.generator):
                raise RuntimeError("this generator is not registered with the graph")
            graph.kernels.append((kernel, generator))
            return
        with self.gpu.lock:
            self.put(partial(_seeded, kernel, generator.next_seed()) if generator else kernel)
            self.gpu.drift()

    def advance(self):
        """Run the next kernel. False if it has to wait for another stream."""
        if not self.queue or (isinstance(item := self.queue[0], tuple) and item[0].done < item[1]):
            return False
        self.queue.popleft()
        self.done += 1
        if callable(item):
            with on_the_host(), torch.inference_mode():
                item()
        return True

    def record_event(self):
        return Event(self)

    def wait_stream(self, other):
        self.put((other, other.issued))

    def synchronize(self):
        self.gpu.finish(self, self.issued)


def _seeded(kernel, seed):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        kernel()


def current_stream(device=None):
    return thread.stream or Gpu.current.default_stream


@contextlib.contextmanager
def use_stream(stream):
    before, thread.stream = thread.stream, stream
    try:
        yield
    finally:
        thread.stream = before


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.issued

    def query(self):
        with self.stream.gpu.lock:
            self.stream.gpu.drift()
            return self.stream.done >= self.position

    def synchronize(self):
        self.stream.gpu.finish(self.stream, self.position)

    def __reduce__(self):
        raise RuntimeError("an event never completes for others if its recorder is killed")


class Graph:
    """Keeps kernels with their arguments as they were, and none of the Python that chose them."""

    def __init__(self):
        self.kernels, self.invalid, self.stream = [], False, None

    def capture_begin(self, pool, capture_error_mode):
        self.stream, self.pool = current_stream(), pool
        gpu = self.stream.gpu
        assert self.stream is not gpu.default_stream
        gpu.open_pools.add(pool)
        thread.capturing, gpu.generator.capturing = self, True

    def capture_end(self):
        thread.capturing, gpu = None, self.stream.gpu
        if self.invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error in capture")
        gpu.open_pools.remove(self.pool)
        gpu.generator.capturing = False

    def replay(self):
        stream = current_stream()
        for kernel, generator in self.kernels:
            stream.put(partial(_seeded, kernel, generator.next_seed()) if generator else kernel)
        stream.launch(lambda: None)

    def __del__(self):
        if thread.capturing:
            thread.capturing.invalid = True


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)


class Generator(_Generator, metaclass=type("Meta", (_AnyGenerator, type(_Generator)), {})):
    """As on a GPU, its state moves on when a kernel is queued, and not when that runs."""

    capturing = False

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if str(device).startswith("cuda") else _Generator(device)

    def __init__(self, device):
        pass

    def next_seed(self):
        if self.capturing:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        with on_the_host():
            return int(torch.randint(2**31, (), generator=self))

    def clone_state(self):
        return self.get_state()

    def graphsafe_set_state(self, state):
        self.set_state(state)
        self.capturing = False
