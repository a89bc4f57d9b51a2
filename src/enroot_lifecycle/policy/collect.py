"""The one collector, for the store and the caches.

An entry lives while an overlay stands on it, and a cached image while a job has a lease on it. Budgets and
disk pressure only put the rest in order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from enroot_lifecycle.config.settings import Settings, in_bytes
from enroot_lifecycle.policy.facts import Decision, Item, Situation
from enroot_lifecycle.policy.plan import by_age, guard
from enroot_lifecycle.text import size

DEFAULT_BUDGET = 0.5
PIN_SECONDS = 14 * 86400
ABANDONED_SECONDS = 86400


def budget_of(settings: Settings, capacity: int) -> int:
    return in_bytes(DEFAULT_BUDGET if settings.store.budget is None else settings.store.budget, capacity)


def fold_layers(entries: Sequence[Item], pins: Collection[str | None]) -> list[Item]:
    """A layer counts as a part of the image that will keep it longest, and so goes with that one.

    Only a layer that no image lists, as after a failed pull, is judged by itself.
    """
    images = sorted((e for e in entries if e.layers), key=lambda e: (e.image not in pins, -e.last_use))
    listings = Counter(name for image in images for name in image.layers)
    folded, counted = [], set[str]()
    for image in images:
        held = sum(count for name, count in image.layers.items() if name not in counted)
        shared = sum(count for name, count in image.layers.items() if listings[name] > 1)
        inodes = (image.inodes or 0) * held // max(1, image.size or 0)
        folded.append(image.replace(size=held, inodes=inodes, shared=shared))
        counted.update(image.layers)
    for item in (each for each in entries if not each.layers):
        if item.image not in listings:
            folded.append(item)
        elif item.broken:
            folded.append(item.replace(size=0, inodes=0, busy="an image has it among its layers"))
    return folded


def mark_entries(
    entries: Iterable[Item],
    overlays: Iterable[Item],
    at_work: Collection[int],
    settings: Settings,
    situation: Situation,
) -> list[Decision]:
    """`overlays` are those that stay, and `at_work` are the users who have a live job here."""
    pins = {overlay.image: overlay for overlay in overlays}

    def decide(item: Item) -> Decision:
        kept = Decision(item=item, remove=False, reason="")
        if overlay := pins.get(item.image):
            reason = f"job {overlay.run.job} uses it" if overlay.run else "a named container uses it"
            return kept.replace(reason="; ".join(filter(None, [item.broken, reason])), held=bool(item.broken))
        if item.broken:
            return kept.replace(remove=True, reason=item.broken)
        if item.in_ram and settings.store.budget is None:
            if any(uid in at_work for uid in item.users):
                return kept.replace(spare=True, reason="a live job may want it again")
            return kept.replace(remove=True, reason="the store is in RAM, and its last job has ended")
        # A deleted account's entry is another's too, if they have used it.
        alone = situation if len(item.users) == 1 else situation.replace(deleted_owner=None)
        return by_age(kept, settings.store.idle_after, alone)

    # An idle entry is only a cache, so cleanup.min_age does not hold it when its room is needed.
    return [
        guard(decision, settings, situation.replace(slurm=None) if decision.spare else situation)
        for decision in map(decide, entries)
    ]


def mark_cached(items: Iterable[Item], now: float) -> list[Decision]:
    """For an image cache, in which other nodes may be at work."""

    def decide(item: Item) -> Decision:
        if item.kind == "pulled":
            return Decision(item=item, remove=False, spare=not item.busy, reason="")
        limit = PIN_SECONDS if item.kind == "pin" else ABANDONED_SECONDS
        return Decision(item=item, remove=now - item.last_use >= limit, reason="it was abandoned")

    return list(map(decide, items))


def victims(
    decisions: Sequence[Decision],
    budget: int,
    what: str,
    pressure: Callable[[], str | None] = lambda: None,
    newcomers: Iterable[Item] = (),
) -> Iterator[Decision]:
    """What must go from `what`, in order. `pressure` says why more must go, after each has been removed."""
    excess = sum(decision.item.size or 0 for decision in decisions if not decision.remove) - budget
    for decision in in_order_of_going(with_shares(decisions, budget, newcomers)):
        if not decision.remove:
            over = excess > 0 and decision.past_share
            if not (reason := f"{what} is over its budget of {size(budget)}" if over else pressure()):
                return
            excess -= decision.item.size or 0
            decision = decision.replace(remove=True, reason=reason, due=None)
        yield decision


def in_order_of_going(decisions: Iterable[Decision]) -> list[Decision]:
    """What goes anyway, then what is furthest past a share, and among equals the least recently used."""
    candidates = (decision for decision in decisions if decision.remove or decision.spare)
    return sorted(candidates, key=lambda d: (not d.remove, -d.past_share, d.item.last_use))


def share_of(budget: int, users: Collection[int]) -> int:
    return budget // max(1, len(users))


def with_shares(decisions: Sequence[Decision], budget: int, newcomers: Iterable[Item] = ()) -> list[Decision]:
    """Fill each user's equal share of the budget: with what is in use first, and then the latest used.

    `newcomers` are the entries that are being made.
    """
    staying = [decision for decision in decisions if not decision.remove]
    staying += [Decision(item=item, remove=False, reason="") for item in newcomers]
    users = {uid for decision in staying for uid in decision.item.users}
    past: dict[str, list[int]] = {}
    for uid in users:
        excess = -share_of(budget, users)
        theirs = (decision for decision in staying if uid in decision.item.users)
        for decision in sorted(theirs, key=lambda d: (d.spare, -d.item.users[uid])):
            excess += decision.item.size or 0
            past.setdefault(decision.item.path, []).append(max(0, excess))
    return [d.replace(past_share=min(past.get(d.item.path, [d.past_share]))) for d in decisions]


def over_share(decisions: Sequence[Decision], budget: int) -> set[int]:
    """The users whose overlays stand on more than their share of the budget."""
    sizes = {d.item.image: d.item.size or 0 for d in decisions if d.item.kind == "image"}
    overlays = (d.item for d in decisions if d.item.kind == "overlay" and not d.remove)
    pinned: Counter[int] = Counter()
    for uid, entry in {(overlay.uid, overlay.image) for overlay in overlays if overlay.image in sizes}:
        pinned[uid] += sizes[entry]
    return {uid for uid, held in pinned.items() if held > share_of(budget, pinned)}
