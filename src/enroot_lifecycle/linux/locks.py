"""Root's locks: byte ranges of one file, which need no space, leave nothing, and die with their holder."""

from __future__ import annotations

import fcntl
import os
import struct
import time

from enroot_lifecycle.errors import TimedOut
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.text import digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

FLOCK = "hhqqi4x"


def wait_for(attempt: Callable[[], object], deadline: Deadline, what: str) -> None:
    """Try until `attempt` stops raising BlockingIOError: the kernel has no lock with a time limit."""
    pause = 0.001
    while True:
        try:
            attempt()
            return
        except BlockingIOError:
            if deadline.is_over():
                raise TimedOut(f"timed out waiting for {what}") from None
            time.sleep(min(pause, deadline.left()))
            pause = min(pause * 2, 0.05)


def _range(name: str, shared: bool = False) -> bytes:
    # Releases that run side by side during an upgrade must agree on this.
    offset = int.from_bytes(name.encode(), "big") % (2**61 - 1)
    return struct.pack(FLOCK, fcntl.F_RDLCK if shared else fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)


def with_digest(name: str) -> str:
    """For a name with a user's text in it, which they could choose to fall on the byte of another's lock."""
    return f"{name} {digest(name, 16)}"


class Lock:
    """Any one of the names. It is taken when made, and unlocked at the end of its `with` block."""

    def __init__(
        self, file: str, names: Sequence[str], deadline: Deadline, what: str, shared: bool = False
    ) -> None:
        def take_one() -> None:
            for name in names:
                with suppress(BlockingIOError):
                    fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, _range(name, shared))
                    return
            raise BlockingIOError

        self.fd = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            wait_for(take_one, deadline, what)
        except BaseException:
            os.close(self.fd)
            raise

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)


def is_held(file: str, name: str) -> bool:
    try:
        with open(file, "rb") as opened:
            answer = fcntl.fcntl(opened, fcntl.F_OFD_GETLK, _range(name))
    except (FileNotFoundError, PermissionError):
        # Only root can open the file, and what a user's `status` cannot see, it does not act on.
        return False
    return bool(struct.unpack(FLOCK, answer)[0] != fcntl.F_UNLCK)
