"""Runs programs that write much, on a disk where idle entries may hold the room that they need."""

from __future__ import annotations

import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.linux import children, programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import Amount, lacking, space_at

# Returns once the current directory's disk has room again, or raises.
AskForRoom = Callable[[], None]
DISK_FULL = "No space left on device"
# Each follows the freeing of a twentieth of the disk at least.
ATTEMPTS = 20
WATCH_SECONDS = 3
GLANCE_MS = 10


class NoRoom(Failure):
    def __init__(self, what: str, missing: Amount | None = None) -> None:
        how_much = f": at least {missing} more would have to be free" if missing else ""
        super().__init__(
            f"{what} would fill the disk{how_much}", "use a smaller image, or free space on the data path"
        )


def require_room(what: str, wanted: Amount, directory: str | int = ".") -> None:
    if missing := lacking(space_at(directory), wanted):
        raise NoRoom(what, missing)


def run_writers(
    commands: Sequence[Sequence[str]],
    what: str,
    clear: Callable[[], None],
    ask_for_room: AskForRoom | None,
    deadline: Deadline,
    pass_fds: Sequence[int],
) -> None:
    """They are paused while room is made. If they were too quick for that, they start again after `clear`.

    Without `ask_for_room` the work is a job's own, and may use the last block, as enroot's would.
    """
    for _ in range(ATTEMPTS):
        ran = _side_by_side(commands, ask_for_room, deadline, pass_fds)
        # Before 4.5, unsquashfs exits 0 even then.
        full = DISK_FULL in ran.complaints
        if ran.status and not full:
            raise Failure(f"{commands[0][0]} failed: {ran.last_words}")
        if ask_for_room and lacking(space_at("."), Amount()):
            ask_for_room()
        if not full:
            return
        if not (ask_for_room or _room_comes(deadline.within(WATCH_SECONDS))):
            break
        clear()
    raise NoRoom(what)


def _side_by_side(
    commands: Sequence[Sequence[str]], ask_for_room: AskForRoom | None, deadline: Deadline, fds: Sequence[int]
) -> programs.Ran:
    """Until all have ended, or one has failed. It reports the mean of the percentages that they print."""
    with ExitStack() as held:
        running, percentages, complaints, pipes = {}, {}, b"", select.poll()
        for command in commands:
            process = held.enter_context(programs.start(command, subprocess.PIPE, fds))
            held.callback(process.kill)
            for pipe in filter(None, (process.stdout, process.stderr)):
                running[pipe.fileno()] = process, pipe is process.stderr
                pipes.register(pipe, select.POLLIN)
        while running:
            if deadline.is_over():
                raise TimedOut(f"{commands[0][0]} timed out")
            for fd, _ in pipes.poll(GLANCE_MS):
                (process, complains), chunk = running[fd], os.read(fd, 1 << 16)
                if not chunk:
                    pipes.unregister(fd)
                    del running[fd]
                    if complains and process.wait():
                        return programs.Ran(
                            status=process.returncode, output="", complaints=os.fsdecode(complaints)
                        )
                elif complains:
                    complaints = programs.both_ends(complaints + chunk)
                elif found := re.findall(rb"(\d+)%", chunk):
                    percentages[process.pid] = int(found[-1])
                    children.report(sum(percentages.values()) // len(commands))
            if ask_for_room and running and lacking(space_at("."), Amount()):
                for process, _ in running.values():
                    process.send_signal(signal.SIGSTOP)
                ask_for_room()
                for process, _ in running.values():
                    process.send_signal(signal.SIGCONT)
    return programs.Ran(status=0, output="", complaints=os.fsdecode(complaints))


def _room_comes(deadline: Deadline) -> bool:
    """A job cannot evict anything, but the node's disk watch does if it can."""
    while (short := lacking(space_at("."), Amount())) and not deadline.is_over():
        time.sleep(0.05)
    return not short
