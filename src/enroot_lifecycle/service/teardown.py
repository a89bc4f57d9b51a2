"""Takes down an overlay whose name its owner has just removed."""

from __future__ import annotations

import os
import time

from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.account import NOGROUP, Account
from enroot_lifecycle.policy.facts import NAME, STEP, Decision, Item, Record
from enroot_lifecycle.policy.plan import plan
from enroot_lifecycle.provision import leftovers
from enroot_lifecycle.state import records
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.layout import overlay_behind, root_of

# slurmstepd holds a container open until just after Pyxis has removed it.
PAUSES = (0.2, 1, 5)
REMOVAL_SECONDS = 60


def after_marker(node: Node, uid: int, path: str) -> None:
    """For a step's overlay, in which the wrapper has left its marker."""
    facts = files.read_json(f"{path}/record.json")
    for record in records.live(node.state, uid, node.boot):
        if record.run.job == facts.get("job"):
            target = f"{root_of(path)}/{facts['place']}"
            tear_down(node, Account(uid=uid, gid=facts["gid"]), record, facts["name"], target)


def tear_down(node: Node, account: Account, record: Record, name: str, target: str) -> None:
    began = time.monotonic()
    overlay = overlay_behind(Observer(node).stores, record.uid, target)
    if not (overlay and os.path.isdir(overlay.path)):
        return
    reason = "its step has ended" if overlay.owner == STEP else "enroot remove was called"
    seconds = time.monotonic() - began
    node.journal.log(record.uid, record.run.job, "removed", name, reason, seconds, kind="container")
    # Another name may still lead to a named container's.
    given_up = [overlay.target] if overlay.target and overlay.run else []
    _take_down(node, Owner.of(record).replace(account=account), record.run.job, [overlay], given_up)


def tear_down_nameless(node: Node, uid: int, job: int = 0, removed: str = "") -> None:
    """Of named containers. `removed` is a name that the user says they have removed, in that job."""
    owner = Owner(account=Account(uid=uid, gid=NOGROUP), data=[])
    inventory = Observer(node).inventory(owner)
    decisions = plan(inventory, node.settings, node.situation()).decisions
    names = {item.target for item in inventory.items if not item.in_store}
    overlays = [d.item for d in decisions if d.remove and d.item.owner == NAME and d.item.target not in names]
    theirs = job if any(job == record.run.job for record in inventory.records) else None
    if any(overlay.label == removed for overlay in overlays):
        node.journal.log(uid, theirs, "removed", removed, "enroot remove was called", kind="container")
    _take_down(node, owner, theirs, overlays, [])


def _take_down(node: Node, owner: Owner, job: int | None, overlays: list[Item], given_up: list[str]) -> None:
    paths = {overlay.path for overlay in overlays}

    def of_these(decision: Decision) -> Decision | None:
        return decision.replace(job=job) if decision.remove and decision.item.path in paths else None

    for pause in PAUSES if paths else ():
        time.sleep(pause)
        if not any(map(os.path.isdir, paths)):
            return
        leftovers.remove(node, owner, of_these, REMOVAL_SECONDS, given_up)
