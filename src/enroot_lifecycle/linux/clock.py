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
        """It is also over once `wanted` says no. Only this process asks that, and not its children."""
        self.end = time.monotonic() + seconds
        self.wanted, self._asker, self._next_question, self._unwanted = wanted, os.getpid(), 0.0, False

    def left(self) -> float:
        return max(0.0, self.end - time.monotonic())

    def is_over(self) -> bool:
        now = time.monotonic()
        if self.wanted and not self._unwanted and self._asker == os.getpid() and now >= self._next_question:
            self._next_question, self._unwanted = now + GLANCE_SECONDS, not self.wanted()
        return self._unwanted or now >= self.end

    def within(self, seconds: float) -> Deadline:
        return Deadline(min(seconds, self.left()), self.wanted if self._asker == os.getpid() else None)

    def or_while(self, wanted: Callable[[], bool]) -> Deadline:
        """For work that somebody else may want, too."""
        ours = self.wanted
        return Deadline(self.left(), ours and (lambda: ours() or wanted()))
