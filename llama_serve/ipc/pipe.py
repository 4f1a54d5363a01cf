"""A socket between two processes that carries length-prefixed MessagePack messages."""

import select
import socket
import threading
from collections import deque
from typing import Any, Generic, TypeVar

import msgspec

from llama_serve.ipc.messages import IpcMessage

LENGTH_BYTES = 4  # before each message
READ_BYTES = 2**16

Incoming = TypeVar("Incoming")


class Pipe(Generic[Incoming]):
    """One end of a pipe. Any thread may send; only one may receive. Raises EOFError once closed.

    After each system call, a thread of the API server waits for the GIL behind hundreds of others.
    So each call sends or receives as many messages as it can.
    """

    def __init__(self, fd: int, incoming: Any) -> None:
        self._socket = socket.socket(fileno=fd)
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)
        self._unread = bytearray()
        self._unsent: deque[bytes] = deque()
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._send_lock = threading.Lock()

    def send(self, message: IpcMessage) -> None:
        """Send the message, or queue it for the thread that is already sending."""
        data = msgspec.msgpack.encode(message)
        self._unsent.append(len(data).to_bytes(LENGTH_BYTES) + data)
        while self._unsent and self._send_lock.acquire(blocking=False):
            try:
                frames = [self._unsent.popleft() for _ in range(len(self._unsent))]
                self._socket.sendall(b"".join(frames))
            except OSError as error:
                raise EOFError from error
            finally:
                self._send_lock.release()

    def receive(self) -> Incoming:
        return self._decoder.decode(self._read(int.from_bytes(self._read(LENGTH_BYTES))))

    def _read(self, size: int) -> bytearray:
        while len(self._unread) < size:
            try:
                data = self._socket.recv(READ_BYTES)
            except OSError as error:
                raise EOFError from error
            if not data:
                raise EOFError
            self._unread += data
        taken = self._unread[:size]
        del self._unread[:size]
        return taken

    def poll(self, timeout_s: float = 0) -> bool:
        return bool(self._unread or self._poller.poll(1000 * timeout_s))

    def close(self) -> None:
        self._socket.close()
