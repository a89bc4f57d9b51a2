"""The plan for a whole node: every user's plan, then the budgets, then the disks. It changes nothing."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from enroot_lifecycle.cleanup import keep_requests
from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.cleanup.owners import find_owners
from enroot_lifecycle.config.settings import in_bytes
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import IN_RAM
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.linux.processes import Usage
from enroot_lifecycle.linux.space import Amount, Space, measure, space_at
from enroot_lifecycle.policy import collect, space
from enroot_lifecycle.policy.facts import Decision, Item, Situation
from enroot_lifecycle.policy.plan import Plan, plan
from enroot_lifecycle.stack.stepd import stepping_jobs
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import entries
from enroot_lifecycle.text import digest

# The wall clock may drift this far from the boot clock between sweeps before it counts as a step.
DRIFT_SECONDS = 60


@dataclass(frozen=True)
class Disk:
    point: str
    kind: str
    space: Space

    @property
    def in_ram(self) -> bool:
        return self.kind in IN_RAM


@dataclass(frozen=True)
class NodePlan:
    situation: Situation
    plans: dict[int, Plan]
    decisions: list[Decision]
    shortfalls: dict[str, Amount]  # by mount point


class NodePlanner:
    def __init__(self, node: Node, deadline: Deadline, only: int | Owner | None = None) -> None:
        """`only` is the one uid to look at; or the one owner, where we may not look for others."""
        self.node, self.deadline = node, deadline
        # Before anything is read: a job that starts from here on is too young to be taken for dead.
        situation = node.situation()
        self.observer = observer = Observer(node)
        owners, unknown = ([only], set[int]()) if isinstance(only, Owner) else find_owners(observer, deadline)
        self.owners = {o.account.uid: o for o in owners if not isinstance(only, int) or o.account.uid == only}
        self.whole = only is None
        every = [observer.inventory(owner) for owner in self.owners.values()]
        self.inventories = [held for held in every if held.items or held.records or held.problems]
        self._first_look: Usage | None = None
        if self.inventories:
            self._first_look = usage = Usage(deadline, mapped=False)
            self.inventories = [observer.with_use(held, usage) for held in self.inventories]
            situation = situation.replace(
                stepping=stepping_jobs(usage.stepd_pids),
                importing=usage.importing,
                unreadable=usage.cut_short,
            )
        self.entries, self._other_overlays = self._read_store(only)
        deleted = only if isinstance(only, int) and only in unknown else None
        self.clock = _clock_note(node, situation)
        self.situation = situation.replace(
            unknown_owners=unknown - {deleted},
            unread_requests=keep_requests.unread(node),
            deleted_owner=deleted,
            clock_step=float(self.clock["step"]),
        )
        self.disks: dict[int, Disk] = {}
        places = {os.stat(store.top).st_dev: store.place for store in observer.stores}
        for item in [*(item for held in self.inventories for item in held.items), *self.entries]:
            if item.device not in self.disks:
                self.add_disk(places.get(item.device, item.directory))
        self._measured: dict[tuple[str, bool], int] = {}

    def _read_store(self, only: int | Owner | None) -> tuple[list[Item], list[Item]]:
        """The entries to judge, and the overlays of the users whose inventories are not judged."""
        stores = self.observer.stores
        if isinstance(only, Owner):
            return [item for store in stores for item in entries.entries_seen_by(store, only.account.uid)], []
        found = (item for store in stores for item in entries.every_entry(store, thorough=True))
        others = ((store, uid) for store in stores for uid in store.users() if uid not in self.owners)
        judged = [item for item in found if only is None or list(item.users) == [only]]
        theirs = (item for store, uid in others for item in store.items(uid, self.node.state))
        return judged, [item for item in theirs if item.kind == "overlay"]

    def add_disk(self, directory: str) -> None:
        with suppress(OSError, Failure), open_directory(directory, self.observer.mounts) as cursor:
            mount = self.observer.mounts.covering(cursor.path)
            self.disks[cursor.status.st_dev] = Disk(mount.point, mount.kind, space_at(cursor.fd))

    def warnings(self) -> list[str]:
        """What could not be looked at."""
        return [*self.observer.passed_over, *(each for held in self.inventories for each in held.problems)]

    def recorded_jobs(self) -> dict[int, int | None]:
        """Who is alive if the records of this boot are right."""
        records = (record for held in self.inventories for record in held.records)
        return {r.run.job: r.uid for r in records if r.live and r.run.boot == self.situation.boot}

    def plan(self, slurm: dict[int, int | None], enforcing: bool = False) -> NodePlan:
        """With `enforcing`, as if cleanup.mode were "enforce"."""
        settings, situation = self.node.settings, self.situation.replace(slurm=slurm)
        if enforcing:
            settings = settings.replace(cleanup=settings.cleanup.replace(mode="enforce"))
        plans = {held.uid: plan(held, settings, situation) for held in self.inventories}
        decisions = {d.item.path: d for planned in plans.values() for d in planned.decisions}

        def add(further: Iterable[Decision]) -> None:
            decisions.update({decision.item.path: decision for decision in further})

        staying = [d.item for d in decisions.values() if d.item.kind == "overlay" and not d.remove]
        at_work = {uid for uid, planned in plans.items() if planned.live}
        add(collect.mark_entries(self.entries, staying + self._other_overlays, at_work, settings, situation))
        shortfalls: dict[str, Amount] = {}
        # One user's share of a budget or a disk cannot be judged without the others'.
        for device, disk in self.disks.items() if self.whole else ():
            here = [decision for decision in decisions.values() if decision.item.device == device]
            images = [d for d in here if d.item.kind == "image"]
            add(collect.with_shares(images, budget := collect.budget_of(settings, disk.space.capacity)))
            add(collect.victims(images, budget, "the store"))
            layers_budget = in_bytes(settings.cleanup.layers_budget, disk.space.capacity)
            layers = [d for d in here if d.item.kind == "layer"]
            add(collect.victims(layers, layers_budget, "the layer cache"))
            if need := space.excess(disk.space, settings.cleanup):
                # An overlay and its container's name may lie on different disks, and go only together.
                below = {d.item.target for d in here if d.item.kind == "overlay"}
                relevant = [
                    d for d in decisions.values() if d.item.device == device or d.item.target in below
                ]
                chosen, shortfall = self._relieve(disk, need, relevant, budget)
                add(chosen)
                shortfalls |= {disk.point: shortfall} if shortfall else {}
        # Maps are dear to read, and matter only to what would go.
        if self._first_look and any(decision.remove for decision in decisions.values()):
            usage, self._first_look = Usage(self.deadline, skip=self._first_look.cut_short), None
            self.inventories = [self.observer.with_use(held, usage) for held in self.inventories]
            return self.plan(slurm, enforcing)
        return NodePlan(situation, plans, list(decisions.values()), shortfalls)

    def _relieve(
        self, disk: Disk, need: Amount, decisions: list[Decision], budget: int
    ) -> tuple[list[Decision], Amount]:
        stuck = self.node.state.note("held").get("failed", [])

        def amount_of(item: Item) -> Amount:
            if note_key(item.path) in stuck:
                return Amount()
            return Amount(
                size=self.size_of(item) if need.size else 0,
                inodes=self.size_of(item, inodes=True) if need.inodes else 0,
            )

        rules = self.node.settings.cleanup
        reason = f"{disk.point} is over {rules.high_watermark:.0%} full{'' if need.size else ' in inodes'}"
        bearable = need.minus(space.excess(disk.space, rules.replace(low_watermark=rules.high_watermark)))
        over_share = collect.over_share(decisions, budget)
        return space.make_room(decisions, need, reason, amount_of, bearable, over_share)

    def size_of(self, item: Item, inodes: bool = False) -> int:
        if (known := item.inodes if inodes else item.size) is not None:
            return known
        self.measure_all([item], inodes)
        return self._measured[item.path, inodes]

    def measure_all(self, items: Iterable[Item], inodes: bool = False) -> None:
        """Walk the trees whose size is not known. An overlay's is what its job has written."""
        wanted: dict[str, dict[str, Item]] = defaultdict(dict)
        for item in items:
            if item.size is None and (item.path, inodes) not in self._measured:
                self._measured[item.path, inodes] = 0
                if item.path not in self.observer.mounts.visible:
                    name = f"{item.name}/private/upper" if item.kind == "overlay" else item.name
                    wanted[item.directory][name] = item
        for directory, named in wanted.items():
            for name, amount in measure(directory, list(named), self.deadline, inodes).items():
                self._measured[named[name].path, inodes] = amount


