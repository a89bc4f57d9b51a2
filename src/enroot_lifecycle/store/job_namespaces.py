"""Shows an overlay to jobs to which Slurm has given a mount namespace of their own.

job_container/tmpfs and namespace/linux shut out all mounts that are made after a job's namespace, unless
Shared=true is set. Slurm 22.05 lacks that option, and makes the namespace even before the prolog.
"""

from __future__ import annotations

import os
from contextlib import suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.state import records
from enroot_lifecycle.state.node import Node

SECONDS = 3


def show(node: Node, uid: int, path: str) -> None:
    """Repeat our mount at `path` for each of the user's live jobs that lacks it.

    These copies need no removal, since they go with the mount point.
    """
    if not (namespaces := _by_job(MountTable())):
        return
    live = records.live(node.state, uid, node.boot)
    theirs = [namespaces[job] for record in live if (job := str(record.run.job)) in namespaces]
    # A step that cannot see its overlay says so, and unpacks the image.
    with suppress(Failure):
        in_child(lambda: _show_in_all(theirs, path), Deadline(SECONDS), "showing an overlay to its jobs")


def _by_job(mounts: MountTable) -> dict[str, str]:
    """Slurm holds each by a mount at BasePath/JOB/.ns, or at mnt below that. Only root can make one."""
    return {
        point.rpartition("/.ns")[0].rpartition("/")[2]: point
        for point, mount in mounts.visible.items()
        if mount.kind == "nsfs" and point.endswith(("/.ns", "/.ns/mnt"))
    }


def _show_in_all(namespaces: list[str], path: str) -> None:
    with open("/proc/self/ns/mnt", "rb") as ours:
        for namespace in namespaces:
            # The job may just have ended, or have a private directory in the store's place.
            with suppress(OSError, Failure):
                _show_in(namespace, path)
            syscalls.join_namespace(ours.fileno())


def _show_in(namespace: str, path: str) -> None:
    above, name = os.path.split(path)
    with open_directory(above) as cursor:
        directory, copy = cursor.status, syscalls.copy_mount(f"/proc/self/fd/{cursor.fd}/{name}")
    try:
        with open(namespace, "rb") as theirs:
            syscalls.join_namespace(theirs.fileno())
        # What the job has at this path may be its user's own work.
        with open_directory(above) as cursor:
            is_ours = os.path.samestat(cursor.status, directory)
            if is_ours and os.lstat(name, dir_fd=cursor.fd).st_dev == directory.st_dev:
                syscalls.attach_mount(copy, name, cursor.fd)
    finally:
        os.close(copy)
