"""The lab's one directory on the real machine."""

import subprocess
import tempfile
from pathlib import Path


class Workspace:
    """A directory that is removed once every holder of `lease` has closed it or died."""

    def __init__(self) -> None:
        # Not /tmp, which each host replaces with its own.
        self.path = Path(tempfile.mkdtemp(prefix="slurm-lab-", dir="/var/tmp"))
        self._janitor = subprocess.Popen(
            ["sh", "-c", 'read -r _; exec rm -rf --one-file-system -- "$0"', self.path],
            stdin=subprocess.PIPE,
            cwd="/",
            start_new_session=True,  # out of reach of a signal to the tests' process group
        )
        self.lease = self._janitor.stdin
        self.path.chmod(0o755)
        self.scratch = self.path / "scratch"
        self.scratch.mkdir()
        self.shared = self.path / "shared"
        self.shared.mkdir()
        self.shared.chmod(0o1777)

    def close(self) -> None:
        self.lease.close()
        self._janitor.wait(timeout=120)
