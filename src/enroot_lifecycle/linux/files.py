"""Small files of ours, in directories that only root can change."""

from __future__ import annotations

import os

from enroot_lifecycle.light import from_json, suppress, to_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# What we put beside other things. Globs and `enroot list` skip names that start with a dot.
TEMPORARY, STAGING, TRASH = ".tmp.", ".enroot-lifecycle-staging.", ".enroot-lifecycle-trash."
PARTIAL = ".enroot-lifecycle-partial."


class Descriptor:
    """As os.open, for a `with` block."""

    def __init__(
        self, path: str | os.PathLike[str], flags: int = os.O_RDONLY, dir_fd: int | None = None
    ) -> None:
        self.fd = os.open(path, flags, 0o600, dir_fd=dir_fd)

    def __enter__(self) -> int:
        return self.fd

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)


def sync_directory(path: str) -> None:
    with Descriptor(path, os.O_RDONLY | os.O_DIRECTORY) as directory:
        os.fsync(directory)


def let_read(target: int | str, uid: int, directory: bool = False) -> bool:
    """Let one user read what stays root's, by a POSIX ACL. False where the file system has none."""
    read = 5 if directory else 4
    nobody = 2**32 - 1
    # Tag, permissions and id of: the owner, the user, the group, the mask, all others.
    entries = [(1, read | 2, nobody), (2, read, uid), (4, 0, nobody), (16, read, nobody), (32, 0, nobody)]
    acl = b"".join((tag | bits << 16 | who << 32).to_bytes(8, "little") for tag, bits, who in entries)
    try:
        os.setxattr(target, "system.posix_acl_access", (2).to_bytes(4, "little") + acl)
    except OSError:
        return False
    return True


def make_directory(path: str, mode: int, reader: int | None = None) -> None:
    mask = os.umask(0)
    try:
        os.mkdir(path, mode)
    except FileExistsError:
        pass
    finally:
        os.umask(mask)
    if reader is not None:
        let_read(path, reader, directory=True)


def write(path: str, data: bytes, mode: int = 0o600, reader: int | None = None) -> None:
    """Replace the file in one step. The temporary name starts with a dot, so that no glob matches it."""
    temporary = f"{os.path.dirname(path)}/{TEMPORARY}{os.getpid()}.{os.urandom(6).hex()}"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            os.fchmod(file.fileno(), mode)
            if reader is not None:
                let_read(file.fileno(), reader)
            file.write(data)
        os.rename(temporary, path)
    except OSError as error:
        remove(temporary)
        raise OSError(error.errno, error.strerror, path) from None


def is_being_written(name: str) -> bool:
    """For a temporary file of `write`."""
    pid = name.removeprefix(TEMPORARY).partition(".")[0]
    try:
        # A killed writer keeps its pid until it is reaped, but not its program.
        os.readlink(f"/proc/{pid}/exe")
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def write_json(path: str, content: dict[str, Any], reader: int | None = None) -> None:
    write(path, to_json(content).encode(), reader=reader)


def read_text(path: str) -> str:
    """In the encoding of paths, which takes any bytes."""
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def read_json(path: str) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        with open(path, "rb") as file:
            content = from_json(file.read())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def is_newer(content: dict[str, Any], known_format: int) -> bool:
    return isinstance(content.get("format"), int) and content["format"] > known_format


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def names_in(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []
