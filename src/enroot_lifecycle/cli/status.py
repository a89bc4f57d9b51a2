import time
from collections.abc import Mapping
from typing import Any

import click

from enroot_lifecycle import text
from enroot_lifecycle.cleanup.identity import identity, identity_line
from enroot_lifecycle.cleanup.status import Entry, Status, bytes_in, read_status
from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.nodes import across_nodes
from enroot_lifecycle.cli.sweep_report import forecast
from enroot_lifecycle.config import file
from enroot_lifecycle.policy.facts import Decision
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node, is_disabled


@click.command()
@common.cluster_option
@common.json_option
@click.option("--summary", is_flag=True, help="Print one line, for clush.")
@across_nodes
def status(cluster: str, as_json: bool, summary: bool) -> None:
    """Show what this node holds, and why each thing stays or when it goes. Users see their own."""
    node = Node((loaded := file.load(cluster)).settings, Journal("status"), create=False)
    found = read_status(node)
    last_sweep = node.state.note("sweep").get("good")
    if as_json:
        common.print_json(
            items=list(map(_item, found.entries)),
            filesystems=_filesystems(found),
            ram_bytes=found.held_in_ram,
            last_good_sweep=last_sweep,
            disabled=is_disabled(),
            warnings=found.warnings,
            enforce=forecast_json(found.enforced),
            **identity(loaded),
        )
        return
    if not summary:
        _print_tables(found)
        common.say(identity_line(loaded))
    common.say(_summary(found, last_sweep))


def _item(entry: Entry) -> dict[str, Any]:
    decision, item = entry.decision, entry.decision.item
    return common.describe(decision) | {
        "owner": entry.owner,
        "scope": decision.scope if item.kind == "container" else None,
        "overlay": item.owner is not None,
        "source": item.source,
        "bytes": entry.size,
        "last_use": item.last_use,
        "goes": decision.remove,
        "due": decision.due,
        "waits_for": sorted(decision.waits_for),
        "kept_until": decision.kept_until,
    }


def forecast_json(enforced: list[Entry] | None) -> dict[str, Any] | None:
    if enforced is None:
        return None
    removed = [common.describe(entry.decision) | {"bytes": entry.size} for entry in enforced]
    return {"count": len(enforced), "bytes": bytes_in(enforced), "removed": removed}


def _filesystems(found: Status) -> list[dict[str, Any]]:
    return [
        {
            "mount": disk.point,
            "type": disk.kind,
            "ram": disk.in_ram,
            "held_bytes": found.held_on(device),
            "used_bytes": disk.space.used,
            "free_bytes": disk.space.free,
            "used_inodes": disk.space.used_inodes,
            "free_inodes": disk.space.free_inodes,
        }
        for device, disk in found.disks.items()
    ]


def _ago(moment: float) -> str:
    return f"{text.duration(max(0, round(time.time() - moment)))} ago"


def date(moment: float) -> str:
    return time.strftime("%F %R", time.localtime(moment))


def _when(decision: Decision) -> str:
    """The earliest that it can go, if nobody uses it again and the disk does not fill."""
    if decision.remove:
        return "next sweep"
    if decision.due and decision.due > time.time():
        return date(decision.due)
    if decision.waits_for:
        return f"after job {max(decision.waits_for)}"
    return "held back" if decision.held else "-"


def _row(entry: Entry, enforced: Mapping[str, Decision]) -> list[str]:
    decision, item = entry.decision, entry.decision.item
    kind = f"{decision.scope} container" if item.kind == "container" and decision.scope else item.kind
    fate = f"if Slurm agrees: {decision.reason}" if decision.remove else decision.reason
    when = _when(decision)
    if item.path in enforced and not decision.remove:
        when, fate = "under enforce", enforced[item.path].reason
    size = "-" if entry.size is None else text.size(entry.size)
    return [
        entry.owner,
        str(decision.job or "-"),
        kind,
        item.source or item.name,
        size,
        _ago(item.last_use),
        when,
        fate,
    ]


def _print_tables(found: Status) -> None:
    if found.entries:
        enforced = {entry.decision.item.path: entry.decision for entry in found.enforced or ()}
        heading = ["OWNER", "JOB", "KIND", "NAME", "SIZE", "LAST USE", "GOES", "WHY"]
        common.print_table([heading, *(_row(entry, enforced) for entry in found.entries)])
        click.echo()
    rows = [
        [
            disk.point,
            f"{disk.kind} (RAM)" if disk.in_ram else disk.kind,
            *map(text.size, (found.held_on(device), disk.space.used, disk.space.free)),
        ]
        for device, disk in found.disks.items()
    ]
    if rows:
        common.print_table([["FILE SYSTEM", "TYPE", "HELD", "USED", "FREE"], *rows])
        click.echo()
    for warning in found.warnings:
        common.say(f"warning: {warning}")


def _summary(found: Status, last_sweep: float | None) -> str:
    kinds = [entry.decision.item.kind for entry in found.entries]
    fullest = max((disk.space.used / (disk.space.capacity or 1) for disk in found.disks.values()), default=0)
    enforce = forecast_json(found.enforced)
    parts = [
        f"containers {kinds.count('container')}",
        f"images {kinds.count('image')}",
        f"held {text.size(bytes_in(found.entries))}",
        f"in RAM {text.size(found.held_in_ram)}",
        f"to go {sum(entry.decision.remove for entry in found.entries)}"
        + (f" in observe mode ({forecast(enforce)})" if enforce else ""),
        f"fullest disk {fullest:.0%}",
        f"last good sweep {_ago(last_sweep) if last_sweep else 'never'}",
    ]
    return ", ".join([*parts, "DISABLED"] if is_disabled() else parts)
