"""Checks that try, as ordinary users, what a container step will do."""

import shlex
import sys

from enroot_lifecycle.config.template import fixed_part, in_home
from enroot_lifecycle.doctor.enroot import userns_restriction
from enroot_lifecycle.doctor.facts import Facts, Findings, Skipped
from enroot_lifecycle.doctor.node import real_path
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision import directories
from enroot_lifecycle.setup import trials

# Root may be unable to try these, and they can hold no whiteout.
NO_WHITEOUTS = ("overlay", "nfs", "nfs4")


def data_mount(facts: Facts) -> Findings:
    mounts, template = facts.live(), facts.enroot_path("data")
    if not in_home(template) and (mount := mounts.covering(real_path(fixed_part(template), mounts))).noexec:
        message = f"{fixed_part(template)} is on {mount.point}, which is mounted noexec"
        yield finding("data-noexec", facts.enroot_place("data"), message)


def user_directories(facts: Facts) -> Findings:
    facts.for_trials()
    wanted = directories.wanted(facts.settings.paths)
    # A path that enroot does not use has a finding of its own, and is not ours to make.
    keys = [key for key, template in wanted.items() if template == facts.enroot_path(key)]
    for obstacle in trials.obstacles(facts.settings, keys):
        if not obstacle.stops_programs:
            yield finding("directory-blocked", obstacle.path, obstacle.message, obstacle.fix)
        elif not any(data_mount(facts)):
            yield finding("data-noexec", facts.enroot_place("data"), obstacle.message)


def temp_whiteouts(facts: Facts) -> Findings:
    mounts, template = facts.live(), facts.enroot_path("temp")
    if in_home(template):
        raise Skipped("the temp path is in the home directories")
    kind = mounts.covering(path := real_path(fixed_part(template), mounts)).kind
    if kind not in NO_WHITEOUTS:
        facts.as_root()
        try:
            if not trials.lack_of_whiteouts(fixed_part(template)):
                return
        except (OSError, Failure) as error:
            raise Skipped(explain(error).message) from None
    message = f"the temp path {path} is on {kind}, which cannot hold the whiteouts of an image's layers"
    yield finding("temp-no-whiteouts", facts.enroot_place("temp"), message)


def user_namespaces(facts: Facts) -> Findings:
    facts.as_root()
    if userns_restriction(facts):
        raise Skipped("AppArmor may allow enroot what it denies us")
    if why := trials.why_not(trials.user_namespace, trials.USERS[0]):
        message = f"an ordinary user cannot make a user and a mount namespace: {why}"
        yield finding("userns-denied", "/proc/sys/user/max_user_namespaces", message)


def package_for_users(facts: Facts) -> Findings:
    settings = facts.settings
    if not (facts.cluster_path and (settings.enroot.wrapper or settings.pyxis.importer)):
        return
    facts.for_trials()
    python = settings.hooks.python or sys.executable
    command = [python, "-I", "-c", "import enroot_lifecycle.job.wrapper"]
    if why := trials.why_not(lambda: programs.run(command, Deadline(trials.SECONDS)).status, trials.USERS[0]):
        message = f"an ordinary user cannot load the package with {shlex.quote(python)}: {why}"
        yield finding("package-closed", python, message)
