"""Removes an image's unused entries on request."""

from __future__ import annotations

from typing import Any

from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import Item
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import entries
from enroot_lifecycle.store.collector import Collector
from enroot_lifecycle.store.layout import Store


def evict(node: Node, uid: int, image: str, deadline: Deadline) -> dict[str, Any]:
    """`image` is a real path or a reference. A user can evict, and learn of, only what they have used."""
    stay: list[str] = []
    for store in Store.find_all(node.settings.paths, node.state.mounts, node.state):
        collector, going = Collector(node, store), []
        for decision in (d for d in collector.judge() if _is_of(store, d.item, uid, image)):
            if uid and set(decision.item.users) != {uid}:
                stay.append("another user has used it too, so only root can evict it")
            elif decision.remove or decision.spare:
                going.append(decision.replace(remove=True, reason=f"uid {uid} has evicted it"))
            else:
                stay.append(decision.reason)
        collector.evict(going, deadline)
        gone = {decision.item.path for decision in node.removed}
        left = (decision.item.path for decision in going if decision.item.path not in gone)
        stay += [node.failures.get(path, "it is in use again") for path in left]
    freed = sum(decision.item.size or 0 for decision in node.removed)
    return {"removed": len(node.removed), "bytes": freed, "kept": sorted(set(stay))}


def _is_of(store: Store, entry: Item, uid: int, image: str) -> bool:
    if uid:
        sources = {entries.source_for(store, uid, entry)}
    else:
        sources = {entries.source_for(store, user, entry) for user in entry.users}
        sources.add(files.read_json(f"{entry.path}/meta.json").get("source"))
    return not sources.isdisjoint([image, entries.layer_of(image)])
