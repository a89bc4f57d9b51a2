"""What goes early, to relieve a full disk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce

from enroot_lifecycle.config.settings import Cleanup
from enroot_lifecycle.linux.space import Amount, Reserve, Space, beyond, lacking
from enroot_lifecycle.policy.collect import in_order_of_going
from enroot_lifecycle.policy.facts import Decision, Item

MARGIN = Reserve(percent=10, size=64 << 30, inodes=500_000)
# In a second.
FASTEST = Amount(size=16 << 30, inodes=1_000_000)
SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 1.0


def excess(space: Space, rules: Cleanup) -> Amount:
    """What must be freed: nothing below the high watermark, and from there all above the low one."""

    def over(used: int, capacity: int) -> int:
        return used - int(capacity * rules.low_watermark) if used > capacity * rules.high_watermark else 0

    return Amount(size=over(space.used, space.capacity), inodes=over(space.used_inodes, space.inode_capacity))


def below_margin(space: Space, wanted: Amount) -> Amount:
    """What idle entries must free at once. A running job has the margin to write into meanwhile."""
    return lacking(space, wanted, MARGIN)


def seconds_to_margin(space: Space) -> float:
    """How long the fastest writer would take to get there, within reason."""
    spare = beyond(space, MARGIN)
    inodes = spare.inodes / FASTEST.inodes if space.inode_capacity else LONGEST_PAUSE
    return max(SHORTEST_PAUSE, min(spare.size / FASTEST.size, inodes, LONGEST_PAUSE))


def known_amount(item: Item) -> Amount:
    return Amount(size=item.size or 0, inodes=item.inodes or 0)


def make_room(
    decisions: Iterable[Decision],
    need: Amount,
    reason: str,
    amount_of: Callable[[Item], Amount] = known_amount,
    bearable: Amount | None = None,
    over_share: Collection[int] = (),
) -> tuple[list[Decision], Amount]:
    """The further removals that meet the need, and the shortfall.

    What can be made again goes first. Named containers cannot, so each goes only if it helps: see
    `_Containers`. A shortfall of up to `bearable` ends the pressure; without that, every byte helps.
    """
    decisions, chosen = list(decisions), []
    for decision in in_order_of_going(decisions):
        if need and (decision.remove or decision.item.kind not in ("container", "overlay")):
            need = need.minus(amount_of(decision.item))
            if not decision.remove:
                chosen.append(decision)
    if need:
        last_resort, need = _Containers(decisions, amount_of).choose(need, bearable, over_share)
        chosen += last_resort
    return [decision.replace(remove=True, reason=reason, due=None) for decision in chosen], need


class _Containers:
    """A container takes along its other names, its overlay, and an entry that no other overlay stands on."""

    def __init__(self, decisions: Sequence[Decision], amount_of: Callable[[Item], Amount]) -> None:
        staying = [decision for decision in decisions if not decision.remove]
        overlays = {d.item.target: d for d in staying if d.item.kind == "overlay"}
        self.amount_of, self.pins = amount_of, Counter(d.item.image for d in overlays.values())
        self.entries = {
            d.item.image: d for d in staying if d.item.kind == "image" and not (d.spare or d.item.busy)
        }
        groups: dict[str | None, list[Decision]] = {}
        for decision in (d for d in staying if d.item.kind == "container"):
            # The name alone frees nothing, if its overlay lies on another disk.
            if not (item := decision.item).owner or item.target in overlays:
                groups.setdefault(item.target if item.owner else item.path, []).append(decision)
        whole = ([*names, *filter(None, [overlays.get(key)])] for key, names in groups.items())
        self.groups = [group for group in whole if all(decision.spare for decision in group)]

    def choose(
        self, need: Amount, bearable: Amount | None, over_share: Collection[int]
    ) -> tuple[list[Decision], Amount]:
        """Take from those who are over their share first, and then put back whatever makes no difference."""

        def turn(group: list[Decision]) -> tuple[bool, float]:
            last_use = max(d.item.last_use for d in group if d.item.kind == "container")
            return group[0].item.uid not in over_share, last_use

        taken, freed = [], Amount()
        for group in sorted(self.groups, key=turn):
            if not need.minus(freed):
                break
            self.pins[group[-1].item.image] -= 1
            taken.append(group)
            freed = freed.plus(self._frees(group))
        shortfall = need.minus(freed)
        in_vain = bearable is not None and bool(shortfall.minus(bearable))
        going: list[list[Decision]] = []
        for group in reversed(taken):
            without = freed.minus(self._frees(group))
            helps = need.minus(without) != shortfall
            # If the disk stays too full whatever goes, only what root holds beyond a share is taken back.
            if (group[0].item.uid in over_share and self._entry(group)) if in_vain else helps:
                going.insert(0, group)
            else:
                self.pins[group[-1].item.image] += 1
                freed = without
        entries = {entry.item.path: entry for group in going if (entry := self._entry(group))}
        return [*(decision for group in going for decision in group), *entries.values()], need.minus(freed)

    def _entry(self, group: list[Decision]) -> Decision | None:
        """The one that the group's overlay stands on, if all that stand on it are taken."""
        last = group[-1].item
        return self.entries.get(last.image) if last.kind == "overlay" and not self.pins[last.image] else None

    def _frees(self, group: list[Decision]) -> Amount:
        parts = (self.amount_of(d.item) for d in filter(None, [*group, self._entry(group)]))
        return reduce(Amount.plus, parts)
