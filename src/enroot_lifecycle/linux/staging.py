"""A directory for work in progress. Its flock says that its maker lives; without one it is a leftover."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.locks import wait_for
from enroot_lifecycle.linux.paths import NO_FOLLOW


@contextmanager
def held(path: str, deadline: Deadline, what: str = "its maker", make: bool = True) -> Iterator[None]:
    """Have the directory alone, with whatever a killed holder left in it. TimedOut if another keeps it."""
    while True:
        with suppress(FileExistsError):
            if make:
                os.mkdir(path, 0o700)
        try:
            lock = os.open(path, os.O_RDONLY | NO_FOLLOW)
        except FileNotFoundError:
            if make:
                continue
            raise
        try:
            if os.fstat(lock).st_uid != os.getuid():
                raise Failure(f"{path} belongs to another user", "choose another name")
            wait_for(partial(fcntl.flock, lock, fcntl.LOCK_EX | fcntl.LOCK_NB), deadline, what)
            # Whoever held it may have removed it meanwhile.
            if _is_at(lock, path):
                yield
                return
        finally:
            os.close(lock)


def is_held(directory: int) -> bool:
    try:
        fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _is_at(directory: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(directory), os.lstat(path))
    except FileNotFoundError:
        return False
