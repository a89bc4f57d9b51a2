"""Which entries of the store go. An entry lives while any user's overlay stands on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from enroot_lifecycle.config.settings import Settings, in_bytes
from enroot_lifecycle.policy.facts import Decision, Item, Situation, key_of
from enroot_lifecycle.policy.plan import by_age, guard
from enroot_lifecycle.text import size

DEFAULT_BUDGET = 0.5


def budget_of(settings: Settings, capacity: int) -> int:
    return in_bytes(DEFAULT_BUDGET if settings.store.budget is None else settings.store.budget, capacity)


def is_pinned(entry: str | None, pins: Collection[str | None]) -> bool:
    """An overlay of version 1 names only the image, and so holds every copy of it."""
    return entry in pins or key_of(entry or "") in pins


def judge(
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
        if is_pinned(item.image, pins):
            run = (pins.get(item.image) or pins[key_of(item.image or "")]).run
            reason = f"job {run.job} uses it" if run else "a named container uses it"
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


def share_of(budget: int, users: Collection[int]) -> int:
    return budget // max(1, len(users))


def over_share(decisions: Sequence[Decision], budget: int) -> set[int]:
    """The users whose overlays stand on more than their share of the budget."""
    sizes = {d.item.image: d.item.size or 0 for d in decisions if d.item.kind == "image"}
    overlays = (d.item for d in decisions if d.item.kind == "overlay" and not d.remove)
    pinned: Counter[int] = Counter()
    for uid, entry in {(overlay.uid, overlay.image) for overlay in overlays if overlay.image in sizes}:
        pinned[uid] += sizes[entry]
    return {uid for uid, held in pinned.items() if held > share_of(budget, pinned)}


def with_shares(decisions: Sequence[Decision], budget: int, newcomer: Item | None = None) -> list[Decision]:
    """Mark what each user's equal share of the budget covers: what is in use first, then the latest used.

    `newcomer` is an entry that is about to be made.
    """
    staying = [decision for decision in decisions if not decision.remove]
    staying += [Decision(item=newcomer, remove=False, reason="")] if newcomer else []
    users = {uid for decision in staying for uid in decision.item.users}
    covered = set()
    for uid in users:
        left = share_of(budget, users)
        theirs = (decision for decision in staying if uid in decision.item.users)
        for decision in sorted(theirs, key=lambda d: (d.spare, -d.item.users[uid])):
            if (left := left - (decision.item.size or 0)) >= 0:
                covered.add(decision.item.path)
    return [decision.replace(share=decision.item.path in covered) for decision in decisions]


def over_budget(decisions: Sequence[Decision], budget: int) -> list[Decision]:
    """The further removals. Nothing within a share goes, and the user who holds the most loses first."""
    staying = [decision for decision in with_shares(decisions, budget) if not decision.remove]
    excess, chosen = sum(decision.item.size or 0 for decision in staying) - budget, []
    held: Counter[int] = Counter()
    for decision in staying:
        held.update(dict.fromkeys(decision.item.users, decision.item.size or 0))

    def turn(decision: Decision) -> tuple[float, float]:
        return -min((held[uid] for uid in decision.item.users), default=float("inf")), decision.item.last_use

    candidates = [decision for decision in staying if decision.spare and not decision.share]
    while excess > 0 and candidates:
        candidates.sort(key=turn)
        item = (decision := candidates.pop(0)).item
        held.subtract(dict.fromkeys(item.users, item.size or 0))
        excess -= item.size or 0
        chosen.append(
            decision.replace(remove=True, due=None, reason=f"the store is over its budget of {size(budget)}")
        )
    return chosen
