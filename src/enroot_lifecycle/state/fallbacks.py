"""What a job's steps did without the service. A user cannot write to the log, so they leave a file beside
their containers, which is taken into the log when the job ends.
"""

from __future__ import annotations

import os
import stat

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux.files import Descriptor
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.state import events
from enroot_lifecycle.text import is_number, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

PREFIX = ".enroot-lifecycle-log."
MAX_BYTES = 32 << 10
MAX_LINES, MAX_PROGRESS_LINES = 200, 80
# In place of an id, for what an owner did outside a job's work. The next epilog or sweep takes that file.
NO_JOB = 0
STEPS_IMAGE = "the image of step"
SAVING, PROGRESS = "saving", "progress"
ACTIONS = ("made", "found", "fetched", "removed", "refused", PROGRESS, SAVING, "saved", "failed")
# No entry of the log: it gives the path of a save's unfinished file, where that needs a name.
PARTIAL = "partial"


def job_of(name: str) -> int | None:
    return int(number) if name.startswith(PREFIX) and is_number(number := name[len(PREFIX) :]) else None


def append(
    data: str,
    job: int,
    action: str,
    name: str,
    reason: str,
    seconds: float = 0,
    image: str = "",
    way: str = "",
) -> None:
    """The rendered wrapper writes the same lines."""
    line = "\t".join(map(printable, [action, way, name, f"{seconds:.2f}", image, reason]))
    with suppress(OSError), open(f"{data}/{PREFIX}{job}", "ab") as file:
        file.write(f"{line}\n".encode())


def with_digest(image: str, file: str) -> str:
    """The image for a note, given the file that it turned out to be."""
    # The hooks load this module for every job, and have no need of that one.
    from enroot_lifecycle.stack import reference

    digest = events.digest_in(file)
    return reference.identity(image) + (f"@{digest}" if digest and not events.digest_in(image) else "")


def append_fetch(data: str, job: int, action: str, image: str, file: str, how: str, seconds: float) -> None:
    """Only the start of the file is read, so a job of many steps must not fill it with one line."""
    image = with_digest(image, file)
    noted = [(each.get("image"), each["reason"]) for each in read(data, os.geteuid(), job)]
    if (image, how) not in noted and (action != PROGRESS or len(noted) < MAX_PROGRESS_LINES):
        name = f"{STEPS_IMAGE} {os.environ.get('SLURM_STEP_ID', 'batch')}"
        append(data, job, action, name, how, seconds, image)


def is_in_syslog(event: dict[str, Any]) -> bool:
    """The importer and `remove` also write there themselves."""
    return event["name"].startswith(STEPS_IMAGE) or event["job"] is None


def read(data: str, uid: int, job: int) -> Iterator[dict[str, Any]]:
    """As entries of the log, with the time of the last."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with open_directory(data) as cursor, Descriptor(f"{PREFIX}{job}", flags, cursor.fd) as fd:
            status = os.fstat(fd)
            text = os.read(fd, MAX_BYTES) if stat.S_ISREG(status.st_mode) and status.st_uid == uid else b""
    except (OSError, Failure):
        return
    lines = os.fsdecode(text).split("\n")
    saves: dict[str, dict[str, Any]] = {}
    for line in lines[:MAX_LINES]:
        with suppress(ValueError):
            action, way, name, seconds, image, reason = line.split("\t", 5)
            if action == PARTIAL and way in saves:
                saves[way][PARTIAL] = image
            elif action in ACTIONS and 0 <= float(seconds) < 1e9:
                # The lines of one save have the wrapper's pid in place of a way.
                more = {"strategy": "" if is_number(way) else way, "image": image}
                more["digest"] = events.digest_in(image)
                if (begun := saves.pop(way, None)) and action == SAVING:
                    yield _killed(begun)
                elif begun and action == "failed":
                    more[PARTIAL] = begun.get(PARTIAL, "")
                entry = events.entry("job", uid, job or None, action, name, reason, float(seconds), **more)
                entry["time"] = round(status.st_ctime, 3)
                if action == SAVING:
                    saves[way] = entry
                else:
                    yield entry
    # The end of a save may lie in what was not read.
    if len(lines) <= MAX_LINES and len(text) < MAX_BYTES:
        yield from (entry if _runs(pid, uid) else _killed(entry) for pid, entry in saves.items())


def _runs(pid: str, uid: int) -> bool:
    try:
        return is_number(pid) and os.stat(f"/proc/{pid}").st_uid == uid
    except OSError:
        return False


def _killed(save: dict[str, Any]) -> dict[str, Any]:
    return save | {
        "action": "failed",
        "reason": f"the save was killed before it ended: {save['reason']}",
        "hint": "a job that is cancelled or out of time leaves a save only Slurm's KillWait",
    }
