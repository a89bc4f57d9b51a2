"""The state directory: what is where, and the notes that belong to the node and not to a job."""

from __future__ import annotations

import os

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.light import suppress, to_json
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.locks import Lock, is_held
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.paths import our_directory
from enroot_lifecycle.state import locks
from enroot_lifecycle.text import is_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NOTE_FORMAT = 1
COPIES = "records"
# When a sweep last saw a record for every live job; gone when a job may lack one.
CONFIRMED = "all-jobs-recorded"


class State:
    def __init__(self, path: str, create: bool = True) -> None:
        self.mounts = MountTable()
        self.copies_in: str | None = None  # a store, for records that a crash would take
        try:
            self.path = our_directory(path, "paths.state", self.mounts, create)
        except FileNotFoundError:
            if create:
                raise
            self.path = path
        self.lock_file = f"{self.path}/lock"

    def lock(self, name: str, deadline: Deadline, shared: bool = False) -> Lock:
        """The name is one of `state.locks`."""
        return Lock(self.lock_file, [name], deadline, f"the {name} lock", shared)

    def lock_any(self, names: list[str], deadline: Deadline, what: str) -> Lock:
        return Lock(self.lock_file, names, deadline, what)

    def lock_user(self, uid: int, deadline: Deadline) -> Lock:
        return self.lock(locks.user(uid), deadline)

    def is_locked(self, name: str) -> bool:
        return is_held(self.lock_file, name)

    def user_directory(self, uid: int, create: bool = False) -> str:
        path = f"{self.path}/users/{uid}"
        if create:
            files.make_directory(os.path.dirname(path), 0o711)
            files.make_directory(path, 0o711, reader=uid)
        return path

    def copies(self, create: bool = False) -> str | None:
        """Where records are copied, if a crash would take them and leave their containers."""
        if not self.copies_in:
            return None
        try:
            path = f"{our_directory(self.copies_in, 'paths.store', self.mounts, create)}/{COPIES}"
            if create:
                files.make_directory(path, 0o700)
        except (OSError, Failure):
            return None
        return path

    def users(self) -> list[int]:
        directories = filter(None, [f"{self.path}/users", self.copies()])
        return list({int(name) for path in directories for name in files.names_in(path) if is_number(name)})

    def latest_users(self, count: int) -> list[int]:
        """Those whose jobs came or went last."""
        times = {}
        for uid in self.users():
            with suppress(FileNotFoundError):
                times[uid] = os.stat(self.user_directory(uid)).st_mtime
        return sorted(times, key=lambda uid: -times[uid])[:count]

    def note(self, name: str) -> dict[str, Any]:
        content = files.read_json(f"{self.path}/{name}.json")
        return content if content.pop("format", None) == NOTE_FORMAT else {}

    def write_note(self, name: str, /, **content: Any) -> None:
        """No decision depends on a note being there, so a full disk is no error."""
        path = f"{self.path}/{name}.json"
        found, content = files.read_json(path), {"format": NOTE_FORMAT, **content}
        if found != content and not files.is_newer(found, NOTE_FORMAT):
            with suppress(OSError):
                files.write(path, to_json(content).encode(), mode=0o644)

    def drop_note(self, name: str) -> None:
        if self.note(name):
            files.remove(f"{self.path}/{name}.json")
