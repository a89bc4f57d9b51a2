"""Work that may hang runs in a child, which can be killed and, if the kernel will not let it die, left."""

from __future__ import annotations

import os
import select
import time

from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.light import from_json, to_json
from enroot_lifecycle.linux.clock import GLANCE_SECONDS, Deadline

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, NoReturn, TypeVar

    T = TypeVar("T")

SIGKILL = 9
GRACE_MS = 1000

_to_parent: int | None = None


def in_child(
    work: Callable[[], T],
    deadline: Deadline,
    doing: str,
    keep: Iterable[int] = (),
    on_progress: Callable[[Any], None] | None = None,
    fork_as_init: Callable[[], int] | None = None,
) -> T:
    """The result of `work`, which travels as JSON. The child holds no descriptor but those in `keep`."""
    reading, writing = os.pipe()
    pid = (fork_as_init or os.fork)()
    if pid == 0:
        _serve(work, writing, keep)
    os.close(writing)
    pipe = select.poll()
    pipe.register(reading, select.POLLIN)
    pending = b""
    try:
        while not deadline.is_over():
            if not pipe.poll(min(deadline.left(), GLANCE_SECONDS) * 1000):
                continue
            if not (chunk := os.read(reading, 1 << 20)):
                raise Failure(f"was killed while {doing}")
            *lines, pending = (pending + chunk).split(b"\n")
            for kind, payload in map(from_json, lines):
                if kind == "result":
                    result: T = payload
                    return result
                if kind == "failure":
                    raise Failure.unpack(*payload)
                if on_progress:
                    on_progress(payload)
        raise TimedOut(f"timed out while {doing}")
    finally:
        os.kill(pid, SIGKILL)
        # The pipe closes when the child dies, which one stuck in a hung mount may never do.
        pipe.modify(reading, 0)
        if fork_as_init:
            _reap_init(pid)
        elif pipe.poll(GRACE_MS):
            os.waitpid(pid, 0)
        os.close(reading)


def detach(work: Callable[[], None], keep: Iterable[int]) -> None:
    """Do it in a process that nobody waits for, and that outlives ours. `work` must bound its own time."""
    has_left, leaving = os.pipe()
    try:
        if os.fork() == 0:
            try:
                os.setsid()
                os.close(leaving)
                keep_only(keep)
                work()
            finally:
                os._exit(0)
    finally:
        os.close(leaving)
        # Slurm kills a hook's whole process group as soon as the hook has ended.
        pipe = select.poll()
        pipe.register(has_left, select.POLLIN)
        pipe.poll(GRACE_MS)
        os.close(has_left)


def keep_only(descriptors: Iterable[int]) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    # A lock that stayed open here could be held for as long as a user keeps the child stopped.
    for fd in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, *descriptors}:
        os.closerange(fd, fd + 1)


def _reap_init(pid: int) -> None:
    """An init closes its pipe and then waits for its whole namespace, where any process may be stuck."""
    began = time.monotonic()
    while not os.waitpid(pid, os.WNOHANG)[0] and (waited := time.monotonic() - began) < GRACE_MS / 1000:
        time.sleep(max(waited / 10, 0.0001))


def exit_if_orphaned() -> None:
    """For a child in another PID namespace, where getppid() says nothing."""
    assert _to_parent is not None
    pipe = select.poll()
    pipe.register(_to_parent, 0)
    if pipe.poll(0):
        os._exit(1)


def report(progress: object) -> None:
    """From inside a child, call its parent's `on_progress`."""
    _send("progress", progress)


def _send(kind: str, payload: object) -> None:
    data = to_json([kind, payload]).encode() + b"\n"
    while data and _to_parent is not None:
        data = data[os.write(_to_parent, data) :]


def _serve(work: Callable[[], object], writing: int, keep: Iterable[int]) -> NoReturn:
    global _to_parent
    try:
        _to_parent = writing
        keep_only([writing, *keep])
        try:
            _send("result", work())
        except Exception as error:
            _send("failure", explain(error).pack())
    finally:
        os._exit(0)
