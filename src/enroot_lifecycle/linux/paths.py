"""Opens directories one name at a time, so that root never follows a link that a user could have laid."""

from __future__ import annotations

import errno
import os
import stat

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux.files import Descriptor
from enroot_lifecycle.linux.mounts import MountTable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

NO_FOLLOW = os.O_DIRECTORY | os.O_NOFOLLOW
MAX_LINKS = 40
MAX_NAMES = 50_000


class NotLocal(Failure):
    """The path is on a file system that other nodes may share."""


def is_ours(status: os.stat_result) -> bool:
    """Root's; or, when an ordinary user runs the hooks on a scratch tree, theirs."""
    return status.st_uid in (0, os.geteuid())


def is_sealed(status: os.stat_result) -> bool:
    """Ours, and writable by no one else. An ACL that lets anyone write shows in the group's bits."""
    return is_ours(status) and not status.st_mode & 0o022


def list_names(directory: int, path: str) -> list[str]:
    """A user's directory may hold any number of names, so the listing has a cap."""
    with os.scandir(directory) as entries:
        names = [entry.name for _, entry in zip(range(MAX_NAMES + 1), entries, strict=False)]
    if len(names) > MAX_NAMES:
        raise OSError(errno.EOVERFLOW, f"holds more than {MAX_NAMES} names", path)
    return names


def walk(start: str, path: str, step: Callable[[str, str, str], str | None]) -> str:
    """Follow a path one name at a time, and return where it ends.

    `step` gets the directory that was reached, the next name, and the rest of the path. It returns the
    name's target if that is a link.
    """
    here, names, links = start, path.split("/"), 0
    while names:
        if (name := names.pop(0)) in ("", "."):
            continue
        if (target := step(here, name, "/".join(names))) is None:
            here = os.path.normpath(os.path.join(here, name))
        elif (links := links + 1) > MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        else:
            here, names = "/" if target.startswith("/") else here, [*target.split("/"), *names]
    return here


class Cursor:
    """An open directory that moves down a path. Use it in a `with` block."""

    def __init__(self) -> None:
        self.fd = -1
        self._restart()

    def __enter__(self) -> Cursor:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def _restart(self) -> None:
        # No user can have replaced this directory, or anything of root's in it.
        self.guarded = True
        self._move(os.open("/", os.O_PATH | NO_FOLLOW), "/")

    def _move(self, fd: int, path: str) -> None:
        if self.fd >= 0:
            os.close(self.fd)
        self.fd, self.path, self.status = fd, path, os.fstat(fd)
        sticky = is_ours(self.status) and bool(self.status.st_mode & stat.S_ISVTX)
        self.guarded = self.guarded and (is_sealed(self.status) or sticky)

    def below(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.path, name))

    def enter(self, path: str, local_in: MountTable | None = None) -> None:
        """With `local_in`, stop before touching a file system that is not this node's own."""

        def require_local(rest: str) -> None:
            if local_in and not local_in.is_local(goal := self.below(rest.lstrip("/"))):
                raise NotLocal(
                    f"{goal} is on {local_in.covering(goal).kind}, which other nodes may share",
                    "put it on a node-local file system",
                )

        def step(_: str, name: str, rest: str) -> str | None:
            try:
                self._move(os.open(name, os.O_PATH | NO_FOLLOW, dir_fd=self.fd), self.below(name))
                return None
            except NotADirectoryError:
                target = self._read_link(name)
            except OSError as error:
                raise OSError(error.errno, error.strerror, self.below(name)) from None
            require_local(f"{target}/{rest}")
            return target

        require_local(path)
        try:
            walk(self.path, path, step)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise Failure(f"{path} is a link that root does not follow", "remove the loop") from None
            raise

    def _read_link(self, name: str) -> str:
        status = os.lstat(name, dir_fd=self.fd)
        if not stat.S_ISLNK(status.st_mode):
            raise Failure(f"{self.below(name)} is not a directory", "move it away")
        if not (self.guarded and is_ours(status) and status.st_nlink == 1):
            raise Failure(
                f"{self.below(name)} is a link that root does not follow", "replace it with a directory"
            )
        target = os.readlink(name, dir_fd=self.fd)
        if target.startswith("/"):
            self._restart()
        return target

    def make(self, name: str, mode: int) -> bool:
        """Enter a directory, making it if need be. True if it is new."""
        try:
            self.enter(name)
            return False
        except FileNotFoundError:
            pass
        mask = os.umask(0)
        try:
            os.mkdir(name, mode, dir_fd=self.fd)
            if not is_ours(os.lstat(name, dir_fd=self.fd)):
                os.rmdir(name, dir_fd=self.fd)
                raise Failure(f"{self.path} squashes root", "have the file server's admin make the directory")
            new = True
        except FileExistsError:
            new = False
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.below(name)) from None
        finally:
            os.umask(mask)
        self.enter(name)
        return new

    def names(self) -> list[str]:
        with Descriptor(".", os.O_RDONLY | NO_FOLLOW, self.fd) as directory:
            return list_names(directory, self.path)


def open_directory(path: str, local_in: MountTable | None = None) -> Cursor:
    cursor = Cursor()
    try:
        cursor.enter(path, local_in)
    except BaseException:
        os.close(cursor.fd)
        raise
    return cursor


def our_directory(path: str, key: str, mounts: MountTable, create: bool) -> str:
    """The real path of a directory that only root can change, and that is therefore safe to use by name."""
    try:
        cursor = open_directory(path, mounts)
    except FileNotFoundError:
        if not create:
            raise
        with Cursor() as maker:
            for name in path.split("/")[1:]:
                _require(maker.guarded, maker.path, key)
                maker.make(name, 0o755)
        cursor = open_directory(path, mounts)
    with cursor:
        _require(cursor.guarded and is_sealed(cursor.status), cursor.path, key)
        return cursor.path


def _require(safe: bool, path: str, key: str) -> None:
    if not safe:
        raise Failure(
            f"someone other than root can change {path}, or a directory above it",
            f"set {key} to a directory that only root can change",
        )
