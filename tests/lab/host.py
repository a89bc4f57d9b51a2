"""One machine of the lab: a set of namespaces, and the way to run commands in them."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from lab import installed, linux
from lab.syslog import Syslog
from lab.users import ROOT, User
from lab.workspace import Workspace

Argv = Sequence[object]


class Host:
    """The login host, or with `login` a node that shares its network and cluster-wide directories.

    The kernel ends all of a host's processes, and so frees its mounts, when its init exits. The init
    reads a pipe from this process, so that happens however this process dies.
    """

    def __init__(self, hostname: str, workspace: Workspace, login: "Host | None" = None) -> None:
        self.hostname = hostname
        self.disks: list[str] = []  # the mount points that a reboot keeps, besides the usual ones
        self.earlier_syslog: list[str] = []
        self._workspace, self._login = workspace, login
        self._boot()

    def reboot(self) -> None:
        """Every process dies at once. Only the disks stay, with all that was written to them."""
        with open(f"/proc/{self.pid}/ns/mnt", "rb") as mounts:
            self.close()
            self.earlier_syslog += self.syslog.lines()
            self._boot(mounts.fileno())

    def _boot(self, last_boot: int | None = None) -> None:
        hostname, workspace, login = self.hostname, self._workspace, self._login
        self._commands: list[subprocess.Popen] = []
        arguments = [hostname, workspace.scratch, *([str(login.pid)] if login else [])]
        arguments += [str(last_boot), *self.disks] if last_boot else []
        with linux.children_in_pid_namespace(of=None):
            self._init = subprocess.Popen(
                [sys.executable, "-B", "-S", "-m", "lab.init", *arguments],
                cwd=Path(__file__).parents[1],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                pass_fds=[workspace.lease.fileno(), *filter(None, [last_boot])],
                start_new_session=True,
            )
        self.pid = self._init.pid
        greeting = self._init.stdout.readline()
        if greeting != "ready\n":
            rest, _ = self._init.communicate()
            raise RuntimeError(f"{hostname} did not start:\n{greeting}{rest}")
        self.syslog = Syslog(self.path("/dev/log"))

    def path(self, inside: str | Path) -> Path:
        """A way to `inside` from this process. An absolute symbolic link on it leads out of the host."""
        return Path(f"/proc/{self.pid}/root") / Path(inside).relative_to("/")

    def popen(
        self,
        argv: Argv,
        user: User = ROOT,
        cwd: str | Path = "/",
        env: Mapping[str, str] | None = None,
        **streams: object,
    ) -> subprocess.Popen:
        variables = {"PATH": installed.PATH, "HOME": user.home, "USER": user.name, **(env or {})}
        groups = ",".join(map(str, (user.gid, *user.groups)))
        command = [
            *("nsenter", f"--target={self.pid}", "--mount", "--uts", "--ipc", "--net"),
            *("setpriv", f"--reuid={user.uid}", f"--regid={user.gid}", f"--groups={groups}"),
            # Tests that are run in the background inherit an ignored SIGINT.
            *("env", "-i", "--default-signal=INT", f"--chdir={cwd}"),
            *(f"{name}={value}" for name, value in variables.items()),
            *map(str, argv),
        ]
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with linux.children_in_pid_namespace(of=self.pid):
            process = subprocess.Popen(
                command,
                env={"PATH": installed.PATH},
                text=True,
                errors="backslashreplace",
                umask=0o022,
                start_new_session=True,
                **(defaults | streams),
            )
        self._commands.append(process)
        return process

    def close(self) -> None:
        self.syslog.close()
        self._init.kill()
        # An init cannot finish dying while its namespace holds a zombie, and these are ours to reap.
        for process in (*self._commands, self._init):
            process.wait(timeout=60)
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                stream.close()
