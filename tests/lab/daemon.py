"""A daemon that runs in the foreground on one host."""

import subprocess
from pathlib import Path
from signal import SIGKILL

from lab.host import Argv, Host

TAIL_LINES = 20


class Daemon:
    def __init__(self, host: Host, argv: Argv, log: str) -> None:
        self.name = f"{argv[0]} on {host.hostname}"
        self._host = host
        self._argv = argv
        self.environment: dict[str, str] = {}
        self._log = log
        self._console = f"/var/log/{argv[0]}.console"
        self._process: subprocess.Popen | None = None

    def start(self) -> None:
        if self._process is None:
            with self._host.path(self._console).open("w") as console:
                self._process = self._host.popen(
                    self._argv, env=self.environment, stdout=console, stderr=console
                )

    def stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.wait(timeout=60)
            self._process = None

    def signal(self, number: int) -> None:
        self._process.send_signal(number)
        if number == SIGKILL:
            self.stop()

    def crashed(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def log(self) -> str:
        return _read(self._host.path(self._log))

    def tail(self) -> str:
        # A daemon that rejects its settings exits before it opens its log.
        text = _read(self._host.path(self._console)) if self.crashed() else self.log()
        return "\n".join([f"--- {self.name}", *text.splitlines()[-TAIL_LINES:]])


def _read(file: Path) -> str:
    return file.read_text(errors="backslashreplace") if file.exists() else ""
