"""A user's large file, written beside its name and given that name only once it is whole and on the disk."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import boot_id
from enroot_lifecycle.linux.files import PARTIAL

# As mksquashfs makes its file, before the umask or a default ACL.
MODE = 0o644
# Locks may not reach across hosts, so only silence shows that another host's writer is dead.
SILENT_SECONDS = 86400
# SMB lets nobody else write to locked bytes.
LOCKED_BYTE = 1 << 62


@contextmanager
def replacing(path: str, on_partial: Callable[[str], None] = lambda _: None) -> Iterator[int]:
    """Yields the new file. If it needs a name meanwhile, as on NFS, `on_partial` is told that first."""
    directory = os.path.dirname(path)
    clear_partials(directory)
    partial = f"{directory}/{PARTIAL}{boot_id()}.{os.urandom(6).hex()}"
    try:
        fd = os.open(directory, os.O_TMPFILE | os.O_RDWR, MODE)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        on_partial(partial)
        fd = os.open(partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, MODE)
    try:
        # Lustre without its flock option has none, and then nobody finds the file unlocked either.
        with suppress(OSError):
            fcntl.lockf(fd, fcntl.LOCK_EX, 1, LOCKED_BYTE)
        yield fd
        os.fsync(fd)
        if not os.fstat(fd).st_nlink:
            # A link cannot take a name that is in use. Only with a directory does Python follow the source.
            os.link(f"/proc/self/fd/{fd}", partial, src_dir_fd=fd)
        os.rename(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
    finally:
        os.close(fd)
    # One may write to a directory that one cannot open, and not every file system syncs one.
    with suppress(OSError):
        files.sync_directory(directory)


def clear_partials(directory: str) -> None:
    """Those that the user's killed writers have left."""
    with suppress(PermissionError):
        for name in files.names_in(directory):
            with suppress(OSError):
                if name.startswith(PARTIAL) and _is_abandoned(f"{directory}/{name}"):
                    os.unlink(f"{directory}/{name}")


def _is_abandoned(path: str) -> bool:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid():
            return False
        # An empty one may be about to be locked.
        if status.st_size and os.path.basename(path).startswith(PARTIAL + boot_id()):
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, LOCKED_BYTE)
            return True
        return time.time() - status.st_mtime > SILENT_SECONDS
