"""Reads what the nodes' sweeps have left in paths.reports."""

import json
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.linux import children
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import reports

SECONDS = 60
NONE = "it has left you no report"
NEWER = "its report has a format that this version does not know; upgrade this host"
DAMAGED = "its report cannot be read; its next sweep replaces it"
# What reading raises when a key is missing, or holds something unexpected.
MALFORMED = (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError)
AGES = (
    (300, "under 5m old"),
    (1200, "5m to 20m old"),
    (3600, "20m to 1h old"),
    (6 * 3600, "1h to 6h old"),
    (86400, "6h to 1d old"),
    (7 * 86400, "1d to 7d old"),
    (float("inf"), "over 7d old"),
)


def finite(number: str) -> float:
    """Python reads and writes NaN and Infinity, which would spoil our JSON for other programs."""
    if not math.isfinite(value := float(number)):
        raise ValueError(number)
    return value


def ages(times: Mapping[str, float]) -> dict[str, list[str]]:
    """The nodes by the age of their reports, the oldest last. In bands, since no two are equally old."""
    found: dict[str, list[str]] = {words: [] for _, words in AGES}
    for node, moment in times.items():
        found[next(words for limit, words in AGES if time.time() - moment < limit)].append(node)
    return {words: nodes for words, nodes in found.items() if nodes}


def texts(
    directory: str,
    name: str,
    nodes: Sequence[str] | None,
    seconds: float = SECONDS,
    select: Callable[[bytes], bytes] = bytes,
) -> dict[str, str | Failure]:
    """That file of each of the nodes; by default, of all that have left the caller one."""
    found: dict[str, str | Failure] = dict.fromkeys(nodes or (), Failure(NONE))

    def read() -> None:
        for node, data in reports.read(directory, name, nodes):
            if isinstance(data, Failure):
                children.report([node, None, data.message])
            else:
                children.report([node, select(data).decode(errors="replace"), ""])

    def take(message: list[Any]) -> None:
        node, text, cause = message
        found[node] = Failure(cause) if text is None else text

    try:
        children.in_child(read, Deadline(seconds), f"reading {directory}", on_progress=take)
    except TimedOut as error:
        raise Failure(error.message, "check that its file server answers") from None
    return found


def logs(
    directory: str, nodes: Sequence[str] | None, jobs: Collection[int]
) -> dict[str, dict[str, Any] | str]:
    """Each node's entries of these jobs, as `log --json` has them, with the report's time; or why not."""

    def select(data: bytes) -> bytes:
        """The first line and the jobs' own. Parsing all the others would take a hundred times as long."""
        starts = {0}
        for mark in (b'"job": %d,' % job for job in jobs):
            at = -1
            while (at := data.find(mark, at + 1)) >= 0:
                starts.add(data.rfind(b"\n", 0, at) + 1)
        return b"[%b]" % b",".join(data[start : data.find(b"\n", start)] for start in sorted(starts))

    def parse(text: str) -> dict[str, Any] | str:
        try:
            head, *events = json.loads(text)
            if head["format"] != reports.FORMAT:
                return NEWER
            return {"format": 1, "time": finite(head["time"]), "events": events}
        except MALFORMED:
            return DAMAGED

    return {
        node: text.message if isinstance(text, Failure) else parse(text)
        for node, text in texts(directory, reports.LOG, nodes, select=select).items()
    }
