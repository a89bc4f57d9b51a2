"""Bounds what one user makes root hold for them. Past a bound they get plain directories, as from enroot."""

from __future__ import annotations

from collections.abc import Iterable

from enroot_lifecycle import text
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.space import space_at
from enroot_lifecycle.policy.collect import budget_of, share_of
from enroot_lifecycle.policy.facts import NAME
from enroot_lifecycle.store import backends
from enroot_lifecycle.store.backend import Source
from enroot_lifecycle.store.layout import Store
from enroot_lifecycle.store.overlay import NoOverlay

NAMED_OVERLAYS, OTHER_OVERLAYS = 128, 512


def require(source: Source, size: int = 0, entry: str = "") -> None:
    """Raise NoOverlay unless the user may have one more overlay: on the entry, or on `size` bytes to come."""
    store, uid, named = source.store, source.account.uid, source.order.owner == NAME
    overlays = store.overlays_of(uid)
    limit, which = (NAMED_OVERLAYS, "named containers") if named else (OTHER_OVERLAYS, "jobs")
    if sum((overlay.owner == NAME) == named for overlay in overlays) >= limit:
        raise NoOverlay(f"uid {uid} has {limit} overlays for {which}, which is the limit")
    # What a job stands on is free again when the job ends, so it holds nothing for a named container.
    if any(o.image == entry and (o.owner == NAME or not named) for o in overlays):
        return
    wanted = _sizes(store, [entry])
    if not (size := size + sum(wanted.values())):
        return
    # However small the share, a user's jobs can run on one image.
    if not (named or _sizes(store, (o.image for o in overlays if o.owner != NAME))):
        return
    held = _sizes(store, (overlay.image for overlay in overlays))
    pinned = sum(count for name, count in held.items() if name not in wanted)
    budget = budget_of(source.node.settings, space_at(store.top).capacity)
    users = {uid, *(user for user in store.users() if _pins_entries(store, user))}
    if pinned + size > (share := share_of(budget, users) if pinned else budget):
        raise NoOverlay(
            f"uid {uid} has overlays on {text.size(pinned)} of the store, and {text.size(size)} more"
            f" would pass their share of {text.size(share)}",
            "remove named containers, or have the admin raise store.budget",
        )


def _pins_entries(store: Store, uid: int) -> bool:
    return any(not backends.outside_the_store(str(each.image)) for each in store.overlays_of(uid))


def _sizes(store: Store, images: Iterable[str | None]) -> dict[str, int]:
    """By the entries that hold the files, so that a layer counts once. An image's own file takes none."""
    sizes: dict[str, int] = {}
    for name in set(filter(None, images)):
        meta = files.read_json(f"{store.entry(name)}/meta.json")
        if isinstance(size := meta.get("size"), int) and size:
            sizes |= meta.get("layers") or {name: size}
    return sizes
