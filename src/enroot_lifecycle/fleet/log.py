"""`log` across nodes: one history, in which what many nodes did together is one line."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from enroot_lifecycle.fleet.answers import Json, counted
from enroot_lifecycle.state.events import describe

# Entries that read alike are the same event if they are this near to the first of them.
TOGETHER_SECONDS = 600


@dataclass(frozen=True)
class Entry:
    time: float
    seconds: float
    words: str  # all but the two above
    event: Json


def read(found: Json) -> list[Entry]:
    entries = [
        Entry(float(event["time"]), float(event["seconds"]), describe(event | {"seconds": 0}), event)
        for event in [*found["events"], *found.get("under_way", ())]
    ]
    # A time that cannot be printed fails now, while it is still one node's fault.
    for entry in entries:
        time.localtime(entry.time)
    return entries


def lines(logs: Mapping[str, list[Entry]]) -> Iterator[str]:
    """Each with the time of the first node, and the duration of the slowest."""
    groups: list[tuple[Entry, dict[str, Entry]]] = []
    latest: dict[str, tuple[Entry, dict[str, Entry]]] = {}
    every = ((node, entry) for node, entries in logs.items() for entry in entries)
    for node, entry in sorted(every, key=lambda pair: pair[1].time):
        group = latest.get(entry.words)
        # What a node did twice stays two lines.
        if not group or node in group[1] or entry.time - group[0].time > TOGETHER_SECONDS:
            groups.append(group := (entry, {}))
            latest[entry.words] = group
        group[1][node] = entry
    for first, members in groups:
        slowest = max(members, key=lambda node: members[node].seconds)
        words = describe(first.event | {"seconds": members[slowest].seconds})
        which = f" slowest: {slowest}" if len(members) > 1 and members[slowest].seconds >= 1 else ""
        yield f"{time.strftime('%F %T', time.localtime(first.time))} {counted(list(members))}: {words}{which}"
