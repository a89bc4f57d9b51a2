"""`init --shared`: the caches and the reports, below one directory that all nodes share."""

import os
import shlex
import stat
from dataclasses import dataclass

from enroot_lifecycle.config import values
from enroot_lifecycle.errors import BadInput, Failure, explain
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.account import current_account, look_up
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.guarded import require_guarded
from enroot_lifecycle.linux.mounts import lineage
from enroot_lifecycle.state import reports

SECONDS = 30
USERS, SITE, REPORTS = "users", "site", "reports"
# Each user makes a private directory of their own in the two that are open to all.
MODES = {USERS: 0o1777, SITE: 0o755, REPORTS: reports.MODE}


@dataclass(frozen=True)
class Shared:
    top: str
    owner: str

    @property
    def modes(self) -> dict[str, int]:
        return {self.top: 0o755} | {f"{self.top}/{name}": mode for name, mode in MODES.items()}

    def command(self) -> str:
        """For a file server that does not let this host make them."""
        return " && ".join(
            shlex.join(["install", "-d", "-m", f"{mode:o}", "-o", self.owner, path])
            for path, mode in self.modes.items()
        )


def check(directory: str, owner: str) -> Shared:
    top = os.path.abspath(directory)
    try:
        if values.our_directory(top) != top:
            raise BadInput("the cluster file would read it as another path", "choose a plainer one")
        return Shared(top, values.account(owner))
    except BadInput as error:
        raise BadInput(f"--shared {directory}: {error.message}", error.hint) from None


def make(shared: Shared) -> None:
    """With the owner's rights. What is there already keeps its owner and its mode."""
    if not (owner := look_up(shared.owner)):
        raise BadInput(f"there is no user {shared.owner}", "give --shared-owner an account's name")
    if os.geteuid() not in (0, owner.uid):
        raise Failure(
            f"only {shared.owner} can make the directories in {shared.top}",
            f"run this with sudo, or add --shared-owner {current_account().name or os.geteuid()}",
        )
    as_user(owner, lambda: _make(shared), Deadline(SECONDS), f"making {shared.top}")


def _make(shared: Shared) -> None:
    hint = (
        f"it and all above it must be root's or {shared.owner}'s, and writable by no one else;"
        " if its owner is to fill the site's cache, name that account in --shared-owner"
    )
    above = dict.fromkeys(reversed(lineage(shared.top)), 0o755)
    for path, mode in (above | shared.modes).items():
        try:
            if not os.path.lexists(path):
                files.make_directory(path, mode)
                if os.lstat(path).st_uid != os.geteuid():
                    os.rmdir(path)
                    raise Failure(f"{os.path.dirname(path)} squashes root", _squashed(shared))
            status = os.stat(path)
        except OSError as error:
            raise Failure(explain(error).message, _squashed(shared)) from None
        if not stat.S_ISDIR(status.st_mode):
            raise Failure(f"{path} is not a directory", "move it away")
        require_guarded(path, [shared.owner], hint, may_be_sticky=path != f"{shared.top}/{SITE}")
        if not status.st_mode & 0o011 or (mode & stat.S_ISVTX and not status.st_mode & 0o022):
            raise Failure(f"users cannot work in {path}", f"run `chmod {mode:o} {shlex.quote(path)}`")


def _squashed(shared: Shared) -> str:
    if shared.owner != "root":
        return f"on the file server, run `{shared.command()}`"
    return f"where root is squashed, give {shared.top} to an account, and name that in --shared-owner"
