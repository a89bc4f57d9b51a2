"""A directory of imported images, which is what a user's, a team's and the site's cache have in common."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress

from enroot_lifecycle.config.settings import in_bytes
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.images import cache_layout, leases
from enroot_lifecycle.images.cache_layout import ENTRY, FILE, IMPORT, PIN, REFERENCE, TAG, file_name
from enroot_lifecycle.images.import_lock import ImportLock
from enroot_lifecycle.images.leases import Lease
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import TRASH
from enroot_lifecycle.linux.removal import CLEAR_SECONDS, clear, to_trash
from enroot_lifecycle.linux.space import space_at
from enroot_lifecycle.policy.collect import mark_cached, victims
from enroot_lifecycle.policy.facts import Item
from enroot_lifecycle.stack.enroot import PassingFault
from enroot_lifecycle.stack.reference import Reference
from enroot_lifecycle.text import digest
from enroot_lifecycle.value import Value

IMPORTED = "imported"
# A user who is over quota can still use what they have.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# What a name stands for, by how it starts.
KINDS = {ENTRY: "pulled", PIN: "pin", IMPORT: "staging", TRASH: "trash", files.TEMPORARY: "trash"}


def name_of(reference: Reference) -> str:
    return digest(f"{os.uname().machine} {reference}", 24)


class Resolution(Value):
    """The image that a reference stood for when its registry was last asked."""

    key: str
    confirmed: float

    def age(self) -> float:
        # Another node's clock may be ahead of ours.
        return max(0, time.time() - self.confirmed)


class CacheDirectory:
    def __init__(self, directory: str, budget: int | float, mode: int = 0o700) -> None:
        """`mode` is that of the directories that an import makes."""
        self.directory, self.budget, self.mode = directory, budget, mode

    def entry(self, key: str) -> str:
        return f"{self.directory}/{ENTRY}{key}"

    def file(self, key: str) -> str:
        return f"{self.entry(key)}/{file_name(key)}"

    def resolution(self, reference: Reference) -> Resolution | None:
        link = f"{self.directory}/{TAG}{name_of(reference)}"
        try:
            return Resolution(confirmed=os.lstat(link).st_mtime, key=os.readlink(link))
        except OSError:
            return None

    def remember(self, reference: Reference, resolution: Resolution) -> None:
        aside = f"{self.directory}/{files.TEMPORARY}{os.urandom(6).hex()}"
        os.symlink(resolution.key, aside)
        os.utime(aside, (resolution.confirmed, resolution.confirmed), follow_symlinks=False)
        os.rename(aside, f"{self.directory}/{TAG}{name_of(reference)}")

    def leases_of(self, entry: str) -> str:
        """The directory's mtime, which each lease moves, is the image's last use."""
        return entry

    def lease(self, key: str, lease: Lease, source: str) -> bool:
        """False if there is no such entry."""
        try:
            leases.take(self.leases_of(self.entry(key)), lease)
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        if not os.path.exists(self.file(key)):
            # A purge of old files on a scratch file system leaves the directory.
            clear(self.entry(key))
            return False
        cache_layout.convert_entry(self.entry(key), source)
        return True

    def lease_directories(self) -> list[str]:
        entries = [name for name in files.names_in(self.directory) if name.startswith(ENTRY)]
        return [self.leases_of(f"{self.directory}/{name}") for name in entries]

    def end_lease(self, lease: Lease) -> set[str]:
        """Returns the jobs that still have a lease on any image."""
        return {job for directory in self.lease_directories() for job in leases.end(directory, lease)}

    def add(
        self,
        key: str,
        fetch: Callable[[str, Callable[[], None]], None],
        source: str,
        lease: Lease,
        deadline: Deadline,
        on_wait: Callable[[str], None],
        patient: bool = True,
        finish: Callable[[str], None] = lambda _: None,
    ) -> str:
        """Fetch it once, however many ask.

        `fetch` gets the file to write, and what to call as a sign of life. `finish` gets the entry just
        before it has its name.
        """
        lock, how = ImportLock(f"{self.directory}/{IMPORT}{key}", self.mode), "imported by another job"
        with lock.waiting(patient):
            while not self.lease(key, lease, source):
                if deadline.is_over():
                    raise TimedOut(
                        "timed out waiting for another job's import", "fetch it ahead of time with `pull`"
                    )
                if not lock.try_to_take():
                    on_wait("Waiting for another job's import")
                    time.sleep(0.2)
                    continue
                try:
                    if not os.path.exists(self.file(key)):
                        fetch(file := f"{lock.work}/{file_name(key)}", lock.beat)
                        _complete(file, source)
                        finish(lock.work)
                        # Leased from the start, or another import's trimming could take it.
                        leases.take(self.leases_of(lock.work), lease)
                        os.rename(lock.work, self.entry(key))
                        how = IMPORTED
                except (OSError, Failure) as error:
                    if lock.is_ours() and not os.path.exists(self.file(key)):
                        if isinstance(error, PassingFault):
                            lock.tell_waiters(error, patient)
                        raise
                finally:
                    lock.unlock()
        if how == IMPORTED:
            self.trim()
        return how

    def images(self) -> list[Item]:
        """The squashfs files."""
        pulled = (item for item in self._items() if item.kind == "pulled")
        return [item for item in pulled if file_name(item.name.removeprefix(ENTRY)) == FILE]

    def trim(self) -> None:
        budget = in_bytes(self.budget, space_at(self.directory).capacity)
        for decision in victims(mark_cached(self._items(), time.time()), budget, "the image cache"):
            if decision.item.kind == "pulled":
                self.evict(decision.item.path)
            else:
                clear(decision.item.path)

    def evict(self, entry: str) -> None:
        """Once its name is gone nobody can lease it, so a second look then is the last word."""
        with suppress(OSError):
            aside = to_trash(entry, Deadline(CLEAR_SECONDS))
            if leases.any_runs(self.leases_of(aside)):
                os.rename(aside, entry)
            else:
                clear(aside)

    def _items(self) -> list[Item]:
        items = []
        for name in files.names_in(self.directory):
            if kind := next((kind for prefix, kind in KINDS.items() if name.startswith(prefix)), None):
                with suppress(FileNotFoundError, PermissionError):
                    items.append(self._describe(kind, name))
        return items

    def _describe(self, kind: str, name: str) -> Item:
        item = Item(kind=kind, uid=os.getuid(), directory=self.directory, name=name)
        if kind != "pulled":
            return item.replace(used=os.lstat(item.path).st_mtime)
        held = self.leases_of(item.path)
        with files.Descriptor(item.path) as entry:
            item = cache_layout.describe_entry(item, entry).replace(used=os.stat(held).st_mtime)
        return item.replace(busy="a job has a lease on it") if leases.any_runs(held) else item


def _complete(path: str, source: str) -> None:
    with open(path, "rb") as file:
        # Whatever the umask: the directories above decide who reads it.
        os.fchmod(file.fileno(), 0o644)
        # A crash must not leave a hollow file under the name.
        os.fsync(file.fileno())
    os.symlink(source, f"{os.path.dirname(path)}/{REFERENCE}")
