"""The one change that would speed this site most."""

import os
from collections.abc import Iterator, Sequence

from enroot_lifecycle import text
from enroot_lifecycle.config.template import fixed_part, in_home
from enroot_lifecycle.doctor.facts import Facts
from enroot_lifecycle.doctor.node import real_path
from enroot_lifecycle.doctor.strategy import OVERLAYS, Strategy
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.mounts import IN_RAM
from enroot_lifecycle.site import rooted
from enroot_lifecycle.site.finding import Finding
from enroot_lifecycle.state import events

NOTHING = "no setting is left; `pull --shared` and `stage` make an image ready before its first job"
IN_MEMORY = (
    "put paths.store on a disk, or set store.budget:"
    " the store is in RAM, so an image goes with its last job, and the next job unpacks it again"
)
# The latest of them stand for the site.
MAX_USERS = 20


def advice(facts: Facts, strategy: Strategy, findings: Sequence[Finding]) -> str:
    share = "have steps share one unpacked copy of each image, which this prevents"
    if strategy.way not in OVERLAYS:
        return f"{share}: {strategy.why_not['store']}"
    if strategy.steps not in OVERLAYS:
        return f"{share}: {strategy.steps_reason}"
    # No other setting helps much while each job starts from nothing.
    if _forgets_images(facts):
        return IN_MEMORY
    imports, first_uses = _waits(facts)
    choices = [
        *((imports, "imports", change) for change in _for_imports(facts, findings)),
        *((first_uses, "first uses", change) for change in _for_first_uses(facts)),
    ]
    if not choices:
        return NOTHING
    seconds, what, change = max(choices, key=lambda choice: choice[0])
    return f"{change} (jobs here have waited {text.duration(seconds)} for {what})" if seconds >= 1 else change


def _forgets_images(facts: Facts) -> bool:
    if not facts.mounts or facts.settings.store.budget is not None:
        return False
    return facts.mounts.covering(real_path(facts.store, facts.mounts)).kind in IN_RAM


def _for_imports(facts: Facts, findings: Sequence[Finding]) -> Iterator[str]:
    rules = facts.settings.images
    for each in findings:
        if each.id == "cache-unusable":
            yield f"{each.fix}, since every step imports its image again [{each.id}]"
    if not any(rooted.exists(facts.root, f"{each}/igzip") for each in programs.PATH.split(":")):
        yield "install igzip, from the package isal or isa-l-tools: it decompresses layers faster than gzip"
    if not rules.cache or not _may_be_shared(facts, rules.cache):
        yield "run `init --shared DIR` and install again: one node then downloads each layer for all"
    if not rules.shared:
        yield "set images.shared, and fill it with `pull --shared`: one import then serves all users"


def _may_be_shared(facts: Facts, template: str) -> bool:
    return in_home(template) or not (facts.mounts and facts.mounts.is_local(fixed_part(template)))


def _for_first_uses(facts: Facts) -> Iterator[str]:
    rules = facts.settings.precreate
    if rules.first_use != "lazy":
        if not (rules.trusted_image_dirs or rules.trusted_owners):
            yield "set precreate.trusted_image_dirs: root's images there then need no unpacking"
        yield 'set precreate.first_use = "lazy": an image then starts before it is unpacked'


def _waits(facts: Facts) -> tuple[float, float]:
    """The seconds spent on imports and on first uses, as far as the caller can read the log."""
    try:
        state = facts.state()
        uids = [] if not facts.mounts else [os.geteuid()] if os.geteuid() else state.latest_users(MAX_USERS)
        logged = [event for uid in uids for event in events.read(state, uid)]
    except (OSError, Failure):
        return 0, 0
    return (
        sum(event["seconds"] for event in logged if event["action"] == "fetched"),
        sum(
            event["seconds"]
            for event in logged
            if event.get("unpacked") and event.get("strategy") != "layers"
        ),
    )
