"""A real Ray cluster whose nodes are network namespaces on a bridge, with no route out.

Ray's defaults probe clouds' metadata addresses, so this refuses to start unless the caller is in
an empty network namespace, as `make cluster-test` arranges.
"""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.runs import ROOT, is_alive, wait_for

HEAD = "10.99.0.1"
ADDRESS = f"{HEAD}:6379"


def _run(command):
    subprocess.run(command.split(), check=True)


class Network:
    def __init__(self, stack):
        if [
            name
            for _, name in socket.if_nameindex()
            if name.startswith(("eth", "en", "wl", "veth"))
        ] or subprocess.check_output(["ip", "route", "show", "table", "all"]):
            raise RuntimeError("this is not an empty network namespace; use `make cluster-test`")
        self._stack, self._numbers, self._nodes = stack, itertools.count(2), {}
        self._home = Path(
            stack.enter_context(
                tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
            )
        )
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = os.environ | {
            "HOME": str(self._home),
            "PYTHONPATH": str(ROOT),
            "RAY_TMPDIR": str(self._home),
            "RAY_USAGE_STATS_ENABLED": "0",
            # These machines share their cores. At Ray's own 15, any other load starves the nodes.
            "RAY_worker_niceness": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        }
        _run("mount -t tmpfs none /run")
        for command in (
            "link set lo up",
            # Left to itself, a bridge changes its address as ports come and go.
            "link add hub address 02:00:00:00:00:01 type bridge",
            # This one stays down. A port on no bridge at all would still answer for the head.
            "link add void type bridge",
            f"addr add {HEAD}/24 dev hub",
            "link set hub up",
        ):
            _run(f"ip {command}")
        self._start(1, [], "--head", "--num-cpus=0", "--include-dashboard=false")

    def _start(self, number, inside, *options):
        """With its own processes, host name and /dev/shm, so that nothing is shared by accident."""
        log = self._home / f"host-{number}.log"
        script = f'mount -t tmpfs none /dev/shm && hostname host-{number} && exec "$@"'
        command = [*inside, "unshare", "--pid", "--mount-proc", "--uts", "--kill-child"]
        command += ["sh", "-c", script, "sh"] if inside else []
        ray = [Path(sys.executable).with_name("ray"), "start", "--block", *options]
        ray += [f"--node-ip-address=10.99.0.{number}", "--object-store-memory=100000000"]
        with log.open("w") as file:
            process = subprocess.Popen(
                [*(command if inside else []), *ray],
                env=self.env | {"PYTHONUNBUFFERED": "1"},
                stdout=file,
                stderr=file,
                cwd=self._home,
            )
        self._nodes[number] = process
        self._stack.callback(self.kill, number)
        wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()

    def add_node(self, cpus=1):
        """Returns its number; its host name is `host-{number}`."""
        number = next(self._numbers)
        for command in (
            f"netns add n{number}",
            f"link add v{number} type veth peer name eth0 netns n{number}",
            f"link set v{number} master hub up",
            f"-n {(name := f'n{number}')} addr add 10.99.0.{number}/24 dev eth0",
            f"-n {name} link set eth0 up",
            f"-n {name} link set lo up",
        ):
            _run(f"ip {command}")
        inside = ["nsenter", f"--net=/run/netns/{name}"]
        self._start(number, inside, f"--address={ADDRESS}", f"--num-cpus={cpus}")
        return number

    def kill(self, number):
        """The head is asked to stop. A node loses every process at once, as in a power cut."""
        process = self._nodes[number]
        (process.terminate if number == 1 else process.kill)()
        process.wait()

    def connect(self, number, connected):
        _run(f"ip link set v{number} master {'hub' if connected else 'void'}")

    def actor(self, number):
        """The process in which Ray runs Slipring on a node."""
        processes = psutil.Process(self._nodes[number].pid).children(recursive=True)
        [actor] = [p for p in processes if is_alive(p) and p.name().startswith("ray::Node")]
        return actor

    def bytes_moved(self):
        """From the nodes, and to them."""
        rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()]
        return tuple(sum(int(row[i]) for row in rows if row[0].startswith("v")) for i in (1, 9))


@contextlib.contextmanager
def cluster():
    with contextlib.ExitStack() as stack:
        yield Network(stack)
