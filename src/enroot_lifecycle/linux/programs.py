"""Runs a system tool: no shell, no inherited environment or output, a deadline, and bounded memory."""

from __future__ import annotations

import os
import resource
import select
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence

from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.text import shorten
from enroot_lifecycle.value import Value

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
KEPT_OUTPUT, KEPT_COMPLAINTS = 64 << 20, 64 << 10
# Under LimitNOFILE=infinity, squashfs-tools up to 4.5 size their queues by the limit, and give up.
MAX_OPEN_FILES = 1 << 20
SIGNALS: dict[int, str] = {
    signal.SIGKILL: "which most often means that it ran out of memory",
    signal.SIGTERM: "so somebody ended it, or its job",
    signal.SIGXFSZ: "so it passed the limit on a file's size (ulimit -f)",
    signal.SIGXCPU: "so it passed the limit on CPU time (ulimit -t)",
    signal.SIGBUS: "so a file was cut short under it, or a disk failed",
    **dict.fromkeys((signal.SIGSEGV, signal.SIGABRT), "so it crashed, perhaps on damaged input"),
}


def killed_by(number: int) -> str:
    if number not in SIGNALS:
        return f"killed by signal {number}"
    return f"killed by {signal.Signals(number).name}, {SIGNALS[number]}"


class Ran(Value):
    status: int
    output: str
    complaints: str

    @property
    def last_words(self) -> str:
        if self.status < 0:
            return killed_by(-self.status)
        lines = [line for line in self.complaints.splitlines() if line.strip()]
        return shorten("; ".join(lines[-2:]), 400) or f"exit status {self.status}"


def both_ends(complaints: bytes) -> bytes:
    """The cause is often first, and thousands of its consequences follow."""
    half = KEPT_COMPLAINTS // 2
    return complaints[:half] + complaints[half:][-half:]


def start(
    command: Sequence[str],
    complaints: int,
    pass_fds: Sequence[int] = (),
    environment: Mapping[str, str] | None = None,
    stop: int = signal.SIGKILL,
) -> subprocess.Popen[bytes]:
    """Its output goes to a pipe, and it gets the signal `stop` when we die."""
    parent = os.getpid()

    def prepare() -> None:
        syscalls.die_with_parent(parent, stop)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft > MAX_OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, hard))

    try:
        return subprocess.Popen(
            command,
            env={"PATH": PATH, "LC_ALL": "C", **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=complaints,
            pass_fds=pass_fds,
            # With no terminal, a tool cannot stop to ask for a password.
            start_new_session=True,
            preexec_fn=prepare,
        )
    except FileNotFoundError:
        raise Failure(f"{command[0]} is not installed", "install it on every node") from None


def run(
    command: Sequence[str],
    deadline: Deadline,
    on_output: Callable[[bytes], None] | None = None,
    on_tick: Callable[[bytes], None] | None = None,
    tick: float = 0.01,
    pass_fds: Sequence[int] = (),
    environment: Mapping[str, str] | None = None,
    check: bool = True,
    stop: int = signal.SIGKILL,
) -> Ran:
    """With `check`, raise Failure with the tool's last words unless it exits 0.

    `on_output` takes the output in place of the result, and `on_tick` gets the complaints so far. Either may
    raise, which ends the tool with the signal `stop`, as our own death does.
    """
    process = start(command, subprocess.PIPE, pass_fds, environment, stop)
    assert process.stdout and process.stderr
    open_pipes, pipes = {process.stdout.fileno(), process.stderr.fileno()}, select.poll()
    for fd in open_pipes:
        pipes.register(fd, select.POLLIN)
    output, complaints, next_tick = bytearray(), b"", Deadline(tick)
    with process:
        try:
            while open_pipes:
                if deadline.is_over():
                    raise TimedOut(f"{command[0]} timed out")
                if len(output) > KEPT_OUTPUT:
                    raise Failure(f"{command[0]} printed more than {KEPT_OUTPUT >> 20} MiB")
                for fd, _ in pipes.poll(tick * 1000):
                    if not (chunk := os.read(fd, 1 << 16)):
                        pipes.unregister(fd)
                        open_pipes.remove(fd)
                    elif fd == process.stdout.fileno():
                        (on_output or output.extend)(chunk)
                    else:
                        complaints = both_ends(complaints + chunk)
                if on_tick and not next_tick.left():
                    on_tick(complaints)
                    next_tick = Deadline(tick)
        except BaseException:
            process.send_signal(stop)
            raise
    ran = Ran(
        status=process.returncode, output=os.fsdecode(bytes(output)), complaints=os.fsdecode(complaints)
    )
    if check and ran.status:
        raise Failure(f"{command[0]} failed: {ran.last_words}")
    return ran
