"""The shared directory through which nodes and login nodes hear from each other. Hooks never touch it.

REPORTS/UID/NODE/status.json, log.jsonl, savings.json    left by each sweep
                /keep.TIME.json                          left by `keep --nodes`

REPORTS is sticky and open to all, so it needs no root, which the server may squash. Each user makes their
own part, and only a process with their rights enters it. Root's part has what root sees on the node.

The file system may hang, so all of this runs in a child that has a deadline. It imports nothing late.
"""

import json
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from enroot_lifecycle.errors import Failure, explain, systems_reason
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.paths import NO_FOLLOW, open_directory
from enroot_lifecycle.text import size

FORMAT = 1
STATUS, LOG, SAVINGS, KEEP = "status.json", "log.jsonl", "savings.json", "keep."
MODE = 0o1777
MAX_BYTES, MAX_REQUEST_BYTES = 16 << 20, 8 << 10
# For one sweep. The next takes the rest.
MAX_REQUESTS = 100
HINT = "paths.reports must be a directory of mode 1777 that all nodes share; `init --shared` makes one"


def encode(**content: Any) -> bytes:
    return json.dumps({"format": FORMAT, "time": round(time.time(), 3), **content}).encode() + b"\n"


def ping(reports: str) -> None:
    """No cache answers this in the server's place."""
    with open_directory(reports) as top:
        os.statvfs(top.fd)


def enter_own_part(reports: str, create: bool = False) -> bool:
    """Make it the working directory. False if there is none."""
    try:
        with open_directory(reports) as top:
            if top.status.st_mode & 0o022 and not top.status.st_mode & stat.S_ISVTX:
                raise Failure(f"users can replace each other's reports in {reports}", HINT)
            uid, owner = os.geteuid(), _owner_of_our_files(top.fd)
            if _enter(top.fd, str(uid), owner):
                return True
            name = str(uid)
            # Anybody can take a name here, but nobody can foresee this one.
            if os.access(name, os.F_OK, dir_fd=top.fd, follow_symlinks=False):
                if any(_enter(top.fd, n, owner) for n in sorted(top.names()) if n.startswith(f"{uid}.")):
                    return True
                name = f"{uid}.{os.urandom(8).hex()}"
            if not create:
                return False
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=top.fd)
            if not _enter(top.fd, name, owner):
                raise Failure(f"{top.below(name)} is not uid {uid}'s alone", HINT)
            return True
    except OSError as error:
        raise Failure(f"{reports}: {systems_reason(error)}", HINT) from None


def _owner_of_our_files(top: int) -> int:
    """A server may give root's files to any uid."""
    if os.geteuid():
        return os.geteuid()
    name = f"{files.TEMPORARY}{os.urandom(8).hex()}"
    try:
        # Not a file: over NFS, a squashed root cannot open one that it makes in a sticky directory.
        os.mkdir(name, 0o700, dir_fd=top)
    except OSError:
        return 0
    owner = os.lstat(name, dir_fd=top).st_uid
    os.rmdir(name, dir_fd=top)
    return owner


def _enter(top: int, name: str, owner: int) -> bool:
    try:
        part = files.Descriptor(name, os.O_PATH | NO_FOLLOW, top)
    except (FileNotFoundError, NotADirectoryError):
        return False
    with part as fd:
        status = os.fstat(fd)
        if is_ours := status.st_uid == owner and not status.st_mode & 0o022:
            os.chdir(fd)
        return is_ours


def _read(path: str, limit: int) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise Failure(f"{os.path.basename(path)} is not a file of at most {size(limit)}")
        return file.read(status.st_size)


def write(reports: str, nodes: Iterable[str], contents: Mapping[str, bytes]) -> None:
    enter_own_part(reports, create=True)
    part = os.getcwd()
    for node in nodes:
        try:
            files.make_directory(node, 0o700)
            for name, data in contents.items():
                files.write(f"{node}/{name}", data)
            _remove_abandoned(node)
        except OSError as error:
            raise Failure(
                f"{part}/{explain(error).message}", "make room there, or remove what is in the way"
            ) from None


def _remove_abandoned(node: str) -> None:
    """What a writer left that was killed at its deadline."""
    for path in (f"{node}/{name}" for name in os.listdir(node) if name.startswith(files.TEMPORARY)):
        with suppress(FileNotFoundError):
            if time.time() - os.lstat(path).st_mtime > 3600:
                os.unlink(path)


def read(reports: str, name: str, nodes: Iterable[str] | None) -> Iterator[tuple[str, bytes | Failure]]:
    """That file of each of the nodes that has one. By default, of all nodes."""
    if not enter_own_part(reports):
        return
    for node in sorted(os.listdir()) if nodes is None else nodes:
        try:
            yield node, _read(f"{node}/{name}", MAX_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, Failure) as error:
            yield node, explain(error)


def leave_request(reports: str, nodes: Iterable[str], name: str, undo: bool) -> None:
    """Each has a name of its own, so a node that deletes one cannot lose a later one."""
    write(reports, nodes, {f"{KEEP}{time.time_ns():020}.json": encode(name=name, undo=undo)})


def requests(reports: str, node: str) -> dict[str, dict[str, Any]]:
    """By their files' names, oldest first. A damaged one is empty, and a newer release's is left out."""
    found: dict[str, dict[str, Any]] = {}
    names = files.names_in(node) if enter_own_part(reports) else []
    for name in sorted(name for name in names if name.startswith(KEEP)):
        if not stat.S_ISREG(os.lstat(f"{node}/{name}").st_mode):
            continue
        try:
            content = json.loads(_read(f"{node}/{name}", MAX_REQUEST_BYTES))
        except (Failure, ValueError, RecursionError):
            content = None
        # The user wrote it, so nothing of it but these three fields goes back to root.
        match content:
            case {"format": int(version)} if version > FORMAT:
                continue
            case {"format": 1, "name": str(container), "undo": bool(undo), "time": float(at) | int(at)}:
                found[name] = {"name": container, "undo": undo, "time": at}
            case _:
                found[name] = {}
        if len(found) == MAX_REQUESTS:
            break
    return found


def drop_requests(reports: str, node: str, names: Iterable[str]) -> None:
    for name in names if enter_own_part(reports) else ():
        files.remove(f"{node}/{name}")
