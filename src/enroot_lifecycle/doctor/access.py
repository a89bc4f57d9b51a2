"""Checks that try, as ordinary users, what a container step will do."""

import os
import shlex
import sys

from enroot_lifecycle.config.template import fixed_part, in_home
from enroot_lifecycle.doctor import problems
from enroot_lifecycle.doctor.enroot import USERNS
from enroot_lifecycle.doctor.node import real_path
from enroot_lifecycle.doctor.subject import Findings, Skipped, Subject
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision import directories
from enroot_lifecycle.setup import trials
from enroot_lifecycle.site import rooted

# Root may be unable to try these, and they can hold no whiteout.
NO_WHITEOUTS = ("overlay", "nfs", "nfs4")


def data_mount(subject: Subject) -> Findings:
    if message := _noexec(subject):
        yield problems.DATA_NOEXEC.at(*subject.enroot_place("data"), message)


def _noexec(subject: Subject) -> str | None:
    mounts, template = subject.live(), subject.enroot_path("data")
    if in_home(template) or not (mount := mounts.covering(real_path(fixed_part(template), mounts))).noexec:
        return None
    return f"{fixed_part(template)} is on {mount.point}, which is mounted noexec"


def user_directories(subject: Subject) -> Findings:
    subject.for_trials()
    wanted = directories.wanted(subject.settings.paths)
    # A path that enroot does not use has a finding of its own, and is not ours to make.
    keys = [key for key, template in wanted.items() if template == subject.enroot_path(key)]
    for obstacle in trials.obstacles(subject.settings, keys):
        if not obstacle.stops_programs:
            yield problems.DIRECTORY_BLOCKED.at(obstacle.path, None, obstacle.message, obstacle.fix)
        elif not _noexec(subject):
            yield problems.DATA_NOEXEC.at(*subject.enroot_place("data"), obstacle.message)


def temp_whiteouts(subject: Subject) -> Findings:
    mounts, template = subject.live(), subject.enroot_path("temp")
    if in_home(template):
        raise Skipped("the temp path is in the home directories")
    kind = mounts.covering(path := real_path(fixed_part(template), mounts)).kind
    if kind not in NO_WHITEOUTS:
        subject.as_root()
        try:
            if not trials.lack_of_whiteouts(fixed_part(template)):
                return
        except (OSError, Failure) as error:
            raise Skipped(explain(error).message) from None
    message = f"the temp path {path} is on {kind}, which cannot hold the whiteouts of an image's layers"
    yield problems.TEMP_NO_WHITEOUTS.at(*subject.enroot_place("temp"), message)


def user_namespaces(subject: Subject) -> Findings:
    subject.as_root()
    switch = f"/proc/sys/kernel/{USERNS}"
    if os.path.exists(switch) and rooted.read_text(subject.root, switch).strip() == "1":
        raise Skipped("AppArmor may allow enroot what it denies us")
    if why := trials.why_not(trials.user_namespace, trials.USERS[0]):
        message = f"an ordinary user cannot make a user and a mount namespace: {why}"
        yield problems.USERNS_DENIED.at("/proc/sys/user/max_user_namespaces", None, message)


def package_for_users(subject: Subject) -> Findings:
    settings = subject.settings
    if not (subject.cluster_path and (settings.enroot.wrapper or settings.pyxis.importer)):
        return
    subject.for_trials()
    command = [
        python := settings.hooks.python or sys.executable,
        "-I",
        "-c",
        "import enroot_lifecycle.job.wrapper",
    ]
    if why := trials.why_not(lambda: programs.run(command, Deadline(trials.SECONDS)).status, trials.USERS[0]):
        message = f"an ordinary user cannot load the package with {shlex.quote(python)}: {why}"
        yield problems.PACKAGE_CLOSED.at(python, None, message)


CHECKS = (data_mount, user_directories, temp_whiteouts, user_namespaces, package_for_users)
