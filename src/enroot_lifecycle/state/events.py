"""What was made, removed or refused: one line in syslog, and one in a file that the owner can read."""

from __future__ import annotations

import os
import time

from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.light import from_json, suppress, to_json
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.text import printable, redact, shorten

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMAT = 1
FILE = "events.jsonl"
OLDER = "events.1.jsonl"
# The optional fields that are numbers.
FIGURES = ("bytes", "image_bytes", "first_use_seconds", "made_at")
MAX_BYTES = 512 * 1024
SYSLOG_INFO, SYSLOG_WARNING = 30, 28  # with the facility "daemon"


class Journal:
    """Never raises: a log that cannot be written must not stop the work that it describes."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.state: State | None = None
        self.counts: dict[str, float] = {}
        self._syslog_seconds = 0.5

    def log(
        self, uid: int, job: int | None, action: str, name: str, reason: str, seconds: float = 0, **more: Any
    ) -> None:
        self.write(entry(self.source, uid, job, action, name, reason, seconds, **more))

    def write(self, event: dict[str, Any], to_syslog: bool = True) -> None:
        if to_syslog:
            priority = SYSLOG_WARNING if event["action"] in ("refused", "failed") else SYSLOG_INFO
            self._syslog(priority, describe(event))
        if self.state:
            with suppress(OSError, Failure):
                _append(self.state, event["uid"], to_json(event).encode() + b"\n")

    def fail(
        self,
        uid: int,
        job: int | None,
        action: str,
        name: str,
        error: BaseException,
        seconds: float = 0,
        **more: Any,
    ) -> None:
        failure = explain(error)
        self.log(uid, job, action, name, failure.message, seconds, hint=failure.hint, **more)

    def count(self, counter: str, amount: float = 1) -> None:
        self.counts[counter] = self.counts.get(counter, 0) + amount

    def save_counts(self) -> None:
        if not (self.state and self.counts):
            return
        try:
            with self.state.lock(locks.edit("counters"), Deadline(1)):
                totals = self.state.note("counters")
                totals |= {key: totals.get(key, 0) + amount for key, amount in self.counts.items()}
                self.state.write_note("counters", **totals)
            self.counts = {}
        except (OSError, Failure, TypeError):
            pass

    def _syslog(self, priority: int, line: str) -> None:
        # The syslog module waits without limit on a daemon that has stopped reading.
        import _socket as socket

        try:
            sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            try:
                sender.settimeout(self._syslog_seconds)
                sender.connect("/dev/log")
                sender.send(f"<{priority}>enroot-lifecycle[{os.getpid()}]: {line}".encode())
            finally:
                sender.close()
        except TimeoutError:
            self._syslog_seconds = 0
        except OSError:
            pass


def entry(
    source: str, uid: int, job: int | None, action: str, name: str, reason: str, seconds: float, **more: Any
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "time": round(time.time(), 3),
        "source": source,
        "uid": uid,
        "job": job,
        "action": action,
        "name": _safe(name, 300),
        "reason": _safe(reason, 1000),
        "seconds": round(seconds, 3),
        **{
            key: _safe(value, 4096) if isinstance(value, str) else value
            for key, value in more.items()
            if value != ""
        },
    }


def digest_in(text: str) -> str:
    """The digest that a reference holds, or the path of an image in a cache."""
    if "sha256" not in text:
        return ""
    import re

    found = re.search(r"(?:[@:]sha256:|-sha256-)([0-9a-f]{64})\b", text)
    return f"sha256:{found[1]}" if found else ""


def _safe(text: str, limit: int) -> str:
    return shorten(redact(shorten(text, 8192)), limit)


def describe(event: dict[str, Any]) -> str:
    job = "" if event["job"] is None else f"job {event['job']}: "
    hint = f"; hint: {event['hint']}" if "hint" in event else ""
    took = f", {event['seconds']:g}s" if event["seconds"] else ""
    what = f"{event['action']} {event['name']}: {event['reason']}"
    return printable(f"{job}{what}{hint} ({event['source']}, uid {event['uid']}{took})")


def _append(state: State, uid: int, line: bytes) -> None:
    directory = state.user_directory(uid, create=True)
    path = f"{directory}/{FILE}"
    with open(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if not size and not files.let_read(file.fileno(), uid):
            os.fchmod(file.fileno(), 0o400)
            os.fchown(file.fileno(), uid, -1)
        # A full disk can leave half a line, which must not spoil the next.
        torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" + line if torn else line)
    if size + len(line) >= MAX_BYTES:
        with state.lock(locks.edit(f"events {uid}"), Deadline(0)):
            if os.stat(path).st_size >= MAX_BYTES:
                os.rename(path, f"{directory}/{OLDER}")


def read(state: State, uid: int) -> list[dict[str, Any]]:
    """The user's entries, oldest first, without those that are torn or of an unknown format."""
    events = []
    for name in (OLDER, FILE):
        try:
            with open(f"{state.user_directory(uid)}/{name}", "rb") as file:
                lines = file.read(4 * MAX_BYTES).splitlines()
        except FileNotFoundError:
            continue
        for line in lines:
            with suppress(ValueError, RecursionError):
                # Without ACLs the file is the user's, who must not speak for another.
                if is_whole(event := from_json(line)) and event["uid"] == uid:
                    events.append(event)
    return events


def is_whole(event: Any) -> bool:
    try:
        figures = [event["seconds"], event["job"] or 0, *(event.get(key, 0) for key in FIGURES)]
        sound = event["format"] == FORMAT and all(0 <= figure < 1 << 64 for figure in figures)
        return bool(sound and describe(event) and time.localtime(event["time"] + 0))
    except (ValueError, KeyError, TypeError, OverflowError, OSError):
        return False
