"""Parts of a status in words. They come from its JSON, so another node's read like this one's."""

import os
import shlex
import time
from collections.abc import Iterator

from enroot_lifecycle import text
from enroot_lifecycle.cleanup.status_json import Json

MAX_USERS = 8
REMOVE = "`{remove}` takes the largest"
# What each of `policy.holders` means, and what to do about it.
HOLDERS = {
    "idle": ("not yet due, and the sweep has no need of it, or it would not be enough", REMOVE),
    "by hand": ("made by hand with enroot", "{owner} can run `enroot remove {name}` for the largest"),
    "job": ("live jobs may need it", "it can go when they end"),
    "in use": ("in use", "the WHY column says by what"),
    "cleanup.keep": ("its name matches cleanup.keep", "take the name out of that list"),
    "keep": ("its owner keeps it", REMOVE),
    "unknown owner": ("its owner cannot be looked up", "if the account is gone, run `{sweep} --uid {uid}`"),
    "cleanup.named": ('cleanup.named is "keep"', f'set it to "idle"; or {REMOVE}'),
    "disabled": ("the node is disabled", "run `rm /etc/enroot-lifecycle/disabled`"),
    "containers": ("containers stand on it", "it can go after them"),
    "unread requests": ("requests to keep cannot be read", "run `enroot-lifecycle doctor`"),
    "cleanup.min_age": ("younger than cleanup.min_age", f"wait for that, or lower it; or {REMOVE}"),
    "cleanup.mode": ('cleanup.mode is "observe"', 'set it to "enforce"'),
}


def ago(moment: float) -> str:
    return f"{text.duration(max(0, round(time.time() - moment)))} ago"


def date(moment: float) -> str:
    return time.strftime("%F %R", time.localtime(moment))


def size(item: Json) -> str:
    if (layers := item["layers"]) and layers["shared_bytes"]:
        return f"{text.size(layers['own_bytes'])} + {text.size(layers['shared_bytes'])} shared"
    return "-" if item["bytes"] is None else text.size(item["bytes"])


def goes(item: Json) -> tuple[float, str]:
    """The earliest that it can go, if it is not used again and the disk does not fill; after a sort key."""
    if item["goes"]:
        return -3, "next sweep"
    if item["due"] and item["due"] > time.time():
        return item["due"], date(item["due"])
    if item["waits_for"]:
        return -1, f"after job {max(item['waits_for'])}"
    return (-2, "held back") if item["held_back"] else (float("inf"), "-")


def version(found: Json) -> str:
    """The command's, and that of each part of the node that runs another."""
    parts = found["versions"].items()
    others = [f"{part} {theirs}" for part, theirs in parts if theirs not in (None, found["version"])]
    return f"{found['version']} ({', '.join(others)})" if others else str(found["version"])


def full_disk(disk: Json, node: str = "") -> Iterator[str]:
    """Who and what fills it, what a sweep can free, and what holds the rest. `node` is for another host's."""
    use = disk["use"]
    unit, holders = use["unit"], {each["name"]: each["amount"] for each in use["by_holder"]}
    largest = {each["name"]: each["largest"] for each in use["by_holder"]}
    used, free = disk[f"used_{unit}"], disk[f"free_{unit}"]

    def amount(count: int) -> str:
        return text.size(count) if unit == "bytes" else f"{count:,} inodes"

    def listed(sums: list[Json]) -> str:
        pairs = [(each["name"], each["amount"]) for each in sums]
        if len(pairs) > MAX_USERS:
            rest = pairs[MAX_USERS - 1 :]
            pairs[MAX_USERS - 1 :] = [(f"{len(rest)} others", sum(count for _, count in rest))]
        return ", ".join(f"{name} {amount(count)}" for name, count in pairs) or "nothing"

    where = f"{disk['mount']} on {node}" if node else disk["mount"]
    yield f"{where} is {used / (used + free or 1):.0%} full: {amount(used)} used, {amount(free)} free"
    yield f"  by user: {listed(use['by_user'])}"
    yield f"  by kind: {listed(use['by_kind'])}"
    sweep = "enroot-lifecycle sweep" + (f" --nodes {shlex.quote(node)}" if node else "")
    rest = max(0, used - sum(holders.values()))
    if freed := holders.pop("sweep", 0):
        yield f"  a sweep can free {amount(freed)}: {'root can ' if os.geteuid() else ''}run `{sweep}`"
    else:
        yield "  a sweep can free nothing" + (" of yours" if os.geteuid() else "")
    for holder, count in holders.items():
        meaning, remedy = HOLDERS.get(holder, (holder, ""))
        if count:
            yield f"  {amount(count)} stays: {meaning}{_remedy(remedy, largest[holder], sweep)}"
    what = "is not yours, or is written to your overlays" if os.geteuid() else "is not enroot's"
    du = ["du", "-x", "-d2", "-h" if unit == "bytes" else "--inodes", disk["mount"]]
    yield f"  {amount(rest)} {what}; `{shlex.join(du)}` shows it"


def _remedy(remedy: str, largest: Json, sweep: str) -> str:
    if largest["kind"] != "container":
        remedy = remedy.removesuffix(REMOVE).removesuffix("; or ")
    owner = [] if os.geteuid() else ["--user", str(largest["owner"])]
    remove = shlex.join(["enroot-lifecycle", "remove", *owner, largest["name"]])
    fields = largest | {"remove": remove, "sweep": sweep, "name": shlex.quote(largest["name"])}
    return remedy and f"; {remedy.format_map(fields)}"
