"""Removal in the store, which no user can reach, and so is root's work."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import GLANCE_SECONDS, Deadline
from enroot_lifecycle.linux.files import TRASH
from enroot_lifecycle.linux.space import Amount, space_at
from enroot_lifecycle.policy import collect, space
from enroot_lifecycle.policy.facts import Decision, Item
from enroot_lifecycle.state import locks, notices, records
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import backends, cover, entries, legacy, overlay, unmounting
from enroot_lifecycle.store.layout import LAYERS, USE, Store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# For clearing up after work whose own time has run out.
TIDY_SECONDS = 5
CLAIMS = "room"


def claims_on(state: State, device: int) -> dict[str, Any]:
    """Each `SpaceClaim` on the disk, the earliest first."""
    claims = notices.posted(state, CLAIMS)
    return {token: claim for token, claim in claims.items() if claim["device"] == device}


def _entry_to_come(uid: int, size: int) -> Item:
    return Item(kind="image", uid=uid, directory="", name="", size=size, users={uid: time.time()})


def _to_trash(path: str, deadline: Deadline) -> None:
    # A prolog whose image is in the store removes nothing, and need not load what runs programs.
    from enroot_lifecycle.linux import removal

    removal.to_trash(path, deadline)


class Collector:
    def __init__(self, node: Node, store: Store) -> None:
        self.node, self.store, self.settings = node, store, node.settings

    def discard(self, decisions: Iterable[Decision], deadline: Deadline) -> None:
        """Move those that lie in this store to its trash."""
        held: dict[int, list[int]] = {}
        for decision in decisions:
            item, began = decision.item, time.monotonic()
            if not (item.image and item.path.startswith(tuple(f"{each}/" for each in self.store.layouts))):
                continue
            others = {uid: entries.source_for(self.store, uid, item) for uid in item.users if uid != item.uid}
            try:
                if item.kind == "overlay":
                    self._take_down(item.path, held.setdefault(item.uid, []), deadline)
                elif not self._discard_entry(item, deadline):
                    continue
            except (OSError, Failure) as error:
                self.node.log_failure(item.uid, decision.job, item.path, explain(error).message)
            else:
                self.node.log_removed(decision, time.monotonic() - began)
                for uid, source in others.items():
                    name = source or item.name
                    self.node.journal.log(uid, None, "removed", name, decision.reason, kind="image")
        for uid, descriptors in held.items():
            unmounting.let_go(self.node.state, uid, descriptors)

    def abandon(self, path: str) -> None:
        """Remove an overlay that never got a name. What this leaves, an epilog or a sweep takes."""
        held: list[int] = []
        uid, deadline = int(os.path.basename(os.path.dirname(path))), Deadline(TIDY_SECONDS)
        with suppress(OSError, Failure):
            self._take_down(path, held, deadline)
        unmounting.let_go(self.node.state, uid, held)
        self.empty_trash([uid], deadline, quietly=True)

    def _take_down(self, path: str, held: list[int], deadline: Deadline) -> None:
        overlay.unmount(path, held)
        if (item := self.store.overlay_at(0, path)) and (name := backends.outside_the_store(str(item.image))):
            backends.load(name).collect(path)
        if os.path.lexists(path):
            _to_trash(path, deadline)

    def _discard_entry(self, item: Item, deadline: Deadline) -> bool:
        assert item.image
        try:
            # Another collector may be taking it. To pass on at once would cost a second entry for nothing.
            lock = self.node.state.lock(locks.image(item.image), deadline.within(GLANCE_SECONDS))
        except TimedOut:
            # Somebody wants it again.
            return False
        with lock, self.node.state.lock(locks.edit(LAYERS), deadline.plus(TIDY_SECONDS)):
            layers = self.store.layers_of(item.image)
            if item.kind == "image" and item.image in self.store.pins() | self.store.listed_layers():
                return False
            if not self._remove(item.path, item.image, math.inf if item.broken else item.last_use, deadline):
                return False
            for name in set(layers) - self.store.listed_layers() if layers else ():
                self._remove(self.store.entry(name), name, item.last_use, deadline)
            return True

    def _remove(self, path: str, name: str, last_use: float, deadline: Deadline) -> bool:
        """Unless somebody has used it since then."""
        notes = [f"{self.store.directory(uid)}/{USE}{name}" for uid in self.store.users()]
        notes = list(filter(os.path.lexists, notes))
        if any(os.lstat(note).st_mtime > last_use for note in notes):
            return False
        if there := os.path.lexists(path):
            legacy.unbind(path)
            _to_trash(path, deadline)
        cover.forget(path)
        for note in notes:
            files.remove(note)
        return there or bool(notes)

    def empty_trash(self, uids: Iterable[int], deadline: Deadline, quietly: bool = False) -> None:
        from enroot_lifecycle.store.trash import delete_trash

        for uid in uids:
            for directory in self.store.directories(uid):
                names = [name for name in files.names_in(directory) if name.startswith(TRASH)]
                delete_trash(self.node, uid, directory, names, None, deadline, quietly)

    def evict(self, decisions: Sequence[Decision], deadline: Deadline) -> None:
        self.discard(decisions, deadline)
        self.empty_trash({0, *(decision.item.uid for decision in decisions)} if decisions else (), deadline)

    def collect(self, deadline: Deadline, wanted: Amount | None = None) -> bool:
        """Remove the entries that are due, then those past the budget, then those whose room is needed.

        Returns whether the disk's margin is now free, with `wanted` besides.
        """
        claims = claims_on(self.node.state, os.stat(self.store.top).st_dev).values()
        newcomers = [_entry_to_come(claim["uid"], claim["size"]) for claim in claims if "uid" in claim]

        def pressure() -> str | None:
            if space.below_margin(space_at(self.store.top), wanted or Amount()):
                return "a new container needs the room" if newcomers else "the disk is nearly full"
            return None

        # In this order, so that what another collector takes meanwhile is either judged or in the trash.
        judged = self.judge()
        self.empty_trash(self.store.users() if pressure() else [0], deadline, quietly=not pressure())
        budget = collect.budget_of(self.settings, space_at(self.store.top).capacity)
        for decision in collect.victims(judged, budget, "the store", pressure, newcomers):
            if deadline.is_over():
                break
            self.evict([decision], deadline)
        return not pressure()

    def judge(self) -> list[Decision]:
        state, users = self.node.state, self.store.users()
        found = entries.every_entry(self.store)
        overlays = [item for uid in users for item in self.store.items(uid, state) if item.kind == "overlay"]
        at_work = {uid for uid in users if self.store.in_ram and records.live(state, uid, self.node.boot)}
        return collect.mark_entries(found, overlays, at_work, self.settings, self.node.situation())
