"""The control plane: small msgpack records from the workers to the supervisor, over ZeroMQ."""

import tempfile
from collections.abc import Iterator

import zmq

from slipring.ipc.linux import Descriptor, pin_path, pinned_path
from slipring.ipc.records import Message, Record

MAX_RECORD_BYTES = 2**20


class Inbox:
    """The supervisor's socket. Its file is deleted once bound, and only `address` reaches it.

    So no other program can connect or take the name, a killed run leaves nothing behind, and a
    long TMPDIR cannot overflow the 107 characters of a socket path.
    """

    def __init__(self) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PULL)
        self._socket.maxmsgsize = MAX_RECORD_BYTES
        with tempfile.TemporaryDirectory(prefix="slipring-") as folder:
            self._folder = pin_path(folder)
            self._socket.bind(f"ipc://{pinned_path(self._folder)}/control")
            self.address = pin_path(f"{folder}/control")

    def receive(self) -> Iterator[Message]:
        """The records that have arrived. Does not wait."""
        while self._socket.poll(0):
            yield Message.unpack(self._socket.recv())

    def close(self) -> None:
        self._context.destroy(linger=0)
        self._folder.close()
        self.address.close()


class Outbox:
    """A worker's socket, for one thread. Calling it sends a record."""

    def __init__(self, address: Descriptor, name: str, epoch: int) -> None:
        self._sender = name, epoch
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PUSH)
        self._socket.connect(f"ipc://{pinned_path(address)}")

    def __call__(self, record: Record) -> None:
        self._socket.send(Message(*self._sender, record).pack())

    def close(self) -> None:
        self._context.destroy(linger=5000)
