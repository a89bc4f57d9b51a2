"""Lets one process import an image while others wait, on any number of nodes.

It does not trust flock(2) across nodes. A holder shows that it lives by a heartbeat; if a waiter gives up
on a live one, that one's work is gone from under it and it starts again, so no result is ever mixed.
"""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import Deadline, boot_id
from enroot_lifecycle.linux.removal import CLEAR_SECONDS, clear, delete, to_trash
from enroot_lifecycle.stack.enroot import PassingFault

SILENT_SECONDS = 90
NO_NEWS = "waiting"
# `make_directory` sets the umask for a moment, and the threads that fetch layers all share that.
_umask = threading.Lock()


class ImportLock:
    def __init__(self, path: str, mode: int) -> None:
        self.path, self._mode = path, mode
        self._mailbox = ""
        self._token = f"{boot_id()}.{os.urandom(6).hex()}"
        self.work = f"{path}/{self._token}"
        self._seen: tuple[str, int] | None = None
        self._silence = Deadline(SILENT_SECONDS)

    @contextmanager
    def waiting(self, patient: bool) -> Iterator[None]:
        """In the block, an outage that defeats the holder ends our wait too, or all would meet it in turn."""
        self._mailbox = self._mailboxes(patient) + self._token
        try:
            yield
        finally:
            files.remove(self._mailbox)

    def tell_waiters(self, fault: PassingFault, patient: bool) -> None:
        """A holder that has not retried speaks only for those who would not either."""
        directory, wanted = os.path.dirname(self.path), (self._mailboxes(False), self._mailboxes(patient))
        for path in (f"{directory}/{name}" for name in files.names_in(directory)):
            if path.startswith(wanted):
                with suppress(OSError):
                    os.symlink(f"{fault.message}\n{fault.hint}", news := f"{self.work}.news")
                    os.rename(news, path)

    def _mailboxes(self, patient: bool) -> str:
        directory, name = os.path.split(self.path)
        return f"{directory}/{files.TEMPORARY}{name}.{'patient' if patient else 'hasty'}."

    def try_to_take(self) -> bool:
        taken = self._take()
        try:
            news = os.readlink(self._mailbox)
        except FileNotFoundError:
            news = NO_NEWS
            if not taken:
                with suppress(OSError):
                    os.symlink(NO_NEWS, self._mailbox)
        if news == NO_NEWS:
            return taken
        if taken:
            self.unlock()
        raise PassingFault(*news.split("\n", 1))

    def _take(self) -> bool:
        if os.path.lexists(self.path) and not self._is_abandoned():
            return False
        # Made whole aside: a rename cannot replace a directory that holds anything, not even on NFS.
        aside = f"{self.path}.{self._token}"
        with _umask:
            files.make_directory(aside, self._mode)
            files.make_directory(f"{aside}/{self._token}", self._mode)
        self._alive = os.open(f"{aside}/{self._token}.alive", os.O_RDWR | os.O_CREAT, 0o600)
        os.fchmod(self._alive, self._mode & 0o666)
        # Lustre without its flock option has none; the heartbeat then does alone.
        with suppress(OSError):
            fcntl.flock(self._alive, fcntl.LOCK_EX)
        try:
            os.rename(aside, self.path)
            return True
        except OSError as error:
            os.close(self._alive)
            clear(aside)
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            return False

    def _is_abandoned(self) -> bool:
        """Clears the lock if so."""
        holder = next((name for name in files.names_in(self.path) if name.endswith(".alive")), None)
        try:
            # Opening makes NFS look again.
            with open(f"{self.path}/{holder}", "rb+") as alive:
                beat = str(holder), os.fstat(alive.fileno()).st_mtime_ns
                dead = beat[0].startswith(boot_id()) and _is_free(alive.fileno())
        except FileNotFoundError:
            beat, dead = ("", 0), False
        if beat != self._seen:
            self._seen, self._silence = beat, Deadline(SILENT_SECONDS)
        if not dead and self._silence.left():
            return False
        if holder is None or os.path.lexists(f"{self.path}/{holder}"):
            clear(self.path)
        return True

    def is_ours(self) -> bool:
        return os.path.lexists(f"{self.work}.alive")

    def beat(self) -> None:
        with suppress(OSError):
            os.utime(self._alive, (time.time(), time.time()))

    def unlock(self) -> None:
        # Out of the lock first, so that no waiter takes the holder for dead and clears a successor's.
        deadline, aside = Deadline(CLEAR_SECONDS), []
        with suppress(FileNotFoundError):
            aside = [to_trash(self.path, deadline)] if self.is_ours() else []
        # NFS cannot delete a directory that holds an open file.
        os.close(self._alive)
        delete(aside, deadline)


def _is_free(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
