"""The installed service and the rendered wrapper on a Site, and callers that can stop at any message."""

import os
import signal
import socket
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision.client import SOCKET
from enroot_lifecycle.provision.wire import VERSION, WORKING, Channel
from enroot_lifecycle.setup import tree
from enroot_lifecycle.state.directory import State
from harness.product import WRAPPER_DIRECTORY, rendered_by
from harness.site import PATH, run
from lab import installed, linux
from lab.users import ANA

PATIENCE_SECONDS = 60
AS_SYSTEMD = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null'
WITH_LIMITS = """
from enroot_lifecycle.cli.main import main
from enroot_lifecycle.images import layer_list
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.service import server, worker
from enroot_lifecycle.store import layers, share
{}
main()
"""


def until(predicate, what, seconds=PATIENCE_SECONDS):
    deadline = Deadline(seconds)
    while not (result := predicate()):
        assert deadline.left(), f"waited in vain for {what}"
        time.sleep(0.01)
    return result


@contextmanager
def acting_as(user):
    os.setegid(user.gid)
    os.seteuid(user.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


class Caller(Channel):
    def __init__(self, user):
        super().__init__(socket.socket(socket.AF_UNIX))
        self.connection.settimeout(PATIENCE_SECONDS)
        with acting_as(user):
            self.connection.connect(SOCKET)

    def close(self):
        self.connection.close()

    def answer(self):
        while (fields := self.receive()) == [WORKING]:
            pass
        return fields

    def refusal(self):
        kind, reason = self.answer()
        assert kind == "no", reason
        return reason

    def go(self):
        """Accept the data directory that the service names, so that it makes the overlay."""
        assert self.answer()[0] == "ok"
        self.send("go")
        return self


class Service:
    def __init__(self, site, product):
        self.site, self.program, self._cleanup = site, product / "enroot-lifecycle", ExitStack()
        self.process = None
        site.configure(enroot={"wrapper": True}, store={"budget": "50%"})
        Path(CLUSTER_FILE).parent.mkdir(exist_ok=True)
        Path(CLUSTER_FILE).symlink_to(site.cluster)
        Path(SOCKET).parent.mkdir(exist_ok=True)
        Path(SOCKET).unlink(missing_ok=True)
        # An ordinary user may be unable to run the Python that runs the tests.
        tree.write_tree(rendered_by(product, site.cluster), out := site.root / "installed")
        self.wrapper_path = f"{out}{WRAPPER_DIRECTORY}/enroot"
        if (conf := installed.enroot_conf()).exists():
            run("mount", "--bind", out / "usr/share/enroot-lifecycle/enroot.conf", conf)
            self._cleanup.callback(linux.detach, conf)

    def close(self):
        with self._cleanup:
            if self.process:
                self.kill()

    def start(self, listener=None, **limits):
        """With `listener`, as systemd does. `limits` replace constants of the service's modules."""
        program = [self.program]
        if limits:
            changes = "".join(f"{name} = {value}\n" for name, value in limits.items())
            program = [self.program.with_name("python"), "-c", WITH_LIMITS.format(changes)]
        command = [*["sh", "-c", AS_SYSTEMD, "sh"] * bool(listener), *program, "serve"]
        self.process = self.site.spawn(*command, stdin=listener, stdout=None, start_new_session=True)
        if not listener:
            until(self.listens, "the service")

    def listens(self):
        assert self.process.poll() is None
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(SOCKET) == 0

    def kill(self):
        """All of its processes, as systemd does."""
        family = self.workers(recursive=True)
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process = None
        until(
            lambda: not any(_lives(each) and not _is_detached(each) for each in family),
            "the service's children to die",
        )

    def workers(self, recursive=False):
        return list(filter(_lives, psutil.Process(self.process.pid).children(recursive)))

    def settle(self):
        until(self._is_idle, "the service's work to end")

    def _is_idle(self):
        """It sleeps only when no work waits to be started."""
        server = psutil.Process(self.process.pid)
        return not server.children() and server.status() == psutil.STATUS_SLEEPING and not server.children()

    def connect(self, user=ANA):
        return self._cleanup.enter_context(closing(Caller(user)))

    def call(self, *request, user=ANA, fd=None):
        caller = self.connect(user)
        # A refusal may have come first.
        with suppress(BrokenPipeError):
            caller.send(VERSION, *request, fd=fd)
        return caller

    def create(self, job, name, image, user=ANA, flags=os.O_RDONLY):
        fd = os.open(image, flags)
        try:
            return self.call("create", job, name, "", "", user=user, fd=fd)
        finally:
            os.close(fd)

    def wrapper(self, job, *arguments, user=ANA, check=True, **variables):
        environment = self.environment(job) | variables
        return run(self.wrapper_path, *arguments, user=user, check=check, env=environment)

    def start_wrapper(self, job, *arguments, user=ANA):
        return self.site.spawn(self.wrapper_path, *arguments, user=user, env=self.environment(job))

    def environment(self, job):
        return {"PATH": PATH, "HOME": "/nonexistent", "SLURM_JOB_ID": str(job)}

    def unpackings_held(self):
        """Each stops once it has made its directory, since it cannot register its claim on the disk."""
        return State(str(self.site.state)).lock("room", Deadline(PATIENCE_SECONDS))

    def unpackings(self):
        return [path for path in self.site.store_path().glob("v2/images/*") if "image." not in path.name]


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _is_detached(process):
    """Such as the disk watch, which outlives the service."""
    try:
        return os.getsid(process.pid) == process.pid and process.cmdline()[-1:] == ["serve"]
    except (ProcessLookupError, psutil.NoSuchProcess):
        return True
