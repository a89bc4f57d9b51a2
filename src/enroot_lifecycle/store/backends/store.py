"""An image that is unpacked into the store once, for all its later containers."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import NAME, Item
from enroot_lifecycle.state import locks
from enroot_lifecycle.store import cover, entries, legacy, overlay, slots
from enroot_lifecycle.store.backend import Backend, Entry, Image, Source
from enroot_lifecycle.store.build import build
from enroot_lifecycle.store.claims import SpaceClaim
from enroot_lifecycle.store.collector import TIDY_SECONDS
from enroot_lifecycle.store.idmap import BUILDER
from enroot_lifecycle.store.overlay import NoOverlay
from enroot_lifecycle.store.share import Share


class Unpacked(Backend):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.store, self.order = source.store, source.order
        self.keys = [key for key in (source.shared_key, source.own_key) if key]

    @contextmanager
    def prepare(self) -> Iterator[Image]:
        """Nothing that runs under the image's lock has a user's uid, so no user can stall another's wait."""
        source = self.source
        legacy.convert_entry(self.node, self.store, self.account.uid, source.own_key, source.deadline)
        for key in filter(self.store.copies_of, self.keys):
            with self._locked(key):
                if image := self._find(key):
                    yield image
                    return
        self.order.require_unpacking(self.file)
        # An image's files take no less than the image does.
        Share(source).require(self.file.size)
        key, image = self._first_that_works(), None
        try:
            with self._locked(key, unpacking=True):
                yield (image := self._find(key) or self._build(key))
        finally:
            if not image:
                # A step that unpacks its own copy needs the room of what has failed.
                deadline = Deadline(max(source.deadline.left(), TIDY_SECONDS))
                source.collector.empty_trash([0], deadline, quietly=True)

    def finish(self, image: Image) -> None:
        self.node.journal.count(f"store_lookups {'miss' if image.is_new else 'hit'}")
        if self.order.owner == NAME:
            entries.make_durable_soon(
                self.node.state, self.account.uid, self.store.entry(image.entries[0].name)
            )

    def has_entry(self) -> bool:
        return any(map(self.store.copies_of, self.keys))

    @contextmanager
    def _locked(self, key: str, unpacking: bool = False) -> Iterator[None]:
        state, idle, began = self.node.state, self.order.idle, time.monotonic()
        deadline = Deadline(0) if idle else self.source.deadline
        with ExitStack() as held:
            with nullcontext() if idle else state.lock(locks.wanted(key), deadline, shared=True):
                # Before the image's lock: a user can hold up their own slots, and so must stall nobody else.
                if unpacking:
                    held.enter_context(slots.of_user(state, self.account.uid, key, deadline, idle))
                held.enter_context(state.lock(locks.image(key), deadline, shared=not unpacking))
            if (waited := time.monotonic() - began) >= 1:
                self.source.notes.append(f"waited {waited:.0f}s for another unpacking")
            yield

    def _find(self, key: str) -> Image | None:
        for path in map(self.store.entry, self.store.copies_of(key)):
            found = entries.describe(self.store, path, thorough=not cover.is_checked(self.store, path))
            if found.busy:
                raise NoOverlay(f"cannot use the store's entry: {found.busy}")
            if not found.broken:
                return self._use(found, is_new=False)
            if (
                note := f"the store's earlier copy is not used, since {found.broken}"
            ) not in self.source.notes:
                self.source.notes.append(note)
        return None

    def _use(self, entry: Item, is_new: bool) -> Image:
        assert entry.image
        cover.note_checked(self.store, entry.path)
        entries.note_use(self.store, self.account.uid, entry, self.file.shown)
        return Image(
            entries=[Entry(name=entry.image, path=entries.tree_of(entry.path))],
            description=f"{self.file.shown}, {'unpacked into the store' if is_new else 'in the store'}",
            is_new=is_new,
            size=entry.size,
            unpack_seconds=entry.unpack_seconds,
        )

    def _first_that_works(self) -> str:
        try:
            self._probe(self.keys[0])
            return self.keys[0]
        except NoOverlay as error:
            if len(self.keys) == 1:
                raise
            lack = f"the node has no idmapped mounts: {error.message}"
        self._probe(self.keys[1])
        self.source.notes.append(f"unpacked for this user alone, since {lack}")
        return self.keys[1]

    def _probe(self, key: str) -> None:
        with self.source.new_overlay("probe", keep=False) as path:
            overlay.probe(path, self.account, self._owner(key))

    def _owner(self, key: str) -> Account:
        return self.account if key == self.source.own_key else BUILDER

    def _build(self, key: str) -> Image:
        node, idle, deadline = self.node, self.order.idle, self.source.deadline
        is_wanted = partial(node.state.is_locked, locks.wanted(key))
        # Nobody should wait for work that gets only idle time: they start again at full speed.
        deadline = (
            Deadline(deadline.left(), lambda: not is_wanted()) if idle else deadline.or_while(is_wanted)
        )
        claim = SpaceClaim(node, self.account.uid, self.file.path, self.store.images, deadline)
        claim.on_progress, limits = self.order.on_progress, limits_of(node.settings).replace(idle=idle)
        with slots.of_node(node.state, deadline, idle):
            path = build(self.store, key, self.file, self._owner(key), limits, claim, deadline)
        if (made := entries.describe(self.store, path)).broken:
            raise NoOverlay("files were deleted from the image's copy in the store while it was made")
        return self._use(made, is_new=True)


BACKEND = Unpacked
