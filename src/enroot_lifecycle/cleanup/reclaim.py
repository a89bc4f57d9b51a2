"""Removes one user's things: the last look and the renames under their lock, the deleting after it."""

from __future__ import annotations

from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.errors import TimedOut
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy import ownership
from enroot_lifecycle.policy.facts import Decision, Inventory, Situation
from enroot_lifecycle.policy.plan import Plan, plan
from enroot_lifecycle.state import locks, records
from enroot_lifecycle.state.node import Node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

STARTED_AGAIN = (
    "it was there before the job and was started again; Pyxis ignores --container-image for such a name"
)


def as_planned(decision: Decision) -> Decision | None:
    return decision if decision.remove else None


def save_ended(node: Node, inventory: Inventory, job: int) -> None:
    """Before anything is removed, so that whoever comes after a kill knows what was the job's."""
    for record in inventory.records:
        if record.run.job == job and not (record.live or record.foreign):
            # Pyxis asks nobody before it uses a container that is there, so nothing else has logged these.
            names = ownership.started_again(record, inventory.items)
            if names and records.is_live(node.state, record):
                for name in names:
                    node.journal.log(record.uid, job, "found", name, STARTED_AGAIN, strategy="found")
            records.end(node.state, record)


def move_to_trash(
    observer: Observer,
    owner: Owner,
    inventory: Inventory,
    situation: Situation,
    deadline: Deadline,
    choose: Callable[[Decision], Decision | None] = as_planned,
) -> Plan:
    """Take away the names of what `choose` picks from the plan. The caller holds the user's lock."""
    node = observer.node
    planned = plan(inventory, node.settings, situation)
    for record in planned.dead:
        records.end(node.state, record)
    if any(d.item.kind != "trash" and (d.remove or choose(d)) for d in planned.decisions):
        from enroot_lifecycle.cleanup import act
        from enroot_lifecycle.linux.processes import Usage

        usage = Usage(deadline, inventory.uid, skip=situation.unreadable)
        if situation.slurm is not None:
            from enroot_lifecycle.stack.stepd import stepping_jobs

            # A job can start with no record, and since Slurm was asked.
            situation = situation.replace(stepping={*situation.stepping, *stepping_jobs(usage.stepd_pids)})
        if any(decision.keepable and choose(decision) for decision in planned.decisions):
            # `keep` cannot take the lock, and may have run during the long look at the processes.
            marks = {item.path: item.kept for item in Observer(node).inventory(owner).items}
            inventory = inventory.replace(
                items=[i.replace(kept=marks.get(i.path, i.kept)) for i in inventory.items]
            )
        planned = plan(
            observer.with_use(inventory, usage), node.settings, situation.replace(importing=usage.importing)
        )
        act.carry_out(
            observer, owner.account, inventory, [d for d in map(choose, planned.decisions) if d], deadline
        )
    gone = {decision.item.path for decision in node.removed}
    unfinished = {d.job for d in planned.decisions if d.remove and d.item.path not in gone}
    for record in planned.spent:
        if record.run.job not in unfinished:
            records.drop(node.state, record)
            node.dropped.append(record)
    return planned


def finish(observer: Observer, owner: Owner, planned: Plan, deadline: Deadline) -> None:
    """Delete the user's trash and trim the store, outside the lock that their prologs need."""
    node, uid = observer.node, owner.account.uid
    unpinned = [decision.item for decision in node.removed if decision.item.kind == "overlay"]
    # An entry in RAM outlasts its last step's overlay, but not that step's job.
    stores = [store for store in observer.stores if unpinned or (store.in_ram and store.is_used_by(uid))]
    if stores or any(decision.remove for decision in planned.decisions):
        from enroot_lifecycle.store.collector import Collector
        from enroot_lifecycle.store.entries import note_end_of_use

        for store in stores:
            for overlay in unpinned:
                note_end_of_use(store, overlay)
        _empty_trash(node, owner, deadline)
        for store in stores:
            Collector(node, store).collect(deadline)


def _empty_trash(node: Node, owner: Owner, deadline: Deadline) -> None:
    """Nobody waits for another's deleting: whoever is at it looks again afterwards, and takes the rest."""
    from enroot_lifecycle.cleanup import act

    seen: set[str] = set()
    with suppress(TimedOut):
        while trash := _trash_of(observer := Observer(node), owner) - seen:
            seen |= trash
            with node.state.lock(locks.task(f"trash {owner.account.uid}"), Deadline(0)):
                act.empty_trash(observer, owner, deadline)
            if not deadline.left():
                return


def _trash_of(observer: Observer, owner: Owner) -> set[str]:
    return {item.path for item in observer.inventory(owner).items if item.kind == "trash"}
