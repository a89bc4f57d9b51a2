"""Runs a program that writes much, on a disk where idle entries may hold the room that it needs."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Sequence

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import Amount, lacking, space_at

# Returns once the current directory's disk has room again, or raises.
AskForRoom = Callable[[], None]
DISK_FULL = "No space left on device"
# Each follows the freeing of a twentieth of the disk at least.
ATTEMPTS = 20
WATCH_SECONDS = 3


class NoRoom(Failure):
    def __init__(self, what: str, missing: Amount | None = None) -> None:
        how_much = f": at least {missing} more would have to be free" if missing else ""
        super().__init__(
            f"{what} would fill the disk{how_much}", "use a smaller image, or free space on the data path"
        )


def require_room(what: str, wanted: Amount, directory: str | int = ".") -> None:
    if missing := lacking(space_at(directory), wanted):
        raise NoRoom(what, missing)


def run_writer(
    command: Sequence[str],
    what: str,
    clear: Callable[[], None],
    ask_for_room: AskForRoom | None,
    deadline: Deadline,
    on_output: Callable[[bytes], None],
    pass_fds: Sequence[int],
) -> None:
    """It is paused while room is made. If it was too quick for that, it starts again after `clear`.

    Without `ask_for_room` the work is a job's own, and may use the last block, as enroot's would.
    """
    pid = 0

    def started(process: int) -> None:
        nonlocal pid
        pid = process

    def keep_the_reserve(_: bytes) -> None:
        if ask_for_room and lacking(space_at("."), Amount()):
            os.kill(pid, signal.SIGSTOP)
            ask_for_room()
            os.kill(pid, signal.SIGCONT)

    for _ in range(ATTEMPTS):
        ran = programs.run(
            command, deadline, on_output, keep_the_reserve, pass_fds=pass_fds, check=False, on_start=started
        )
        # Before 4.5, unsquashfs exits 0 even then.
        full = DISK_FULL in ran.complaints
        if ran.status and not full:
            raise Failure(f"{command[0]} failed: {ran.last_words}")
        if ask_for_room and lacking(space_at("."), Amount()):
            ask_for_room()
        if not full:
            return
        if not (ask_for_room or _room_comes(deadline.within(WATCH_SECONDS))):
            break
        clear()
    raise NoRoom(what)


def _room_comes(deadline: Deadline) -> bool:
    """A job cannot evict anything, but the node's disk watch does if it can."""
    while (short := lacking(space_at("."), Amount())) and not deadline.is_over():
        time.sleep(0.05)
    return not short
