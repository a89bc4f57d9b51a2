"""Removes some of a user's things between their hooks, by the plan that an epilog or a sweep follows."""

from collections.abc import Callable, Collection

from enroot_lifecycle.cleanup import reclaim
from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import Decision, Record
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.collector import TIDY_SECONDS

Choose = Callable[[Decision], Decision | None]


def remove(node: Node, owner: Owner, choose: Choose, seconds: float, given_up: Collection[str] = ()) -> None:
    """The plan keeps an overlay that a process or a link still holds, even one that is `given_up`."""
    deadline = Deadline(seconds)
    with node.state.lock_user(owner.account.uid, deadline):
        observer, situation = Observer(node), node.situation().replace(given_up=given_up)
        inventory = observer.inventory(owner)
        planned = reclaim.move_to_trash(observer, owner, inventory, situation, deadline, choose)
    reclaim.finish(observer, owner, planned, deadline)


def clear_up(node: Node, account: Account, record: Record) -> None:
    """Remove what failed work has left, and all that is the job's if it has ended meanwhile."""

    def of_this_work(decision: Decision) -> Decision | None:
        ours = decision.job == record.run.job or decision.item.kind in ("staging", "trash")
        return decision if decision.remove and ours else None

    remove(node, Owner.of(record).replace(account=account), of_this_work, TIDY_SECONDS)
