"""Changes to a node's files: all are written aside first, and each then takes effect in one step.

A change is to the name itself, and not to what it links to.
"""

import difflib
import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from enroot_lifecycle.errors import Failure, systems_reason
from enroot_lifecycle.linux import files
from enroot_lifecycle.site.rooted import locate

MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Content:
    """A regular file; or with no mode, a symbolic link and its target."""

    data: bytes
    mode: int | None = 0o644
    owner: tuple[int, int] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Change:
    path: str  # absolute, as on a node
    before: Content | None
    after: Content | None


def read(root: Path, path: str) -> Content | None:
    target = locate(root, path)
    try:
        status = target.lstat()
    except FileNotFoundError:
        return None
    owner = (status.st_uid, status.st_gid)
    if stat.S_ISLNK(status.st_mode):
        return Content(os.fsencode(os.readlink(target)), None, owner)
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
        raise Failure(f"{target} is not a regular file of at most {MAX_BYTES >> 20} MiB", "move it away")
    return Content(target.read_bytes(), stat.S_IMODE(status.st_mode), owner)


def missing_directories(root: Path, paths: Iterable[str]) -> list[str]:
    """Parents come before their children."""
    parents = {str(parent) for path in paths for parent in Path(path).parents}
    return sorted(parent for parent in parents if not os.path.lexists(locate(root, parent)))


def diff(change: Change) -> list[str]:
    def lines(content: Content | None) -> list[str]:
        return content.data.decode(errors="replace").splitlines() if content else []

    def label(content: Content | None) -> str:
        kind = "absent" if not content else "link" if content.mode is None else f"mode {content.mode:04o}"
        return f"{change.path} ({kind})"

    body = list(difflib.unified_diff(lines(change.before), lines(change.after), lineterm=""))[2:]
    return [f"--- {label(change.before)}", f"+++ {label(change.after)}", *body]


def aside(root: Path, path: str) -> Path:
    """No glob, runner, cron or systemd takes a dot file. The name is fixed, so a kill's litter is reused."""
    target = locate(root, path)
    return target.with_name(f".{target.name}.new")


@contextmanager
def staged(root: Path, changes: Sequence[Change]) -> Iterator[None]:
    """Write all new contents aside. What the block does not commit leaves no trace."""
    written = {change.path: change.after for change in changes if change.after}
    directories = missing_directories(root, written)
    mask = os.umask(0o022)
    try:
        for directory in directories:
            locate(root, directory).mkdir()
        for path, content in written.items():
            try:
                _write(aside(root, path), content)
            except OSError as error:
                if error.errno in (errno.EROFS, errno.EACCES):
                    raise Failure(
                        f"cannot write {locate(root, path)}: {systems_reason(error)}",
                        "if the nodes share that directory, first run `install` on the host that exports it",
                    ) from None
                raise OSError(error.errno, error.strerror, str(locate(root, path))) from None
        yield
    finally:
        os.umask(mask)
        for change in changes:
            with suppress(OSError):
                aside(root, change.path).unlink()
        remove_if_empty(root, directories)


def _write(target: Path, content: Content) -> None:
    target.unlink(missing_ok=True)
    owner = content.owner if os.geteuid() == 0 else None
    if content.mode is None:
        target.symlink_to(os.fsdecode(content.data))
        os.lchown(target, *owner or (-1, -1))
        return
    with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content.data)
        file.flush()
        os.fchown(file.fileno(), *owner or (-1, -1))
        os.fchmod(file.fileno(), content.mode)
        # A hook that a power cut leaves empty would drain the node.
        os.fsync(file.fileno())


def commit(root: Path, change: Change) -> None:
    target = locate(root, change.path)
    if change.after:
        aside(root, change.path).replace(target)
    else:
        target.unlink(missing_ok=True)
    # The order of the changes is what makes them safe, so it must hold on the disk too.
    files.sync_directory(str(target.parent))


def remove_if_empty(root: Path, directories: Iterable[str]) -> None:
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):
            locate(root, directory).rmdir()
