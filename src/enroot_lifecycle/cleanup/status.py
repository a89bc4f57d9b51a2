"""What a node holds, for `status`: the sweep's plan, with sizes, and with no call to the controller."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from enroot_lifecycle.cleanup.observe import Owner
from enroot_lifecycle.cleanup.owners import templates_with_roles
from enroot_lifecycle.cleanup.planner import Disk, NodePlanner
from enroot_lifecycle.config.settings import Cleanup
from enroot_lifecycle.config.template import fixed_part, in_home
from enroot_lifecycle.linux.account import Account, current_account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import Space
from enroot_lifecycle.policy.facts import Decision
from enroot_lifecycle.policy.holders import holder_of
from enroot_lifecycle.state.node import Node


@dataclass(frozen=True)
class Entry:
    decision: Decision
    owner: str
    size: int | None
    device: int
    holder: str = ""  # see `policy.holders`
    inodes: int | None = None  # only on a disk that is short of them


@dataclass(frozen=True)
class Status:
    entries: list[Entry]
    disks: dict[int, Disk]
    warnings: list[str]
    enforced: list[Entry] | None = None  # in observe mode, what enforce would remove
    short_of_inodes: Collection[int] = ()  # the disks on which those are scarcer than space, and scarce

    def of_user(self, uid: int) -> "Status":
        """The warnings may name other users' files."""

        def theirs(entries: list[Entry]) -> list[Entry]:
            return [entry for entry in entries if entry.decision.item.uid == uid]

        enforced = self.enforced and theirs(self.enforced)
        return replace(self, entries=theirs(self.entries), warnings=[], enforced=enforced)


def _places_of(node: Node, account: Account) -> Owner:
    (data, _), *others = [(account.expand(template), role) for role, template in templates_with_roles(node)]
    return Owner(account=account, data=[data], others=others)


def read_status(node: Node) -> Status:
    only = None if os.geteuid() == 0 else _places_of(node, current_account())
    planner = NodePlanner(node, Deadline(node.settings.sweep.timeout), only)
    jobs, enforced = planner.recorded_jobs(), None
    if node.settings.cleanup.mode == "observe":
        enforced = measured(planner, [d for d in planner.plan(jobs, enforcing=True).decisions if d.remove])
    decisions = planner.plan(jobs).decisions
    if not in_home(node.settings.paths.data):
        planner.add_disk(fixed_part(node.settings.paths.data))
    rules = node.settings.cleanup
    short = [device for device, disk in planner.disks.items() if _is_short_of_inodes(disk.space, rules)]
    return Status(measured(planner, decisions, short), planner.disks, planner.warnings(), enforced, short)


def _is_short_of_inodes(space: Space, rules: Cleanup) -> bool:
    of_inodes, of_space = space.used_inodes / (space.inode_capacity or 1), space.used / (space.capacity or 1)
    return of_inodes > max(rules.low_watermark, of_space)


def measured(
    planner: NodePlanner, decisions: Sequence[Decision], short_of_inodes: Collection[int] = ()
) -> list[Entry]:
    root = os.geteuid() == 0
    # A container and its overlay are one thing to the reader. Only root can reach an overlay's files.
    linked = {d.item.target for d in decisions if d.item.owner and not d.item.in_store}
    overlays = {d.item.target: d.item for d in decisions if d.item.kind == "overlay"}
    planner.measure_all(d.item for d in decisions if root or not d.item.in_store)
    entries = []
    for decision in sorted(decisions, key=lambda d: (d.item.uid, d.item.kind, d.item.name)):
        item = decision.item
        if not (item.kind == "overlay" and item.target in linked):
            files = overlays.pop(item.target, item)
            reachable = root or not files.in_store
            size = planner.size_of(files) if reachable else files.size
            inodes = (
                planner.size_of(files, inodes=True) if reachable and files.device in short_of_inodes else None
            )
            owner = planner.owners.get(item.uid)
            name = (owner and owner.account.name) or str(item.uid)
            holder = holder_of(decision, planner.node.settings, planner.situation)
            entries.append(Entry(decision, name, size, files.device, holder, inodes))
    return entries
