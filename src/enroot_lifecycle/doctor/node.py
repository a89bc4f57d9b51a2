"""Checks of the node's file systems and of its sweeper."""

import os
import stat
import time

from enroot_lifecycle import text
from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.config.template import fixed_part, in_home
from enroot_lifecycle.doctor.facts import Facts, Findings
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux import cgroups
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.confine import confined
from enroot_lifecycle.linux.mounts import IN_RAM, LOCAL, MountTable, lineage
from enroot_lifecycle.linux.paths import is_sealed
from enroot_lifecycle.linux.space import measure, space_at
from enroot_lifecycle.setup.permissions import chown_command, existing_ancestors, owner_and_mode, owner_of
from enroot_lifecycle.site import plugstack, rooted
from enroot_lifecycle.state.node import store_places
from enroot_lifecycle.store import fuse, stranded

SMALL_BYTES = 4 << 30
MEASURE_SECONDS = 5
SCHEDULES = {
    "cron": "/etc/cron.d/enroot-lifecycle",
    "systemd": "/etc/systemd/system/enroot-lifecycle-sweep.timer",
}


def real_path(path: str, mounts: MountTable) -> str:
    """A network file system is not touched, since it may hang."""
    return os.path.realpath(path) if mounts.is_local(path) else path


def data_file_system(facts: Facts) -> Findings:
    mounts, template = facts.live(), facts.enroot_path("data")
    if in_home(template):
        return
    place, data = facts.enroot_place("data"), real_path(fixed_part(template), mounts)
    store = real_path(facts.store, mounts)
    kind = mounts.covering(data).kind
    if kind not in LOCAL and kind != "unknown":
        yield finding("data-on-network", place, f"{data} is on {kind}, which other nodes may share")
    # With the store on a disk, memory holds only links to the containers that we make.
    elif kind in IN_RAM and mounts.covering(store).kind in IN_RAM:
        above, name = os.path.split(data)
        held = measure(above, [name], Deadline(MEASURE_SECONDS)).get(name) if os.path.isdir(data) else 0
        if held is None:
            amount = "an unknown amount"
        else:
            amount = f"at least {text.size(held)}" if os.geteuid() else text.size(held)
        yield finding("data-in-ram", place, f"{data} is on {kind}, and holds {amount} of memory")


def store_place(facts: Facts) -> Findings:
    mounts, paths = facts.live(), facts.settings.paths
    if not facts.cluster_path or facts.settings.precreate.strategy == "extract":
        return
    place, best = facts.store, store_places(paths)[0]
    disk, data_disk = (mounts.covering(real_path(path, mounts)) for path in (place, os.path.dirname(best)))
    if place != best and disk.device != data_disk.device:
        message = (
            f"the data path's file system, {data_disk.point}, has no place that only root can change,"
            f" so the store is in {place}, on {disk.point}"
        )
        yield finding(
            "store-elsewhere", facts.enroot_place("data"), message, _sealing_advice(os.path.dirname(best))
        )


def store_stranded(facts: Facts) -> Findings:
    facts.as_root()
    for store in stranded.find(facts.settings.paths, facts.state()):
        message = "users can now change this store or a directory above it, so it is no longer used"
        if is_sealed(store.status):
            fix = _sealing_advice(os.path.dirname(store.path))
        else:
            fix = "delete it, once no job uses it: others can write to it"
        yield finding("store-stranded", store.path, message, fix)


def _sealing_advice(directory: str) -> str:
    """The sticky bit leaves users their right to make directories."""
    ancestors = [(path, os.lstat(path)) for path in existing_ancestors(directory)]
    if os.path.islink(last := ancestors[-1][0]):
        return f"set paths.store: {last} is a link of {owner_of(last)}, which root does not follow"
    loose = [
        path
        for path, status in ancestors
        if status.st_uid or (status.st_mode & 0o022 and not status.st_mode & 0o1000)
    ]
    return chown_command(loose, "root", "+t")


def pyxis_runtime_path(facts: Facts) -> Findings:
    facts.live()
    if not (pyxis := facts.pyxis):
        return
    for each in existing_ancestors(path := pyxis.runtime_path):
        status = os.lstat(each)
        # A site may keep a directory for one group, which its users then have.
        if stat.S_ISDIR(status.st_mode) and not status.st_mode & (0o011 if status.st_gid else 0o001):
            message = f"{owner_and_mode(each)}, so users cannot reach Pyxis's runtime_path, and cannot import"
            yield finding("directory-blocked", each, message, chown_command([each], "root:", "755"))
            return
    if os.path.isdir(path):
        return
    place, parent = pyxis.entry, os.path.dirname(path.rstrip("/"))
    if os.path.isdir(parent):
        yield finding("pyxis-runtime-missing", place, f"{path} is not there")
    else:
        yield finding("pyxis-runtime-parent", place, f"{parent} is not there, and Pyxis makes only {path}")


def pyxis_runtime_space(facts: Facts) -> Findings:
    facts.live()
    pyxis = facts.pyxis
    if not pyxis or not pyxis.runtime_path.startswith("/"):
        return
    if pyxis.entry.options.get("importer") or pyxis.entry.options.get("use_enroot_load") in plugstack.YES:
        return
    capacity = space_at(next(filter(os.path.exists, lineage(pyxis.runtime_path)))).capacity
    if 0 < capacity < SMALL_BYTES:
        message = (
            f"{pyxis.runtime_path} must hold whole images, and its file system has {text.size(capacity)}"
        )
        yield finding("pyxis-runtime-small", pyxis.entry, message)


def confinement(facts: Facts) -> Findings:
    facts.as_root()
    limits, deadline = limits_of(facts.settings), Deadline(MEASURE_SECONDS)
    if lacking := confined(lambda lacking: lacking, limits, deadline, "trying the limits"):
        place = cgroups.TOP if lacking[0].endswith("cgroup") else "/proc/self/ns"
        message = f"work for a user outside their job gets no {', no '.join(lacking)}"
        yield finding("confinement-lacking", place, message)


def lazy_reader(facts: Facts) -> Findings:
    if facts.settings.precreate.first_use != "lazy":
        return
    facts.live()
    try:
        fuse.require_suitable(Deadline(MEASURE_SECONDS))
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except (OSError, Failure) as error:
        yield finding("lazy-unavailable", facts.cluster_path, explain(error).message)


def sweeper_scheduled(facts: Facts) -> Findings:
    if not rooted.exists(facts.root, schedule := SCHEDULES[facts.settings.sweep.scheduler]):
        yield finding("sweeper-not-scheduled", schedule, "nothing starts the sweeper")


def sweeper_ran(facts: Facts) -> Findings:
    facts.live()
    sweep = facts.settings.sweep
    if not rooted.exists(facts.root, schedule := SCHEDULES[sweep.scheduler]):
        return
    note, now = facts.state().note("sweep"), time.time()
    last, good = (value if isinstance(value := note.get(key), int | float) else 0 for key in ("time", "good"))
    # A sweep may start anywhere in its interval, so two may lie nearly two intervals apart.
    overdue = now - 2 * sweep.interval - sweep.timeout
    if last and good < overdue < last:
        since = f"for {text.duration(now - good)}" if good else "so far"
        yield finding("sweeper-not-running", schedule, f"every sweep has failed {since}")
    elif (last or rooted.under(facts.root, schedule).stat().st_mtime) < overdue:
        message = f"the last sweep was {text.duration(now - last)} ago" if last else "no sweep has ever run"
        yield finding("sweeper-not-running", schedule, message)
