"""Root runs the interpreter and the package for every job, so nobody else may be able to change them."""

import errno
import json
import os
import stat
from pathlib import Path

from enroot_lifecycle.config.resources import PACKAGE, shipped
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import is_ours, is_sealed, walk

SECONDS = 60
WHERE_IS_THE_CODE = """
import json, sys, enroot_lifecycle.cli.sweep
print(json.dumps([*sys.path, *enroot_lifecycle.__path__]))
"""


def check_interpreter(root: Path, python: str, seen: set[str]) -> bool:
    """What can be told without running it. False if it is not there. `seen` gains each path that passes."""
    if not _follow(root, python):
        return False
    for directory in Path(python).parents[:2]:
        if _follow(root, str(directory / "pyvenv.cfg")):
            _check_tree(root, str(directory), seen)
    return True


def check_code(python: str, seen: set[str]) -> None:
    """All that the interpreter may import on this node. It runs the interpreter, so check that first."""
    try:
        printed = programs.run([python, "-I", "-B", "-c", WHERE_IS_THE_CODE], Deadline(SECONDS)).output
        places = json.loads(printed.strip().rpartition("\n")[2])
    except (OSError, Failure, ValueError) as error:
        cause = (
            "it does not answer as Python would" if isinstance(error, ValueError) else explain(error).message
        )
        raise Failure(
            f"{python} cannot load enroot-lifecycle: {cause}",
            "install the package for that interpreter, or change hooks.python",
        ) from None
    for place in [*places, str(PACKAGE), str(shipped("templates"))]:
        _check_tree(Path("/"), place, seen)


def closed_to_users(root: Path, seen: set[str]) -> str | None:
    """The first of these paths, or of the directories above them, that only root can use."""
    tops = [Path(path) for path in seen if os.path.dirname(path) not in seen]
    for path in sorted({*seen, *(str(above) for top in tops for above in top.parents[:-1])}):
        mode = os.lstat(root / path[1:]).st_mode
        # Python does without a cache that it cannot read.
        if not mode & (stat.S_IXOTH if stat.S_ISDIR(mode) else stat.S_IROTH) and "/__pycache__" not in path:
            return path
    return None


def _check_tree(root: Path, top: str, seen: set[str]) -> None:
    waiting = [real] if (real := _follow(root, top)) else []
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        status = os.lstat(on_disk := root / path[1:])
        if stat.S_ISLNK(status.st_mode):
            waiting += filter(None, [_follow(root, path)])
            continue
        _require(is_sealed(status), on_disk, status)
        if stat.S_ISDIR(status.st_mode):
            waiting += [os.path.join(path, name) for name in os.listdir(on_disk)]


def _follow(root: Path, path: str) -> str | None:
    """The real path, once every directory and link on the way has passed. None if nobody has made it."""

    def step(here: str, name: str, _: str) -> str | None:
        there = root / os.path.normpath(os.path.join(here, name))[1:]
        try:
            status = os.lstat(there)
        except (FileNotFoundError, NotADirectoryError):
            above = os.lstat(root / here[1:])
            _require(is_sealed(above), root / here[1:], above)
            raise
        link = stat.S_ISLNK(status.st_mode)
        # In a sticky directory nobody can replace what is root's.
        sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
        _require(is_ours(status) if link or sticky else is_sealed(status), there, status)
        return os.readlink(there) if link else None

    try:
        return walk("/", path, step)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return None


def _require(safe: bool, path: Path, status: os.stat_result) -> None:
    if not safe:
        raise Failure(
            f"someone other than root can change {path} (uid {status.st_uid}, mode"
            f" {stat.S_IMODE(status.st_mode):04o}), and the hooks would run it as root",
            "install the package as root, with umask 022, in a virtual environment under /opt",
        )
