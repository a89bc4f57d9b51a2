"""`status` across nodes: each fact once, with the nodes of which it is true."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from enroot_lifecycle import text
from enroot_lifecycle.cleanup import status_words as words
from enroot_lifecycle.fleet.answers import Json, counted, nodes_by_fact

TOPICS = ("version", "cluster file", "mode", "disabled", "last good sweep", "disk", "warning", "image")
MAX_ROWS = 30
SWEEP_AGES = ((2 * 3600, "within 2h"), (86400, "2h to 1d ago"), (float("inf"), "over 1d ago"))


class Container(NamedTuple):
    rank: float  # the soonest to go has the lowest
    goes: str
    owner: str
    name: str
    size: int | None
    reason: str
    is_a_jobs: bool


@dataclass(frozen=True)
class NodeStatus:
    # A topic, a rank within it, and what is so. Figures come in bands, since no two nodes' are equal.
    facts: list[tuple[str, int, str]]
    totals: Counter[str]
    fullest: int
    containers: list[Container]
    full_disk: Json | None
    reported: float | None


def read(found: Json) -> NodeStatus:
    items, disks = found["items"], [(str(disk["mount"]), *_fullness(disk)) for disk in found["filesystems"]]
    facts = [
        ("version", 0, words.version(found)),
        ("cluster file", 0, str(found["cluster_sha256"])[:12]),
        ("mode", 0, str(found["mode"])),
        ("last good sweep", *_sweep_age(found["last_good_sweep"])),
        *(_disk(*disk) for disk in disks),
        *(("warning", 0, str(warning)) for warning in found["warnings"]),
        *(("image", 0, _image(item)) for item in items if item["kind"] == "image"),
    ]
    if found["disabled"]:
        facts.append(("disabled", 0, "yes"))
    totals = Counter(
        containers=sum(item["kind"] == "container" for item in items),
        images=sum(item["kind"] == "image" for item in items),
        held=sum(_size(item["bytes"] or 0) for item in items),
        ram=_size(found["ram_bytes"]),
    )
    if enforce := found["enforce"]:
        totals.update(observing=1, would_go=_size(enforce["count"]), would_free=_size(enforce["bytes"]))
    full = max((disk for disk in found["filesystems"] if disk["full"]), key=_fullness, default=None)
    # Whatever cannot be printed fails now, while it is still one node's fault.
    list(words.full_disk(full) if full else ())
    return NodeStatus(
        facts,
        totals,
        max((percent for _, percent, _ in disks), default=0),
        [_container(item) for item in items if item["kind"] == "container"],
        full,
        float(found["time"]) if "time" in found else None,
    )


def _container(item: Json) -> Container:
    size = item["bytes"] and _size(item["bytes"])
    is_a_jobs = item["scope"] == "job" and bool(item["waits_for"])
    return Container(
        *words.goes(item), str(item["owner"]), str(item["name"]), size, str(item["reason"]), is_a_jobs
    )


def _image(item: Json) -> str:
    name = str(item["source"] or item["name"])
    return f"{name} (due to go)" if item["goes"] else name


def _size(count: Any) -> int:
    if not 0 <= count < 1 << 64:
        raise ValueError(count)
    return int(count)


def _fullness(disk: Mapping[str, Any]) -> tuple[int, str]:
    """A disk is as full as the scarcer of its space and its inodes."""

    def percent(unit: str) -> int:
        used, free = _size(disk[f"used_{unit}"]), _size(disk[f"free_{unit}"])
        return 100 * used // (used + free or 1)

    if percent("bytes") >= percent("inodes"):
        return percent("bytes"), "full"
    return percent("inodes"), "of inodes"


def _disk(mount: str, percent: int, measure: str) -> tuple[str, int, str]:
    if percent < 50:
        return "disk", 0, f"{mount} under 50% full"
    band = min(percent, 90) // 10 * 10
    return "disk", -band, f"{mount} {band}-{100 if band == 90 else band + 9}% {measure}"


def _sweep_age(moment: float | None) -> tuple[int, str]:
    if not moment:
        return len(SWEEP_AGES), "never"
    age = time.time() - moment
    return next((rank, band) for rank, (limit, band) in enumerate(SWEEP_AGES) if age < limit)


def rows(seen: Mapping[str, NodeStatus]) -> Iterator[list[str]]:
    """Of equal rank, what most nodes say comes first, so the odd ones stand out below it."""
    folded = nodes_by_fact({node: of_node.facts for node, of_node in seen.items()})
    for fact in sorted(
        folded, key=lambda fact: (TOPICS.index(fact[0]), fact[1], -len(folded[fact]), fact[2])
    ):
        # One long value would widen every row.
        yield [fact[0], text.shorten(fact[2], 200), counted(folded[fact])]


def containers(seen: Mapping[str, NodeStatus]) -> list[list[str]]:
    """A table, with the soonest to go first. One user's is whole; that of many has only its start."""
    every = [(each, node) for node, of_node in seen.items() for each in of_node.containers]
    limit = None
    if len({each.owner for each, _ in every}) > 1:
        every, limit = [pair for pair in every if not pair[0].is_a_jobs], MAX_ROWS
    alike: dict[tuple[str, ...], list[tuple[Container, str]]] = defaultdict(list)
    for each, node in sorted(every, key=lambda pair: pair[0].rank):
        alike[each.goes, each.owner, each.name].append((each, node))
    table = [["GOES", "OWNER", "CONTAINER", "NODES", "SIZE", "AS OF", "WHY"]]
    for key, copies in list(alike.items())[:limit]:
        nodes = [node for _, node in copies]
        sizes = [each.size for each, _ in copies if each.size is not None]
        oldest = min(filter(None, (seen[node].reported for node in nodes)), default=None)
        size, age = text.size(max(sizes)) if sizes else "-", words.ago(oldest) if oldest else "now"
        table.append([*key, counted(nodes), size, age, copies[0][0].reason])
    return table


def left_out(seen: Mapping[str, NodeStatus], table: list[list[str]]) -> Iterator[str]:
    shown = {tuple(row[:3]) for row in table}
    every = (each for of_node in seen.values() for each in of_node.containers)
    if count := sum((each.goes, each.owner, each.name) not in shown for each in every):
        yield f"not shown: {count} containers of live jobs or with a later date; --json lists all"


def fullest_disk(seen: Mapping[str, NodeStatus]) -> list[str]:
    full = {node: of_node.full_disk for node, of_node in seen.items() if of_node.full_disk}
    node = max(full, key=lambda node: _fullness(full[node]), default="")
    return list(words.full_disk(full[node], node)) if full else []


def summary(seen: Mapping[str, NodeStatus], asked: int) -> str:
    totals: Counter[str] = Counter()
    for of_node in seen.values():
        totals.update(of_node.totals)
    parts = [f"{len(seen)} of {asked} nodes answered"]
    if seen:
        fullest = max(seen, key=lambda node: seen[node].fullest)
        parts += [
            f"containers {totals['containers']}",
            f"images {totals['images']}",
            f"held {text.size(totals['held'])}",
            f"in RAM {text.size(totals['ram'])}",
            f"fullest disk {seen[fullest].fullest}% on {fullest}",
        ]
    if totals["observing"]:
        parts.append(f"enforce would remove {totals['would_go']} and free {text.size(totals['would_free'])}")
    return ", ".join(parts)
