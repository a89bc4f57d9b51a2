"""Idle entries are a cache, so they give way when the disk fills, whoever fills it."""

from __future__ import annotations

from enroot_lifecycle.cleanup.collector import Collector
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import Amount, space_at
from enroot_lifecycle.policy import entries as policy
from enroot_lifecycle.policy import space
from enroot_lifecycle.policy.facts import Item
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.layout import Store

FILLING = "the disk is nearly full"


def give_way(
    node: Node,
    store: Store,
    deadline: Deadline,
    reason: str = FILLING,
    wanted: Amount | None = None,
    newcomer: Item | None = None,
) -> bool:
    """Evict, one entry at a time, until the margin is free and `wanted` besides. False if it never is."""

    def is_short() -> bool:
        return bool(space.below_margin(space_at(store.top), wanted or Amount()))

    if not is_short():
        return True
    collector = Collector(node, store)
    collector.empty_trash(store.users(), deadline)
    judged = policy.with_shares(collector.judge(), collector.budget(), newcomer)
    for decision in space.in_order_of_going(judged):
        if not (is_short() and deadline.left()):
            break
        going = decision if decision.remove else decision.replace(remove=True, reason=reason, due=None)
        collector.evict([going], deadline)
    return not is_short()
