"""The test's end of the tripwire: stop a real run at a known point, then let it go on or kill it."""

import ctypes
import multiprocessing
import os
import select
import signal
import socket
from contextlib import suppress

import psutil

from harness import tripwire

SYS_PIDFD_OPEN = 434


class Traced:
    def __init__(self, address, arguments, environment=None):
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(str(address))
        self.server.listen()
        address.chmod(0o666)
        self.waiting = None
        self.process = multiprocessing.get_context("fork").Process(
            target=tripwire.run, args=(str(address), list(map(str, arguments)), environment)
        )
        self.process.start()
        self.exited = _pidfd(self.process.pid)

    def step(self):
        """Let the waiting step happen. Returns the next one, or None at the end."""
        if self.waiting:
            self.waiting.close()
        ready = select.select([self.server, self.exited], [], [], 60)[0]
        assert ready, "the run neither went on nor ended"
        if self.server not in ready:
            self.waiting = None
            return None
        self.waiting = self.server.accept()[0]
        with self.waiting.makefile() as lines:
            return lines.readline()

    def run_to(self, *words):
        """Stop just before the first step whose description holds all the words."""
        while (step := self.step()) is not None:
            if all(word in step for word in words):
                return self
        raise AssertionError(f"the run ended without a step like {words}")

    def finish(self):
        while self.step() is not None:
            pass
        self.close()

    def kill(self):
        """As Slurm does on a time-out: the whole process group."""
        family = (head := psutil.Process(self.process.pid)).children(recursive=True)
        # The step that waits may be another process's than the one that was last let go.
        while any(map(_is_at_work, (head, *family))):
            os.sched_yield()
        deaths = [fd for child in family if (fd := _pidfd(child.pid))]
        os.killpg(self.process.pid, signal.SIGKILL)
        for fd in deaths:
            select.select([fd], [], [], 10)
            os.close(fd)
        self.close()

    def close(self):
        self.process.join()
        for opened in filter(None, (self.waiting, self.server)):
            opened.close()
        os.close(self.exited)


def _is_at_work(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False


def _pidfd(pid):
    """None if it is gone. A Python that was built for an old glibc lacks os.pidfd_open."""
    fd = ctypes.CDLL(None).syscall(SYS_PIDFD_OPEN, pid, 0)
    return fd if fd >= 0 else None
