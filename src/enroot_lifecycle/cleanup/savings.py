"""An estimate of the time and space that overlays have saved, from the log.

The log is short, so each sweep adds its new entries to a ledger, STATE/users/UID/savings.json. The ledger
has a row for each hour, and after three days one for each day: the period's start, and then the FIGURES.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from enroot_lifecycle.linux import files
from enroot_lifecycle.state import events
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.node import Node

FORMAT, FILE = 1, "savings.json"
# A later release may add to the end.
FIGURES = (
    "steps",
    "hits",
    "unmeasured",
    "waiting_seconds",
    "node_seconds",
    "spared_bytes",
    "reclaimed_bytes",
)
HOUR, DAY = 3600, 86400
HOURLY_SECONDS, KEPT_SECONDS = 2 * DAY, 366 * DAY
# Steps that start this close together would have unpacked side by side.
TOGETHER_SECONDS = 1

Event = dict[str, Any]
Row = Sequence[float]


@dataclass(frozen=True)
class Ledger:
    rows: list[Row]
    last: list[Any]  # tells the last entry that the rows include
    new: list[Row]  # what the log has added since the file was written


def start_of_period(moment: float, now: float) -> int:
    unit = HOUR if moment >= (now - HOURLY_SECONDS) // DAY * DAY else DAY
    return int(moment // unit * unit)


def merged(rows: Iterable[Row], now: float) -> list[Row]:
    periods: dict[int, list[Row]] = {}
    for row in rows:
        if row[0] > now - KEPT_SECONDS - DAY:
            periods.setdefault(start_of_period(row[0], now), []).append(row)
    return [[start, *totals(periods[start]).values()] for start in sorted(periods)]


def totals(rows: Iterable[Row], since: float = 0) -> dict[str, float]:
    counted = [row for row in rows if row[0] >= since]
    return {name: round(sum(row[at] for row in counted), 2) for at, name in enumerate(FIGURES, 1)}


def reckon(logged: Iterable[Event]) -> Iterator[Row]:
    """A row for each entry that counts."""
    began: dict[int, float] = {}
    for event in logged:
        figures: Counter[str] = Counter()
        if event["action"] in ("emptied", "removed"):
            figures["reclaimed_bytes"] = event.get("bytes", 0)
        # An earlier release's entry does not say whether it had to unpack.
        elif event["action"] == "made" and event["job"] and ("unpacked" in event or event["source"] == "job"):
            figures["steps"] = 1
            if not event.get("unpacked", True):
                figures["hits"], figures["spared_bytes"] = 1, event.get("image_bytes", 0)
                figures["unmeasured"] = "first_use_seconds" not in event
                figures["waiting_seconds"] = max(0, event.get("first_use_seconds", 0) - event["seconds"])
                start = event["time"] - event["seconds"]
                if figures["waiting_seconds"] and abs(start - began.get(event["job"], 0)) >= TOGETHER_SECONDS:
                    figures["node_seconds"], began[event["job"]] = figures["waiting_seconds"], start
        if any(figures.values()):
            yield [event["time"], *(figures[name] for name in FIGURES)]


def _path(state: State, uid: int) -> str:
    return f"{state.user_directory(uid)}/{FILE}"


def _mark(event: Event) -> list[Any]:
    """Not its time alone: a job's notes enter the log late, and several entries have one time."""
    return [event["time"], event["action"], event["name"]]


def read(state: State, uid: int) -> Ledger:
    stored, logged = files.read_json(_path(state, uid)), events.read(state, uid)
    if stored.get("format") != FORMAT or not _is_whole(stored.get("rows")):
        stored = {"rows": []}
    last = stored.get("last", [])
    after = next((at for at in range(len(logged), 0, -1) if _mark(logged[at - 1]) == last), 0)
    new = list(reckon(logged[after:]))
    return Ledger(merged([*stored["rows"], *new], time.time()), _mark(logged[-1]) if logged else last, new)


def _is_whole(rows: Any) -> bool:
    try:
        return isinstance(rows, list) and bool(totals(rows))
    except (TypeError, LookupError):
        return False


def bring_up_to_date(node: Node) -> None:
    """The caller holds the sweep's lock. On a full disk, the next sweep counts the same entries."""
    for uid in node.state.users():
        path = _path(node.state, uid)
        with suppress(OSError):
            stored, ledger = files.read_json(path), read(node.state, uid)
            content = {"format": FORMAT, "last": ledger.last, "rows": ledger.rows}
            if files.is_newer(stored, FORMAT) or stored == content:
                continue
            if not ledger.rows:
                files.remove(path)
                continue
            files.write_json(path, content, reader=uid)
            for name, amount in totals(ledger.new).items():
                node.journal.count(f"savings {name}", amount)
