"""What the hooks leave on a node's disks, and the freeing of it."""

import os
from contextlib import suppress
from pathlib import Path

from enroot_lifecycle.cleanup import sweep as sweeper
from enroot_lifecycle.cleanup.planner import NodePlanner
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.setup import changes, machine
from enroot_lifecycle.site import rooted
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import COPIES, NOTE_FORMAT, State
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node, store_places
from enroot_lifecycle.store import cover, stranded
from enroot_lifecycle.store.layout import Store, known_places


def directories(root: Path, settings: Settings) -> list[str]:
    paths = settings.paths
    live = machine.is_live(root)
    stores = known_places(paths, State(paths.state, create=False)) if live else store_places(paths)
    ours = {**dict.fromkeys(stores, "the store"), paths.state: "records and logs"}
    return [f"{path}: {what}" for path, what in ours.items() if rooted.locate(root, path).exists()]


def inventory(settings: Settings) -> dict[str, str]:
    """What we made for jobs and is still there, by path, and the jobs whose end we have not seen."""
    node = Node(settings, Journal("uninstall"), create=False)
    planner = NodePlanner(node, Deadline(settings.sweep.timeout))
    found = {item.path: "an entry of the store" for item in planner.entries}
    for store in stranded.find(settings.paths, node.state):
        found[store.path] = "users can change a directory above this store; `doctor` says how to fix that"
    for held in planner.inventories:
        made = {name for record in held.records for name in record.made}
        for item in held.items:
            for_a_job = item.run or item.ensured or item.name in made
            if for_a_job or item.in_store or item.kind in ("staging", "trash"):
                found[item.path] = f"{item.kind} of uid {item.uid}"
        for record in held.records:
            if record.live or record.foreign:
                found[f"job {record.run.job}"] = "it may still be running"
        found |= dict.fromkeys(held.problems, "cannot look there")
    return found


def free(settings: Settings, name: str | None, dry_run: bool) -> sweeper.Report:
    """A last sweep, which spares the users' own containers and takes all of ours that is idle."""
    last = settings.replace(
        cleanup=settings.cleanup.replace(mode="observe", min_age=0),
        store=settings.store.replace(idle_after=0),
    )
    node = Node(last, Journal("uninstall"), create=not dry_run)
    report = sweeper.sweep(node, sweeper.squeue_for(node, name), dry_run)
    if report.skipped:
        raise Failure("a sweep is still running", "run `uninstall --purge` again when it has ended")
    return report


def remove_directories(settings: Settings) -> None:
    """Once they hold nothing of a job. An admin may have named a directory that holds other things too."""
    node = Node(settings, Journal("uninstall"), create=False)
    state = node.state
    places = known_places(settings.paths, state)
    stores = [Path(store.place) for store in Store.find_all(settings.paths, state.mounts, state)]
    for store in stores:
        with open_directory(str(store)) as cursor:
            cover.take_off(cursor.fd)
    with state.lock(locks.task("sweep"), Deadline(0)):
        for uid in state.users():
            for name in files.names_in(state.user_directory(uid)):
                files.remove(f"{state.user_directory(uid)}/{name}")
        for name in files.names_in(state.path):
            path = f"{state.path}/{name}"
            is_note = name.endswith(".json") and files.read_json(path).get("format") == NOTE_FORMAT
            if is_note or name.startswith(files.TEMPORARY):
                files.remove(path)
        files.remove(state.lock_file)
    # Those from before the store moved.
    for copy in (each for store in stores for each in store.glob(f"{COPIES}/*/*")):
        files.remove(str(copy))
    ours = [each for store in stores for each in (*store.glob("v*"), store / COPIES)]
    inner = [path for each in ours for path in each.glob("*")]
    empty = [*inner, *ours, *stores, *map(state.user_directory, state.users())]
    changes.remove_if_empty(Path("/"), [*map(str, empty), f"{state.path}/users", state.path])
    for above, name in map(os.path.split, places):
        # What a stranded store leaves. A user may have laid a link on the way to it.
        with suppress(OSError, Failure), open_directory(above, state.mounts) as cursor:
            os.rmdir(name, dir_fd=cursor.fd)
    if settings.sweep.metrics_file and os.path.isfile(settings.sweep.metrics_file):
        files.remove(settings.sweep.metrics_file)
