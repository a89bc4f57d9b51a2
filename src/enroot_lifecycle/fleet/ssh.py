"""The one way to reach nodes outside a job: runs one command on many, and gathers what each sends."""

import logging
import os
import resource
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ClusterShell.Defaults import Defaults
from ClusterShell.Event import EventHandler
from ClusterShell.Task import task_self
from ClusterShell.Worker.Ssh import SshClient, WorkerSsh

from enroot_lifecycle import text
from enroot_lifecycle.fleet import clush, hosts
from enroot_lifecycle.job.reply import SENT_VARIABLE, SSH

# Parts the command's output from whatever the login shell has printed.
MARK = b"\n--- enroot-lifecycle ---\n"
MAX_BYTES_OF_A_NODE, MAX_BYTES = 64 << 20, 1 << 30
KEPT_ERRORS = 16 << 10

# It would warn on stderr of each ssh that ends before it has read its input. The capture says why it ended.
logging.getLogger("ClusterShell").addHandler(logging.NullHandler())


@dataclass
class Capture:
    status: int | None = None  # ssh's, if it ended by itself
    output: bytearray = field(default_factory=bytearray)
    errors: bytes = b""
    cut_short: str = ""  # why we gave up on it


class _Gatherer(EventHandler):  # type: ignore[misc]
    def __init__(self, nodes: Sequence[str]) -> None:
        self.captures, self.size = {node: Capture() for node in nodes}, 0

    def take(self, node: str, stream: str, chunk: bytes) -> bool:
        """False once the node has sent too much."""
        capture = self.captures[node]
        if stream == WorkerSsh.SNAME_STDERR:
            capture.errors = (capture.errors + chunk)[-KEPT_ERRORS:]
            return True
        capture.output += chunk
        self.size += len(chunk)
        if len(capture.output) > MAX_BYTES_OF_A_NODE:
            capture.cut_short = (
                f"its answer is over {text.size(MAX_BYTES_OF_A_NODE)}; run the command on the node"
            )
        elif self.size > MAX_BYTES:
            capture.cut_short = f"the answers together are over {text.size(MAX_BYTES)}; ask fewer nodes"
        if capture.cut_short:
            self.size -= len(capture.output)
            capture.output.clear()
        return not capture.cut_short

    def ev_hup(self, worker: Any, node: str, rc: int) -> None:
        self.captures[node].status = rc


class _Client(SshClient):  # type: ignore[misc]
    def _handle_read(self, sname: str) -> None:
        # ClusterShell would buffer a line without limit, and copy all of it at every read.
        if not self.worker.eh.take(self.key, sname, self._read(sname)):
            self.abort()


class _Worker(WorkerSsh):  # type: ignore[misc]
    SHELL_CLASS = _Client


def run(nodes: Sequence[str], arguments: Sequence[str], seconds: float) -> dict[str, Capture]:
    """Each node has that long from when its turn comes."""
    task = task_self(Defaults(clush.settings_files("defaults.conf")))
    for key, value in clush.ssh_settings().items():
        task.set_info(key, value)
    # Every connection takes three descriptors.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gatherer = _Gatherer(nodes)
    # The arguments go by standard input. On ssh's command line they would pass through ClusterShell's
    # %-patterns and the login shell, which may be a csh with other rules for quoting.
    worker = _Worker(
        hosts.fold(nodes), command="exec /bin/sh", handler=gatherer, timeout=seconds, stderr=True
    )
    script = (
        f"printf %s {shlex.quote(MARK.decode())}; export {SENT_VARIABLE}={SSH}; "
        f"exec enroot-lifecycle {shlex.join(arguments)} </dev/null\n"
    )
    worker.write(os.fsencode(script))
    worker.set_write_eof()
    task.schedule(worker)
    task.resume()
    for capture in gatherer.captures.values():
        if capture.status is None and not capture.cut_short:
            capture.cut_short = f"timed out after {text.duration(seconds)}; --node-timeout allows longer"
    return gatherer.captures
