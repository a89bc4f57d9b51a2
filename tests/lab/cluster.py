"""A Slurm cluster of real daemons, each node in its own namespaces."""

import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

from lab import config, installed
from lab.daemon import Daemon
from lab.host import Argv, Host
from lab.init import DAEMON_DIRECTORIES
from lab.installed import missing, pyxis_plugin
from lab.users import ANA, ROOT, User
from lab.workspace import Workspace

__all__ = ["Lab", "missing", "pyxis_plugin"]

T = TypeVar("T")

POLL_SECONDS = 0.05
# Running a command twenty times a second takes a quarter of a core, so such a wait slows down to this.
SLOWEST_POLL_SECONDS = 0.5
FINAL_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
# What srun says when the step before is still clearing up, as it may be under Pyxis before 0.19.
WAITED_FOR_A_STEP = re.compile(r"^srun: (Job \d+ step creation \w+ disabled|Step created for).*\n", re.M)
# Slurm resolves no address, not even 127.0.0.1, until an interface other than loopback has one.
NETWORK = """\
link set lo up
link add lab0 type veth peer name lab1
address add 192.0.2.1/24 dev lab0
link set lab0 up
link set lab1 up
"""


class Lab:
    """Use as a context manager. Wherever a node is named, None means the login and controller host."""

    def __init__(
        self,
        nodes: int = 2,
        slurm_conf: Mapping[str, object] | None = None,
        plugstack: str = config.PLUGSTACK,
    ) -> None:
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.pyxis = pyxis_plugin() is not None
        self.enroot_conf = installed.enroot_conf()
        self._services: dict[str, Daemon] = {}
        self._commands_run = 0
        self._first_settings = (slurm_conf, plugstack)

    def __enter__(self) -> "Lab":
        if reason := missing():
            raise RuntimeError(reason)
        with ExitStack() as cleanup:
            self._start_hosts(cleanup)
            self._define_daemons()
            self.run(["ip", "-batch", "-"], input=NETWORK)
            config.write_site(self._hosts[None], self.nodes)
            self._start_munge()
            self.configure(*self._first_settings)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    # Files and commands

    def path(self, node: str | None, inside: str | Path) -> Path:
        """A way to a node's file. An absolute symbolic link on it leads out to the real machine."""
        return self._hosts[node].path(inside)

    def popen(
        self,
        argv: Argv,
        node: str | None = None,
        user: User | None = None,
        cwd: str | Path | None = None,
        env: Mapping[str, str] | None = None,
        **streams: object,
    ) -> subprocess.Popen:
        """Start a command. Its output goes to pipes unless `stdout` and `stderr` say otherwise."""
        self._commands_run += 1
        return self._hosts[node].popen(argv, user or ROOT, cwd or self.shared, env, **streams)

    def run(
        self,
        argv: Argv,
        node: str | None = None,
        user: User | None = None,
        check: bool = True,
        cwd: str | Path | None = None,
        env: Mapping[str, str] | None = None,
        input: str | None = None,
        timeout: float = 120,
    ) -> subprocess.CompletedProcess[str]:
        command = shlex.join(map(str, argv))
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        process = self.popen(argv, node, user, cwd, env, stdin=stdin)
        try:
            stdout, stderr = process.communicate(input, timeout)
        except subprocess.TimeoutExpired as expired:
            process.kill()
            printed = ((expired.stdout or b"") + (expired.stderr or b"")).decode(errors="backslashreplace")
            raise TimeoutError(f"{command} ran for over {timeout} s\n{printed}\n{self._tails()}") from None
        if check and process.returncode != 0:
            raise AssertionError(f"{command} exited {process.returncode}\nstdout: {stdout}\nstderr: {stderr}")
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def until(self, predicate: Callable[[], T], what: str, timeout: float = 60) -> T:
        """Poll until `predicate` returns something true, and return that."""
        deadline, pause, commands_run = time.monotonic() + timeout, POLL_SECONDS, self._commands_run
        while not (result := predicate()):
            if crashed := [daemon.name for daemon in self._daemons if daemon.crashed()]:
                raise RuntimeError(f"{', '.join(crashed)} died during the wait for {what}\n{self._tails()}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout} s for {what}\n{self._tails()}")
            if self._commands_run > commands_run:
                pause = min(2 * pause, SLOWEST_POLL_SECONDS)
            time.sleep(pause)
        return result

    def syslog(self, node: str | None) -> list[str]:
        return [*self._hosts[node].earlier_syslog, *self._hosts[node].syslog.lines()]

    # Machines

    def add_disk(self, node: str, point: str, size: str) -> None:
        """An ext4 disk with no reserve for root. It lies in RAM, and outlasts `reboot`."""
        backing = f"/mnt/local/disk{len(self._hosts[node].disks)}"
        self.run(["mkfs.ext4", "-q", "-m0", "-b4096", "-i4096", backing, size], node)
        self.run(["mount", "--mkdir", "-o", "loop", backing, point], node)
        # It may hide one of these, and be full at the next boot.
        self.run(["mkdir", "-p", *DAEMON_DIRECTORIES], node)
        self._hosts[node].disks.append(point)

    def reboot(self, node: str, meanwhile: Callable[[], object] = lambda: None, noticed: bool = True) -> None:
        """Cut a node off, and start it again without our service. `meanwhile` runs before slurmd does."""
        host, munged = self._hosts[node], self._mungeds[list(self._hosts).index(node)]
        host.reboot()
        for daemon in filter(None, (munged, self._slurmds[node], self._services.get(node))):
            daemon.stop()
        if noticed:
            # As the controller would after SlurmdTimeout. The node's return clears this, but not a drain.
            self.run(["scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=rebooting"])
        munged.start()
        self.until(host.path("/run/munge/munge.socket.2").exists, f"munged on {node}")
        meanwhile()
        self._slurmds[node].start()
        self._wait_for_port(config.slurmd_port(node))
        self.until(lambda: not self.node_states()[node].startswith("down"), f"{node} to be back")

    # Jobs

    def sbatch(self, script: str, *options: str, user: User = ANA) -> int:
        """Submit a script, which is for bash unless it names an interpreter."""
        if not script.startswith("#!"):
            script = f"#!/bin/bash\n{script}"
        argv = ["sbatch", "--parsable", f"--output={self.shared}/slurm-%j.out", *options]
        return int(self.run(argv, user=user, input=script).stdout)

    def output(self, job: int) -> str:
        """What the job has printed so far."""
        file = self.shared / f"slurm-{job}.out"
        return WAITED_FOR_A_STEP.sub("", file.read_text(errors="backslashreplace")) if file.exists() else ""

    def state(self, job: int | str) -> str:
        """The job's state; for an array or a heterogeneous job, that of a part that is live or has failed."""
        states = self.run(["squeue", "-h", "--states=all", f"--jobs={job}", "-o", "%T"]).stdout.split()
        return min(states, key=lambda state: (state in FINAL_STATES, state == "COMPLETED"))

    def has_steps(self, job: int | str) -> bool:
        """Whether a slurmstepd of the job listens on some node. It is far cheaper to ask than `state`."""
        listening = self._network_table("unix")
        return any(f"/var/spool/slurm/{node}_{job}." in listening for node in self.nodes)

    def wait(self, job: int | str, timeout: float = 60) -> str:
        """Wait until the job and its epilogs have ended, and return its final state."""

        def final_state() -> str | None:
            return state if not self.has_steps(job) and (state := self.state(job)) in FINAL_STATES else None

        return self.until(final_state, f"job {job} to end", timeout)

    def requeue(self, job: int) -> None:
        """Requeue a job, and return once its epilogs have ended and it may start again."""
        self.run(["scontrol", "requeue", job])
        self.until(lambda: self.state(job) == "PENDING", f"job {job} to be pending again")
        # Slurm would hold it back for two minutes. slurmd forgets old credentials at most every two
        # seconds, and runs no prolog for a job whose credential it still remembers.
        revoked = int(time.time())
        self.until(lambda: time.time() > revoked + 3.05, "slurmd to be ready for the job")
        self.run(["scontrol", "update", f"JobId={job}", "StartTime=now"])

    def node_states(self) -> dict[str, str]:
        """Each node's state as sinfo spells it: "idle", "mixed", "drained" and so on."""
        lines = self.run(["sinfo", "-h", "--Node", "-o", "%N %T"]).stdout.splitlines()
        return dict(line.split() for line in lines)

    def wait_idle(self, timeout: float = 60) -> None:
        """Wait until the queue is empty and every node is idle, which a drained node never is."""

        def idle() -> bool:
            return not self.run(["squeue", "-h"]).stdout and set(self.node_states().values()) == {"idle"}

        self.until(idle, "an empty queue and idle nodes", timeout)

    # Daemons

    def controller_log(self) -> str:
        return self._controller.log()

    def slurmd_log(self, node: str) -> str:
        return self._slurmds[node].log()

    def stop_controller(self) -> None:
        self._controller.stop()

    def start_controller(self) -> None:
        self._controller.start()
        self._wait_for_port(config.CONTROLLER_PORT)
        self.until(lambda: self.run(["scontrol", "ping"], check=False).returncode == 0, "the controller")

    def restart_slurmd(self, node: str) -> None:
        self._slurmds[node].stop()
        self._slurmds[node].start()
        self._wait_for_port(config.slurmd_port(node))

    def start_service(self, node: str) -> None:
        """Run `enroot-lifecycle serve` in the foreground."""
        if node not in self._services:
            self._services[node] = Daemon(
                self._hosts[node], ["enroot-lifecycle", "serve"], "/var/log/enroot-lifecycle.console"
            )
            self._daemons.append(self._services[node])
        self._services[node].start()
        self.until(lambda: self._answers(node), "the service")

    def _answers(self, node: str) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.path(node, "/run/enroot-lifecycle/socket"))) == 0

    def signal_service(self, node: str, number: int = signal.SIGKILL) -> None:
        self._services[node].signal(number)

    def set_slurmd_path(self, path: str) -> None:
        for node in self.nodes:
            self._slurmds[node].environment = {"PATH": path}
            self.restart_slurmd(node)
        self.wait_idle()

    def configure(
        self, slurm_conf: Mapping[str, object] | None = None, plugstack: str = config.PLUGSTACK
    ) -> None:
        """Restart Slurm with the default settings plus these. A value of None drops a default key."""
        for daemon in (*self._slurmds.values(), self._controller):
            daemon.stop()
        config.write_slurm(self._hosts[None], self.nodes, slurm_conf or {}, plugstack)
        self.start_controller()
        for slurmd in self._slurmds.values():
            slurmd.start()
        for node in self.nodes:
            self._wait_for_port(config.slurmd_port(node))
        self.wait_idle()

    def _start_hosts(self, cleanup: ExitStack) -> None:
        workspace = cleanup.enter_context(closing(Workspace()))
        self.shared = workspace.shared
        login = cleanup.enter_context(closing(Host(config.LOGIN_HOSTNAME, workspace)))
        self._hosts: dict[str | None, Host] = {None: login}
        for node in self.nodes:
            self._hosts[node] = cleanup.enter_context(closing(Host(config.hostname(node), workspace, login)))

    def _define_daemons(self) -> None:
        self._controller = Daemon(self._hosts[None], ["slurmctld", "-D"], config.CONTROLLER_LOG)
        self._slurmds = {
            node: Daemon(self._hosts[node], ["slurmd", "-D", "-N", node], config.SLURMD_LOG)
            for node in self.nodes
        }
        self._mungeds = [
            Daemon(host, ["munged", "--foreground"], "/var/log/munged.console")
            for host in self._hosts.values()
        ]
        self._daemons = [*self._mungeds, self._controller, *self._slurmds.values()]

    def _start_munge(self) -> None:
        for munged in self._mungeds:
            munged.start()
        for host in self._hosts.values():
            self.until(host.path("/run/munge/munge.socket.2").exists, f"munged on {host.hostname}")

    def _wait_for_port(self, port: int) -> None:
        # Slurm's own clients sleep for a second whenever they come too early.
        listener = re.compile(rf":{port:04X} 0+:0000 0A ")
        self.until(lambda: listener.search(self._network_table("tcp")), f"a listener on port {port}")

    def _network_table(self, name: str) -> str:
        return Path(f"/proc/{self._hosts[None].pid}/net/{name}").read_text(errors="replace")

    def _tails(self) -> str:
        shown = [daemon for daemon in self._daemons if daemon not in self._mungeds or daemon.crashed()]
        return "\n".join(daemon.tail() for daemon in shown)
