"""The wrapper's stand-in for the mksquashfs that `enroot export` runs.

enroot has by then read its arguments, resolved the target and listed what to leave out. Our output is for the
rendered script: a first line to show that we have taken the work on, and then the words for the job's log.
"""

import math
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from enroot_lifecycle.errors import Failure, explain, systems_reason
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.replacement import replacing
from enroot_lifecycle.state import fallbacks
from enroot_lifecycle.text import is_number, printable, size

# The script hides what a broken package prints, and passes the real standard error as this.
STDERR = 3
STRICT = "-exit-on-error"
SYNC_SECONDS = 0.25
FULL = "No space left on device|Disk quota exceeded"


class PackingFailed(Failure):
    def __init__(self, ran: programs.Ran) -> None:
        full = re.search(FULL, ran.complaints)
        hint = "the new file needs room beside the old one; free some, or save to another disk"
        super().__init__(*(full[0].lower(), hint) if full else (f"mksquashfs failed: {ran.last_words}",))
        self.status = ran.status if ran.status > 0 else 128 - ran.status


def main(data: str, saver: str, options: str, rootfs: str, target: str, *arguments: str) -> NoReturn:
    """`options` take the place of enroot's own, unless they are empty. `saver` is the wrapper's pid."""
    os.dup2(STDERR, sys.stderr.fileno())
    print("packing", flush=True)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # nohup's choice stands.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        with replacing(target, partial(_note_partial, data, saver)) as fd:
            _pack(rootfs, fd, _sparing(_with_options(arguments, options.split()), rootfs, target))
            written = os.fstat(fd).st_size
    except (OSError, Failure) as error:
        cause = systems_reason(error) if isinstance(error, OSError) else error.message
        message = f"cannot save to {target}: {cause}"
        if os.path.exists(target):
            message += "; the old file is as it was"
        print(printable(message), flush=True)
        _show(f"{printable(f'enroot-lifecycle: {message}')}\n".encode())
        if hint := explain(error).hint:
            _show(f"hint: {hint}\n".encode())
        sys.exit(error.status if isinstance(error, PackingFailed) else 1)
    print(printable(f"wrote {size(written)} to {target}"))
    sys.exit(0)


def _note_partial(data: str, saver: str, path: str) -> None:
    if is_number(job := os.environ.get("SLURM_JOB_ID", "")):
        fallbacks.append(data, int(job), fallbacks.PARTIAL, "", "", image=path, way=saver)


def _with_options(arguments: Sequence[str], ours: Sequence[str]) -> list[str]:
    theirs = os.environ.get("ENROOT_SQUASH_OPTIONS", "").split()
    at = next((i for i in range(len(arguments)) if list(arguments[i : i + len(theirs)]) == theirs), None)
    if at is None or not (ours and _are_usable(ours)):
        return list(arguments)
    # Whether an unreadable file fails the save is enroot's to say: its older releases go on.
    chosen = [word for word in ours if word != STRICT] + [word for word in theirs if word == STRICT]
    return [*arguments[:at], *chosen, *arguments[at + len(theirs) :]]


def _are_usable(options: Sequence[str]) -> bool:
    """An old mksquashfs has no zstd, and a slip in the cluster file must cost nobody their work."""
    with open(os.memfd_create("trial"), "wb") as file:
        trial = _mksquashfs(os.devnull, file.fileno(), [*options, "-processors", "1", "-mem", "64M"])
        return not programs.run(
            trial, Deadline(math.inf), pass_fds=[file.fileno()], environment=os.environ, check=False
        ).status


def _sparing(arguments: list[str], rootfs: str, target: str) -> list[str]:
    """An old file inside the container would be gone by now on stock."""
    if not (target.startswith(f"{rootfs}/") and os.path.exists(target)):
        return arguments
    return [*arguments, target] if "-e" in arguments else [*arguments, "-e", target]


def _mksquashfs(source: str, fd: int, arguments: Sequence[str]) -> list[str]:
    return ["mksquashfs", source, f"/proc/self/fd/{fd}", "-noappend", *arguments]


def _pack(rootfs: str, fd: int, arguments: Sequence[str]) -> None:
    ran = programs.run(
        _mksquashfs(rootfs, fd, arguments),
        Deadline(math.inf),
        on_output=_show,
        # The disk then works alongside the compression, and leaves little for the last sync.
        on_tick=lambda _: os.fdatasync(fd),
        tick=SYNC_SECONDS,
        pass_fds=[fd],
        environment={**os.environ, "LC_ALL": "C"},
        check=False,
    )
    _show(os.fsencode(ran.complaints))
    if ran.status:
        raise PackingFailed(ran)


def _show(output: bytes) -> None:
    # The job's output may lie on the disk that is full.
    with suppress(OSError):
        os.write(STDERR, output)
