"""Watches the overlays' upper directories, for two markers.

By one, the wrapper gives up a step's container, which spares the step a start of Python. The other is that
`rm -rf` or the real enroot has emptied a named container, whose name must then be freed.
"""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import islice

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.inotify import OVERFLOW, Inotify
from enroot_lifecycle.linux.paths import Cursor, open_directory
from enroot_lifecycle.policy.facts import NAME, STEP
from enroot_lifecycle.store.layout import FORMAT, OVERLAY, Store, is_finished, read_tie
from enroot_lifecycle.text import is_number

# After the name of a step's container, beside it.
REMOVED = ".removed"
# A user can make any number, and every caller waits while they are read.
MOST_NAMES = 1000


class Watcher:
    """It reads only the store, where no user can mount anything, so it never hangs."""

    def __init__(self) -> None:
        self.inotify = Inotify()
        self.to_remount: set[int] = set()  # users
        self.to_tear_down: list[tuple[int, str]] = []
        self._torn_down: set[str] = set()
        self._watched: dict[int, str] = {}
        self._stores: list[Store] = []

    def look_at_all(self, stores: list[Store]) -> None:
        self._watched, self._stores = {}, stores
        self._torn_down = set(filter(os.path.isdir, self._torn_down))
        for store in stores:
            self._look(store.path, again=True)

    def on_change(self) -> None:
        changed = self.inotify.changed()
        # A store's first use covers it.
        with suppress(OSError, Failure):
            if any(store.again().path != store.path for store in self._stores):
                return self.look_at_all([store.again() for store in self._stores])
        numbers = self._watched if OVERFLOW in changed else changed
        for path in {self._watched[number] for number in numbers if number in self._watched}:
            self._look(path)

    def _look(self, path: str, again: bool = False) -> None:
        """At a store, a user's directory in it, or an overlay."""
        with suppress(OSError, Failure):
            if os.path.basename(path).startswith(OVERLAY):
                return self._look_at_overlay(path)
            with open_directory(path) as cursor:
                self._watched[self.inotify.watch(cursor.fd)] = path
            known = set() if again else set(self._watched.values())
            for name in files.names_in(path):
                if (is_number(name) or name.startswith(OVERLAY)) and f"{path}/{name}" not in known:
                    self._look(f"{path}/{name}", again)

    def _look_at_overlay(self, path: str) -> None:
        record = files.read_json(f"{path}/record.json") if is_finished(path) else {}
        if files.is_newer(record, FORMAT) or "place" not in record:
            return
        uid, tie = int(os.path.basename(os.path.dirname(path))), read_tie(path)
        above, name = os.path.split(tie.place if tie else record["place"])
        with open_directory(f"{path}/private/upper/{above}") as cursor:
            if record.get("owner") == NAME:
                cursor.enter(name)
                self._watched[self.inotify.watch(cursor.fd)] = path
                if _has_only_whiteouts(cursor):
                    self.to_remount.add(uid)
            elif record.get("owner") == STEP and path not in self._torn_down:
                self._watched[self.inotify.watch(cursor.fd)] = path
                if os.access(name + REMOVED, os.F_OK, dir_fd=cursor.fd, follow_symlinks=False):
                    self._torn_down.add(path)
                    self.to_tear_down.append((uid, path))


def _has_only_whiteouts(directory: Cursor) -> bool:
    """They stand for the image's files that were deleted. A wrong yes costs only a closer look."""
    found = False
    with os.scandir(f"/proc/self/fd/{directory.fd}") as entries:
        for entry in islice(entries, MOST_NAMES):
            if entry.is_symlink() or entry.is_dir() or entry.is_file():
                return False
            found = True
    return found
