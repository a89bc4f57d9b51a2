"""What a job gives to an unpacking that it waits for: its CPUs, and all the time that it takes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import notices
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.store.layout import RUN

BOARD = "cpus"
# Its mtime is the monotonic time at which an unpacking on this node last made progress.
PROGRESS = f"{RUN}/progress"


def patiently(seconds: float, wanted: Callable[[], bool] | None = None) -> Deadline:
    """It runs out only once no unpacking has made progress for that long.

    Any will do, since the one that is waited for may itself wait for a slot, and each has its own limit.
    """
    return Deadline(seconds, wanted, _last_progress)


def _last_progress() -> float:
    with suppress(OSError):
        if (moment := os.stat(PROGRESS).st_mtime) <= time.monotonic():
            return moment
    return 0


def note_progress() -> None:
    with suppress(OSError):
        if not os.path.exists(PROGRESS):
            os.mknod(PROGRESS)
        os.utime(PROGRESS, (now := time.monotonic(), now))


def for_job(job: int) -> str:
    return f"job {job}"


@contextmanager
def lending(state: State, cpus: Collection[int], to: str, deadline: Deadline) -> Iterator[None]:
    """`to` is an image's key, or `for_job` for whatever is unpacked for that job."""
    with notices.Notice(state, BOARD, deadline) as notice:
        if cpus:
            notice.post(to=to, cpus=sorted(cpus))
        yield


def lent(state: State, *to: str) -> int:
    """A CPU counts once, however many of its job's steps wait."""
    loans = notices.posted(state, BOARD).values()
    return len({cpu for loan in loans if loan["to"] in to for cpu in loan["cpus"]})
