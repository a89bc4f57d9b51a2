"""Finds an image's entry in the store, or makes it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.images.image import Image
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import JOB, Item, Run
from enroot_lifecycle.provision import turns
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import cover, entries, overlay
from enroot_lifecycle.store.layout import IMAGE, MOUNTS, Store, image_lock, overlay_lock
from enroot_lifecycle.store.overlay import NoOverlay
from enroot_lifecycle.store.source import node_key, own_key
from enroot_lifecycle.store.views import BUILDER

TIDY_SECONDS = 5


class Stock:
    """One user's way to the entry of one open image."""

    def __init__(self, node: Node, account: Account, image: Image, deadline: Deadline) -> None:
        self.node, self.account, self.image, self.deadline = node, account, image, deadline
        try:
            self.binds = Binds(node.settings.enroot.program, node.state.mounts)
            if source := self.binds.above(MOUNTS):
                raise Failure(f"enroot binds {source} without recursion, and overlays would lie below it")
            self.store = cover.keep_up(node, Store.make(node.settings.paths, node.state), self.binds)
            self.store.directory(account.uid, create=True)
        except (OSError, Failure) as error:
            raise NoOverlay(explain(error).message) from None
        self.shared_key, self.own_key = node_key(image), own_key(image, account)
        self.keys = [key for key in (self.shared_key, self.own_key) if key]
        self.notes: list[str] = []
        self.unpacked = self.idle = False
        self.before_unpacking: Callable[[], None] = lambda: None
        self.on_progress: Callable[[int], None] | None = None

    @contextmanager
    def entry(self, run: Run) -> Iterator[Item]:
        """A whole entry, which stays for the length of the block.

        Nothing that runs under the lock has a user's uid, so no user can stall another's wait for it.
        """
        for key in self.keys:
            if self._may_have(key):
                with self._locked(key):
                    if found := self._find(key):
                        yield found
                        return
        self.before_unpacking()
        key = self._first_that_works(run)
        found = None
        try:
            with self._locked(key, unpacking=True):
                yield (found := self._find(key) or self._build(key))
        finally:
            if not found:
                self._delete_remains()

    def has_entry(self) -> bool:
        return any(map(self._may_have, self.keys))

    def _may_have(self, key: str) -> bool:
        return bool(self.store.copies_of(key)) or os.path.isdir(self._old_entry(key))

    @contextmanager
    def _locked(self, key: str, unpacking: bool = False) -> Iterator[None]:
        state, deadline = self.node.state, Deadline(0) if self.idle else self.deadline
        began = time.monotonic()
        with ExitStack() as held:
            # This tells whoever is unpacking the image that somebody waits for it.
            with nullcontext() if self.idle else state.lock(f"wanted {key}", deadline, shared=True):
                # Before the image's lock: a user can hold up their own turns, and so must stall nobody else.
                if unpacking and self.idle:
                    held.enter_context(state.lock(f"unpacking {self.account.uid} idle", deadline))
                elif unpacking:
                    held.enter_context(turns.users_turn(state, self.account.uid, key, deadline))
                # Checking an entry can take long, and changes it only if it is of version 1.
                shared = not (unpacking or os.path.isdir(self._old_entry(key)))
                held.enter_context(state.lock(image_lock(key), deadline, shared))
            if (waited := time.monotonic() - began) >= 1:
                self.notes.append(f"waited {waited:.0f}s for another unpacking")
            yield

    def _old_entry(self, key: str) -> str:
        return f"{self.store.old_path}/{self.account.uid}/{IMAGE}{key}"

    def _find(self, key: str) -> Item | None:
        paths = [
            *map(self.store.entry, self.store.copies_of(key)),
            *filter(os.path.isdir, [self._old_entry(key)]),
        ]
        for path in paths:
            found = entries.describe(self.store, path, thorough=not cover.has_shielded(self.store, path))
            if found.busy:
                raise NoOverlay(f"cannot use the store's entry: {found.busy}")
            if not found.broken and found.directory != self.store.images:
                from enroot_lifecycle.store.build import migrate

                # A rename cannot go from one mount of the store to another.
                movable = found.replace(
                    directory=self.store.top + found.directory.removeprefix(self.store.place)
                )
                try:
                    found = entries.describe(
                        self.store, migrate(self.store, movable, self.account, self.deadline)
                    )
                except (OSError, Failure) as error:
                    found = found.replace(broken=explain(error).message)
            if not found.broken:
                cover.note_whole(self.store, found.path)
                entries.note_use(self.store, self.account.uid, found, self.image.shown)
                return found
            if (note := f"the store's earlier copy is not used, since {found.broken}") not in self.notes:
                self.notes.append(note)
        return None

    def _first_that_works(self, run: Run) -> str:
        for key in self.keys:
            path = overlay.new_path(self.store.directory(self.account.uid), run, "probe", JOB)
            try:
                with self.building(path):
                    overlay.probe(path, self.account, self._owner(key))
                    self.take_down(path)
                return key
            except NoOverlay as error:
                if key == self.own_key:
                    raise
                self.notes.append(
                    f"unpacked for this user alone, since the node has no idmapped mounts: {error.message}"
                )
        raise AssertionError

    def _owner(self, key: str) -> Account:
        return self.account if key == self.own_key else BUILDER

    def _build(self, key: str) -> Item:
        from enroot_lifecycle.config.limits import limits_of
        from enroot_lifecycle.provision.room import Room
        from enroot_lifecycle.store.build import build

        node, uid, image = self.node, self.account.uid, self.image
        is_wanted = partial(node.state.is_locked, f"wanted {key}")
        # Nobody should wait for work that gets only idle time: they start again at full speed.
        deadline = (
            Deadline(self.deadline.left(), lambda: not is_wanted())
            if self.idle
            else self.deadline.or_while(is_wanted)
        )
        room = Room(node, uid, image.path, self.store.images, deadline)
        room.on_progress, limits = self.on_progress, limits_of(node.settings).replace(idle=self.idle)
        with turns.nodes_turn(node.state, deadline, self.idle):
            path = build(self.store, key, image, self._owner(key), limits, room, deadline)
        self.unpacked = True
        if (made := entries.describe(self.store, path)).broken:
            raise NoOverlay("files were deleted from the image's copy in the store while it was made")
        cover.note_whole(self.store, path)
        entries.note_use(self.store, uid, made, image.shown)
        return made

    def _delete_remains(self) -> None:
        """Of unpackings that failed or were killed. A step that unpacks its own copy needs their room."""
        from enroot_lifecycle.cleanup.collector import Collector

        Collector(self.node, self.store).empty_trash([0], self._time_to_tidy(), quietly=True)

    def _time_to_tidy(self) -> Deadline:
        return Deadline(max(self.deadline.left(), TIDY_SECONDS))

    @contextmanager
    def building(self, path: str) -> Iterator[None]:
        """For the making of an overlay, which leaves nothing if it fails."""
        with self.node.state.lock(overlay_lock(path), self.deadline):
            try:
                yield
            except (OSError, Failure) as error:
                self.take_down(path)
                if isinstance(error, TimedOut) and not self.deadline.left():
                    raise
                raise NoOverlay(explain(error).message) from None

    def take_down(self, path: str) -> None:
        from enroot_lifecycle.cleanup.collector import Collector

        collector, deadline = Collector(self.node, self.store), Deadline(TIDY_SECONDS)
        collector.take_down(path, deadline)
        collector.empty_trash([self.account.uid], deadline, quietly=True)

    def trim(self) -> None:
        from enroot_lifecycle.cleanup.collector import Collector

        self._delete_remains()
        Collector(self.node, self.store).trim(self._time_to_tidy())
