"""A stand-in for the syslog daemon that keeps what it is sent."""

import select
import socket
import threading
from contextlib import suppress
from pathlib import Path

LARGEST_MESSAGE = 1 << 18


class Syslog:
    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(path))
        self._socket.setblocking(False)
        self._path.chmod(0o666)
        self._messages: list[str] = []
        self._lock = threading.Lock()
        self._closed = False
        # The kernel may queue as few as ten datagrams before it blocks their senders.
        self._reader = threading.Thread(target=self._read_until_closed, daemon=True)
        self._reader.start()

    def lines(self) -> list[str]:
        """Every message sent before this call, each as it came: with its priority, time and tag."""
        self._drain()
        return list(self._messages)

    def close(self) -> None:
        if self._closed:
            return
        self._drain()
        self._closed = True
        self._socket.shutdown(socket.SHUT_RDWR)  # wakes the reader
        self._reader.join()
        self._socket.close()
        self._path.unlink(missing_ok=True)

    def _read_until_closed(self) -> None:
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        while not self._closed:
            readable.poll()
            self._drain()

    def _drain(self) -> None:
        with self._lock, suppress(BlockingIOError):
            while not self._closed:
                message = self._socket.recv(LARGEST_MESSAGE)
                self._messages.append(message.decode(errors="backslashreplace").rstrip("\0\n"))
