"""Bounds what one user makes root hold for them. Past a bound they get plain directories, as from enroot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from enroot_lifecycle import text
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.space import space_at
from enroot_lifecycle.policy.collect import budget_of, share_of
from enroot_lifecycle.policy.facts import NAME
from enroot_lifecycle.state import locks
from enroot_lifecycle.store import backends
from enroot_lifecycle.store.backend import Source
from enroot_lifecycle.store.overlay import NoOverlay

NAMED_OVERLAYS, OTHER_OVERLAYS = 128, 512


class Share:
    """That of one user, who wants one more overlay."""

    def __init__(self, source: Source) -> None:
        self.node, self.store, self.deadline = source.node, source.store, source.deadline
        self.uid, self.named = source.account.uid, source.order.owner == NAME

    @contextmanager
    def taking(self, entry: str) -> Iterator[None]:
        """For a block that makes the overlay's directory, from when on it counts."""
        with self.node.state.lock(locks.edit(f"share {self.uid}"), self.deadline):
            self.require(entry=entry)
            yield

    def require(self, size: int = 0, entry: str = "") -> None:
        """Raise NoOverlay unless they may also stand on the entry, or on `size` bytes yet to come."""
        overlays = self.store.overlays_of(self.uid)
        limit, which = (NAMED_OVERLAYS, "named containers") if self.named else (OTHER_OVERLAYS, "jobs")
        if sum((overlay.owner == NAME) == self.named for overlay in overlays) >= limit:
            raise NoOverlay(f"uid {self.uid} has {limit} overlays for {which}, which is the limit")
        # What a job stands on is free again when the job ends, so it holds nothing for a named container.
        if any(o.image == entry and (o.owner == NAME or not self.named) for o in overlays):
            return
        wanted = self._sizes([entry])
        if not (size := size + sum(wanted.values())):
            return
        # However small the share, a user's jobs can run on one image.
        if not (self.named or self._sizes(o.image for o in overlays if o.owner != NAME)):
            return
        held = self._sizes(overlay.image for overlay in overlays)
        pinned = sum(count for name, count in held.items() if name not in wanted)
        budget = budget_of(self.node.settings, space_at(self.store.top).capacity)
        users = {self.uid, *filter(self._pins_entries, self.store.users())}
        if pinned + size > (share := share_of(budget, users) if pinned else budget):
            raise NoOverlay(
                f"uid {self.uid} has overlays on {text.size(pinned)} of the store, and {text.size(size)} more"
                f" would pass their share of {text.size(share)}",
                "remove named containers, or have the admin raise store.budget",
            )

    def _pins_entries(self, uid: int) -> bool:
        return any(not backends.outside_the_store(str(each.image)) for each in self.store.overlays_of(uid))

    def _sizes(self, images: Iterable[str | None]) -> dict[str, int]:
        """By the entries that hold the files, so that a layer counts once. An image's own file takes none."""
        sizes: dict[str, int] = {}
        for name in set(filter(None, images)):
            meta = files.read_json(f"{self.store.entry(name)}/meta.json")
            if isinstance(size := meta.get("size"), int) and size:
                sizes |= meta.get("layers") or {name: size}
        return sizes
