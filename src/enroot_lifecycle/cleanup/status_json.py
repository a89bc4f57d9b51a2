"""`status --json`, which is also a node's report, and from which all tables are printed."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from enroot_lifecycle.cleanup.planner import Disk
from enroot_lifecycle.cleanup.status import Entry, Status
from enroot_lifecycle.policy.facts import Decision, Item
from enroot_lifecycle.state.node import Node, is_disabled

Json = dict[str, Any]


def as_json(node: Node, found: Status) -> Json:
    filesystems = [_filesystem(node, found, device, disk) for device, disk in found.disks.items()]
    return {
        "items": list(map(_item, found.entries)),
        "filesystems": filesystems,
        "ram_bytes": sum(each["held_bytes"] for each in filesystems if each["ram"]),
        "last_good_sweep": node.state.note("sweep").get("good"),
        "disabled": is_disabled(),
        "warnings": found.warnings,
        "enforce": forecast_json(found.enforced),
    }


def describe(decision: Decision) -> Json:
    item = decision.item
    return {
        "kind": item.kind,
        "name": item.name,
        "path": item.shown_path,
        "uid": item.uid,
        "job": decision.job,
        "reason": decision.reason,
    }


def _item(entry: Entry) -> Json:
    decision, item = entry.decision, entry.decision.item
    return describe(decision) | {
        "owner": entry.owner,
        "scope": decision.scope if item.kind == "container" else None,
        "overlay": item.owner is not None,
        "source": item.source,
        "bytes": entry.size,
        "layers": _layers(item) if item.layers else None,
        "last_use": item.last_use,
        "goes": decision.remove,
        "due": decision.due,
        "waits_for": sorted(decision.waits_for),
        "kept_until": decision.kept_until,
        "held_back": decision.held,
        "held_by": entry.holder,
    }


def _layers(image: Item) -> Json:
    """In `bytes`, a shared layer counts for only one of its images, so that the sums are true."""
    own = sum(image.layers.values()) - image.shared
    # One more holds enroot's own files.
    return {"count": len(image.layers) - 1, "own_bytes": own, "shared_bytes": image.shared}


def forecast_json(enforced: list[Entry] | None) -> Json | None:
    if enforced is None:
        return None
    removed = [describe(entry.decision) | {"bytes": entry.size} for entry in enforced]
    return {"count": len(enforced), "bytes": sum(entry.size or 0 for entry in enforced), "removed": removed}


def _filesystem(node: Node, found: Status, device: int, disk: Disk) -> Json:
    space, rules = disk.space, node.settings.cleanup
    by_inodes = device in found.short_of_inodes
    here = [entry for entry in found.entries if entry.device == device]
    return {
        "mount": disk.point,
        "type": disk.kind,
        "ram": disk.in_ram,
        "held_bytes": sum(entry.size or 0 for entry in here),
        "used_bytes": space.used,
        "free_bytes": space.free,
        "used_inodes": space.used_inodes,
        "free_inodes": space.free_inodes,
        "full": by_inodes or space.used > space.capacity * rules.low_watermark,
        "use": _use(here, by_inodes),
    }


def _use(entries: Sequence[Entry], by_inodes: bool) -> Json:
    def amount(entry: Entry) -> int:
        return (entry.inodes if by_inodes else entry.size) or 0

    users, kinds, holders, largest = Counter[str](), Counter[str](), Counter[str](), {}
    for entry in sorted(entries, key=amount):
        item = entry.decision.item
        # An entry of the store serves all users.
        users["" if item.kind == "image" else entry.owner] += amount(entry)
        kinds[item.kind] += amount(entry)
        holders[entry.holder] += amount(entry)
        largest[entry.holder] = {"owner": entry.owner, "uid": item.uid, "kind": item.kind, "name": item.name}
    del users[""]
    return {
        "unit": "inodes" if by_inodes else "bytes",
        "by_user": [{"name": name, "amount": count} for name, count in users.most_common()],
        "by_kind": [{"name": name, "amount": count} for name, count in kinds.most_common()],
        "by_holder": [
            {"name": name, "amount": count, "largest": largest[name]} for name, count in holders.most_common()
        ],
    }
