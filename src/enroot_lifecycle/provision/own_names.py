"""What the wrapper does, as the user, for named containers that are mounted on their names."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import mount_points, programs
from enroot_lifecycle.linux.clock import GLANCE_SECONDS, Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.provision import client
from enroot_lifecycle.text import is_number, printable

DONE, FOR_ENROOT, UNUSABLE = 0, 3, 5
SECONDS = 600
# After a boot, a step may be there before the service is.
PATIENCE_SECONDS = 30


def main(action: str, *paths: str) -> int:
    if action == "unmount":
        return DONE if remove(paths[0]) else FOR_ENROOT
    deadline = Deadline(PATIENCE_SECONDS if action == "require" else 0)
    complaints = remount_named(paths, deadline)
    os.write(1, os.fsencode("\n".join(map(printable, complaints))))
    return UNUSABLE if complaints else DONE


def remove(path: str) -> bool:
    """False if it is no container of ours, or is still there."""
    if not _is_mounted(path):
        return False
    try:
        mount_points.remove_own(path, Deadline(SECONDS))
    except Failure:
        # AppArmor may keep user namespaces for enroot alone. The service frees a name that is emptied.
        with suppress(Failure):
            if os.lstat(path).st_uid == os.geteuid():
                programs.run(["chmod", "-R", "u+rwX", "--", path], Deadline(SECONDS), check=False)
                programs.run(["find", path, "-xdev", "-mindepth", "1", "-delete"], Deadline(SECONDS))
    with suppress(client.Unserved):
        _ask(os.path.basename(path))
    return not os.path.lexists(path)


def remount_named(paths: tuple[str, ...], deadline: Deadline) -> list[str]:
    """For names that show no files: mount them again, or free them. Returns why any cannot be used."""
    pause = GLANCE_SECONDS
    while True:
        try:
            said, trouble = _ask(""), ""
        except client.Unserved as why:
            said, trouble = [], str(why)
        # A service that says nothing of a name may have left it to another who is mounting it.
        undecided = (path for path in paths if os.path.basename(path) not in said[::3])
        if not (deadline.left() and any(map(_is_placeholder, undecided))):
            break
        # A service that refuses logs each request.
        time.sleep(min(pause, deadline.left()))
        pause = min(1.5 * pause, 2)
    reasons = {name: [cause, f"hint: {hint}"] for name, cause, hint in zip(*[iter(said)] * 3, strict=False)}
    complaints = []
    for path in paths:
        name = os.path.basename(path)
        with suppress(OSError, Failure):
            if name in reasons:
                complaints += [f"enroot-lifecycle: {name}: {reasons[name][0]}", reasons[name][1]]
            elif os.path.islink(path):
                client.clear_the_way(path, may_share=True)
            elif _is_mounted(path) and not os.listdir(path):
                mount_points.remove_own(path, Deadline(SECONDS))
            elif trouble and _is_placeholder(path):
                complaints += [f"enroot-lifecycle: {name} is not mounted since the node's reboot: {trouble}"]
                complaints += ["hint: the prolog of your next job on this node mounts it"]
    return complaints


def _ask(removed: str) -> list[str]:
    job = os.environ.get("SLURM_JOB_ID", "")
    return client.ask("remount", job if is_number(job) else 0, removed)


def _is_placeholder(path: str) -> bool:
    with suppress(OSError):
        return not (os.lstat(path).st_mode & 0o777 or _is_mounted(path))
    return False


def _is_mounted(path: str) -> bool:
    above, name = os.path.split(path)
    mount = MountTable().visible.get(os.path.join(os.path.realpath(above), name))
    return bool(mount and mount.source == "enroot-lifecycle")
