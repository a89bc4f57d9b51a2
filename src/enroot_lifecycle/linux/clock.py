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
    def __init__(
        self,
        seconds: float,
        wanted: Callable[[], bool] | None = None,
        moved: Callable[[], float] | None = None,
    ) -> None:
        """It is also over once `wanted` says no. Only this process asks that, and not its children.

        With `moved`, which gives the time of the last progress, the seconds count anew from then.
        """
        self.end, self._seconds, self._moved = time.monotonic() + seconds, seconds, moved
        self._wanted, self._asker, self._next_question, self._unwanted = wanted, os.getpid(), 0.0, False

    def left(self) -> float:
        end = max(self.end, self._moved() + self._seconds) if self._moved else self.end
        return max(0.0, end - time.monotonic())

    def is_over(self) -> bool:
        now = time.monotonic()
        if self._wanted and not self._unwanted and self._asker == os.getpid() and now >= self._next_question:
            self._next_question, self._unwanted = now + GLANCE_SECONDS, not self._wanted()
        return self._unwanted or (now >= self.end and not self.left())

    def within(self, seconds: float) -> Deadline:
        return Deadline(min(seconds, self.left()), self._wanted if self._asker == os.getpid() else None)

    def changed(self, wanted: Callable[[], bool] | None, more: float = 0) -> Deadline:
        """The same, but for who wants it, and with that many seconds more."""
        other = Deadline(self._seconds + more, wanted, self._moved)
        other.end = self.end + more
        return other

    def plus(self, seconds: float) -> Deadline:
        return self.changed(self._wanted, seconds)

    def or_while(self, wanted: Callable[[], bool]) -> Deadline:
        """For work that somebody else may want, too."""
        ours = self._wanted
        return self.changed(ours and (lambda: ours() or wanted()))
