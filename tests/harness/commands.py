"""Runs `enroot-lifecycle` in a process of its own, forked from one that has done the imports.

Starting Python and importing take most of a short command's time. The parent is a fresh interpreter, so
nothing of a test's state reaches the command. What the installed program does is tested with `product`.
"""

import atexit
import functools
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

from enroot_lifecycle.cli import main

PATIENCE_SECONDS = 300


def run(*arguments, env=None, cwd=None):
    """As subprocess.run, with the output captured as text."""
    argv = ["enroot-lifecycle", *map(str, arguments)]
    request = [argv, dict(os.environ if env is None else env), str(cwd or Path.cwd())]
    ours, theirs = socket.socketpair()
    with ours, ExitStack() as opened:
        streams = [os.memfd_create(name) for name in ("stdout", "stderr")]
        for stream in streams:
            opened.callback(os.close, stream)
        with theirs:
            parent = _parent(os.readlink("/proc/self/ns/mnt"))
            socket.send_fds(parent, [json.dumps(request).encode()], [*streams, theirs.fileno()])
        ours.settimeout(PATIENCE_SECONDS)
        status = ours.recv(1)
        printed = [Path(f"/proc/self/fd/{fd}").read_text(errors="replace") for fd in streams]
    assert status, f"{argv} was killed\n{''.join(printed)}"
    return subprocess.CompletedProcess(argv, status[0], *printed)


@functools.cache
def _parent(_mount_namespace):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=theirs, cwd=Path(__file__).parents[1], umask=0o022
        )
    atexit.register(process.wait)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)
    return ours


def _serve():
    for name in main.COMMANDS:
        main.cli.get_command(None, name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while (received := socket.recv_fds(requests, 1 << 20, 3))[0]:
        request, fds = received[:2]
        if os.fork() == 0:
            try:
                os.write(fds[2], bytes([_be_the_command(*json.loads(request), fds)]))
            finally:
                os._exit(0)
        for fd in fds:
            os.close(fd)


def _be_the_command(argv, environment, cwd, fds):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, fd in enumerate([os.open(os.devnull, os.O_RDONLY), *fds[:2]]):
        os.dup2(fd, number)
        os.close(fd)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    sys.argv = argv
    try:
        main.main()
    except SystemExit as exit:
        return exit.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


if __name__ == "__main__":
    _serve()
