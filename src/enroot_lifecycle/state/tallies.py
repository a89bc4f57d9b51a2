"""Counts how long containers took and which fell back on unpacking, for the metrics."""

from __future__ import annotations

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.state.events import Journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STEP = "step"  # unpacked its own container
# The histogram's upper bounds in seconds. They are in the counters' names, so add one but change none.
BOUNDS = ("0.1", "0.25", "0.5", "1", "2.5", "10", "30", "60", "180", "600", "+Inf")
# A step's time is its user's word.
MAX_SECONDS = 3600


def count_container(journal: Journal, settings: Settings, way: str, seconds: float) -> None:
    if way == "found":
        return
    journal.count(f"waits {way} {next(bound for bound in BOUNDS if seconds <= float(bound))}")
    journal.count(f"wait_seconds {way}", seconds)
    if way in ("extract", STEP) and settings.precreate.strategy != "extract":
        journal.count(f"fallbacks {STEP if way == STEP else 'request'}")


def count_note(journal: Journal, settings: Settings, event: dict[str, Any]) -> None:
    """Of what a step did without the service."""
    if event["action"] == "made":
        count_container(journal, settings, STEP, min(event["seconds"], MAX_SECONDS))
