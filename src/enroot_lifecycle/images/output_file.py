"""`pull --output`: an image from a registry as a file of the user's own, which says what it holds."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from enroot_lifecycle.errors import BadInput, Failure, TimedOut, systems_reason
from enroot_lifecycle.images import fetch
from enroot_lifecycle.images.cache_layout import digest_of
from enroot_lifecycle.images.file import SUPERBLOCK
from enroot_lifecycle.images.import_lock import ImportLock
from enroot_lifecycle.images.registry import Registry
from enroot_lifecycle.linux.replacement import replacing
from enroot_lifecycle.stack.enroot import PassingFault
from enroot_lifecycle.stack.reference import Reference
from enroot_lifecycle.text import digest as hash_of
from enroot_lifecycle.value import Value

LOCK = ".enroot-lifecycle-pull."
# The file's last block. No reader of squashfs looks past the size that the superblock gives, and unlike an
# extended attribute or a file beside it, this lies on every file system and goes with every copy.
STAMP, STAMP_BYTES = "enroot-lifecycle image 1", 4096
CHUNK_BYTES = 64 << 20


class Origin(Value):
    reference: str
    digest: str


def pull(
    image: str,
    output: str,
    registry: Registry,
    cached_file: Callable[[], AbstractContextManager[str]],
    refresh: bool,
) -> bool:
    """Whether the file had to be written."""
    path = _checked(output)
    with fetch.naming(image) as wanted:
        digest = wanted.digest or _ask(registry, wanted, refresh)

    def is_current() -> bool:
        if not (digest and (held := origin_of(path))):
            return False
        # The digest of a list of images is not that of this machine's, under which a cache may have it.
        return held.digest == digest or (bool(wanted.digest) and held.reference == str(wanted))

    if is_current():
        return False
    with _alone(path, registry):
        if is_current():
            return False
        with cached_file() as file:
            origin = Origin(reference=str(wanted), digest=digest_of(file) or "")
            if origin == origin_of(path):
                return False
            _copy(file, path, origin, registry.on_phase)
    return True


def _checked(output: str) -> str:
    """As for enroot, a link names the file that it leads to."""
    path = os.path.realpath(output)
    if output.endswith("/") or (os.path.lexists(path) and not os.path.isfile(path)):
        raise BadInput(f"{output or 'an empty name'} is not a regular file", "give --output a file's name")
    if not os.path.isdir(directory := os.path.dirname(path)):
        raise Failure(f"cannot write {output}: there is no directory {directory}", "make it first")
    return path


def _ask(registry: Registry, wanted: Reference, refresh: bool) -> str:
    """Empty in an outage that the cache may be able to ride out."""
    may_stand_in = bool(registry.rules.stale_for) and not refresh
    try:
        return registry.digest(wanted.uri(), patient=not may_stand_in)
    except PassingFault:
        if not may_stand_in:
            raise
        return ""


@contextmanager
def _alone(path: str, registry: Registry) -> Iterator[None]:
    """Among this user's pulls of the file, on any node. Another user's cannot hold them up."""
    directory, name = os.path.split(path)
    lock, show = ImportLock(f"{directory}/{LOCK}{os.getuid()}.{hash_of(name, 16)}", 0o700), registry.on_phase
    with _writing(path):
        while not lock.try_to_take():
            if not registry.deadline.left():
                raise TimedOut(f"timed out waiting for another job to write {path}")
            show("Waiting for another job that writes the file")
            time.sleep(0.2)

    def beat_and_show(phase: str) -> None:
        lock.beat()
        show(phase)

    registry.on_phase = beat_and_show
    try:
        yield
    finally:
        registry.on_phase = show
        lock.unlock()


@contextmanager
def _writing(path: str) -> Iterator[None]:
    """An error names the user's file, and not one of ours beside it."""
    try:
        yield
    except OSError as error:
        hint = "its directory must be writable, with room for the new file beside any old one"
        raise Failure(f"cannot write {path}: {systems_reason(error)}", hint) from None


def _copy(file: str, path: str, origin: Origin, on_phase: Callable[[str], None]) -> None:
    with open(file, "rb", buffering=0) as source, _writing(path), replacing(path) as fd:
        while os.sendfile(fd, source.fileno(), None, CHUNK_BYTES):
            # The last sync must not be so long that a waiter takes us for dead.
            os.fdatasync(fd)
            on_phase("Writing the file")
        stamp = "\n".join([*_heading(source.fileno()), origin.reference, origin.digest, ""])
        with open(fd, "wb", closefd=False) as copy:
            copy.write(stamp.encode().ljust(STAMP_BYTES, b"\0"))


def _heading(fd: int) -> list[str]:
    # mksquashfs appends to an image in place, and that changes the superblock.
    return [STAMP, os.uname().machine, os.pread(fd, SUPERBLOCK, 0).hex()]


def origin_of(path: str) -> Origin | None:
    """None unless `pull` wrote the file, for this architecture."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                return None
            last = os.pread(file.fileno(), STAMP_BYTES, status.st_size - STAMP_BYTES)
            *heading, reference, digest, _ = last.decode().split("\n")
            return Origin(reference=reference, digest=digest) if heading == _heading(file.fileno()) else None
    except (OSError, ValueError):
        return None
