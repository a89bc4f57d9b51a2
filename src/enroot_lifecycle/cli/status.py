from collections.abc import Mapping

import click

from enroot_lifecycle import text
from enroot_lifecycle.cleanup import status_json
from enroot_lifecycle.cleanup import status_words as words
from enroot_lifecycle.cleanup.status import read_status
from enroot_lifecycle.cleanup.status_json import Json
from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.nodes import across_nodes
from enroot_lifecycle.cli.sweep_report import forecast
from enroot_lifecycle.config import file
from enroot_lifecycle.setup.versions import identity
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node


@click.command()
@common.cluster_option
@common.json_option
@click.option("--summary", is_flag=True, help="Print one line, for clush.")
@across_nodes
def status(cluster: str, as_json: bool, summary: bool) -> None:
    """Show what this node holds, and why each thing stays or when it goes. Users see their own.

    On a login node, it shows the containers of all nodes from their reports, soonest to go first.
    """
    node = Node((loaded := file.load(cluster)).settings, Journal("status"), create=False)
    found = status_json.as_json(node, read_status(node)) | identity(loaded)
    if as_json:
        return common.print_json(**found)
    if not summary:
        _print_tables(found)
        version, sha256 = words.version(found), found["cluster_sha256"]
        common.say(f"version {version}, mode {found['mode']}, cluster file {sha256:.12}")
    common.say(_summary(found))


def _row(item: Json, enforced: Mapping[str, str]) -> list[str]:
    when, fate = words.goes(item)[1], item["reason"]
    if item["goes"]:
        fate = f"if Slurm agrees: {fate}"
    elif item["path"] in enforced:
        when, fate = "under enforce", enforced[item["path"]]
    return [
        item["owner"],
        str(item["job"] or "-"),
        f"{item['scope']} container" if item["scope"] else item["kind"],
        item["source"] or item["name"],
        words.size(item),
        words.ago(item["last_use"]),
        when,
        fate,
    ]


def _print_tables(found: Json) -> None:
    if found["items"]:
        would_go = found["enforce"]["removed"] if found["enforce"] else ()
        enforced = {item["path"]: item["reason"] for item in would_go}
        heading = ["OWNER", "JOB", "KIND", "NAME", "SIZE", "LAST USE", "GOES", "WHY"]
        common.print_table([heading, *(_row(item, enforced) for item in found["items"])])
        click.echo()
    rows = [
        [
            disk["mount"],
            f"{disk['type']} (RAM)" if disk["ram"] else disk["type"],
            *(text.size(disk[f"{part}_bytes"]) for part in ("held", "used", "free")),
        ]
        for disk in found["filesystems"]
    ]
    if rows:
        common.print_table([["FILE SYSTEM", "TYPE", "HELD", "USED", "FREE"], *rows])
        click.echo()
    for disk in found["filesystems"]:
        if disk["full"]:
            common.say_all([*words.full_disk(disk), ""])
    common.say_all(f"warning: {warning}" for warning in found["warnings"])


def _summary(found: Json) -> str:
    items, last_sweep = found["items"], found["last_good_sweep"]
    kinds = [item["kind"] for item in items]
    shares = (
        disk["used_bytes"] / (disk["used_bytes"] + disk["free_bytes"] or 1) for disk in found["filesystems"]
    )
    parts = [
        f"containers {kinds.count('container')}",
        f"images {kinds.count('image')}",
        f"held {text.size(sum(item['bytes'] or 0 for item in items))}",
        f"in RAM {text.size(found['ram_bytes'])}",
        f"to go {sum(item['goes'] for item in items)}"
        + (f" in observe mode ({forecast(found['enforce'])})" if found["enforce"] else ""),
        f"fullest disk {max(shares, default=0):.0%}",
        f"last good sweep {words.ago(last_sweep) if last_sweep else 'never'}",
    ]
    return ", ".join([*parts, "DISABLED"] if found["disabled"] else parts)