def _clock_note(node: Node, situation: Situation) -> dict[str, float | str]:
    """A jump ahead makes everything look idle, so it is discounted until real time has passed."""
    uptime = situation.uptime / 1e6
    epoch, step, at, last = situation.now - uptime, 0.0, 0.0, node.state.note("clock")
    is_whole = all(isinstance(last.get(key), float) for key in ("epoch", "step", "at"))
    if is_whole and last.get("boot") == situation.boot:
        if abs(moved := epoch - last["epoch"]) > DRIFT_SECONDS:
            step, at = max(0.0, last["step"] + moved), uptime
        elif uptime - last["at"] < node.settings.cleanup.idle_after:
            step, at = last["step"], last["at"]
    return {"boot": situation.boot, "epoch": epoch, "step": step, "at": at}


def node_name(node: Node, given: str | None = None) -> str:
    """squeue also takes a node's host name, but slurmd may have been given a name that has no tie to it."""
    host, note = os.uname().nodename, node.state.note("node")
    noted = str(note["name"]) if note.get("name") and note.get("host") == host else None
    # Another node's list of jobs would make every job here look dead.
    if given and noted and given != noted:
        raise BadInput(f"slurmd calls this node {noted}, not {given}", "leave --node out")
    return noted or given or host.partition(".")[0]


def note_key(path: str) -> str:
    """Stands for a path in a note, which all users can read."""
    return digest(path, 16)
