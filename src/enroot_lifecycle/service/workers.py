"""The service's child processes: whose they are, when they must end, and whether they get on."""

from __future__ import annotations

import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision.wire import WORKING, pack

# Longer than a worker waits for its caller, which is the only time that a sound one sleeps for long.
STALL_SECONDS = 40


@dataclass
class Task:
    """One piece of work, from the moment that it is accepted."""

    uid: int
    work: Callable[[], None]
    deadline: Deadline
    kind: str
    connection: socket.socket | None = None
    switches: int = -1  # how often its process had left a CPU at the last look
    moved: float = field(default_factory=time.monotonic)  # when it was last seen to get on


class Workers:
    """A caller takes silence for a dead service. On busy cores a worker may get no time to speak, so the
    service speaks for it: for as long as the kernel shows that it runs, or only waits for its turn to.
    """

    def __init__(self, fork: Callable[[Callable[[], None]], int]) -> None:
        self._fork = fork
        self.waiting: list[Task] = []
        self.running: dict[int, Task] = {}

    def tasks(self) -> list[Task]:
        return [*self.running.values(), *self.waiting]

    def start_one(self) -> None:
        """That of the user with the fewest at work, so that a burst of one's does not hold up another."""
        at_work = [task.uid for task in self.running.values()]
        uid = min({task.uid for task in self.waiting}, key=at_work.count)
        task = next(task for task in self.waiting if task.uid == uid)

        def work() -> None:
            for other in self.tasks():
                if other.connection and other is not task:
                    other.connection.close()
            task.work()

        self.waiting.remove(task)
        try:
            self.running[self._fork(work)] = task
        except OSError:
            _hang_up(task)
            raise

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                if task := self.running.pop(pid, None):
                    _hang_up(task)

    def look_after(self) -> list[Task]:
        """Send the signs of life, and end what is past its deadline. Returns what was ended."""
        for task in self.waiting:
            _send_heartbeat(task)
        ended = []
        for pid, task in self.running.items():
            if not task.deadline.left():
                os.kill(pid, signal.SIGKILL)
                # One that is stuck in the kernel stays, and goes on counting against its user.
                _hang_up(task)
                task.deadline = Deadline(float("inf"))
                ended.append(task)
            elif task.connection and _gets_on(pid, task):
                _send_heartbeat(task)
        return ended


def _hang_up(task: Task) -> None:
    if task.connection:
        with suppress(OSError):
            task.connection.shutdown(socket.SHUT_RDWR)
        task.connection.close()
    task.connection = None


def _gets_on(pid: int, task: Task) -> bool:
    try:
        with (process := psutil.Process(pid)).oneshot():
            status, switches = process.status(), sum(process.num_ctx_switches())
    except psutil.Error:
        return False
    if status == psutil.STATUS_RUNNING or switches != task.switches:
        task.switches, task.moved = switches, time.monotonic()
    stopped = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return not stopped and time.monotonic() - task.moved < STALL_SECONDS


def _send_heartbeat(task: Task) -> None:
    if not task.connection:
        return
    # A suspended job reads nothing, and the worker's answer must still fit.
    room = select.poll()
    room.register(task.connection, select.POLLOUT)
    if [events for _, events in room.poll(0)] == [select.POLLOUT]:
        with suppress(OSError):
            task.connection.send(pack(WORKING), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
