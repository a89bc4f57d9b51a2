"""Time that no clock step can move."""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# The longest that a wait may go without a look at its deadline.
GLANCE_SECONDS = 0.2


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().decode().strip().replace("-", "")


def uptime_us() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000


class Deadline:
    def __init__(self, seconds: float, wanted: Callable[[], bool] | None = None) -> None:
        """The time is also up once `wanted` says no. Only this process asks it, and not its children."""
        self.end = time.monotonic() + seconds
        self.wanted, self._asker, self._next_question = wanted, os.getpid(), 0.0

    def left(self) -> float:
        if self.wanted and self._asker == os.getpid() and time.monotonic() >= self._next_question:
            self._next_question = time.monotonic() + GLANCE_SECONDS
            if not self.wanted():
                self.end = 0
        return max(0.0, self.end - time.monotonic())

    def within(self, seconds: float) -> Deadline:
        return Deadline(min(seconds, self.left()), self.wanted if self._asker == os.getpid() else None)

    def or_while(self, wanted: Callable[[], bool]) -> Deadline:
        """For work that somebody else may want, too."""
        ours = self.wanted
        return Deadline(self.left(), ours and (lambda: ours() or wanted()))
