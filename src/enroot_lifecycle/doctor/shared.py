"""Checks of the image caches and the reports. A file server knows only real users, so those are asked."""

import glob
import os
import re
from functools import partial

from enroot_lifecycle.cleanup import caches
from enroot_lifecycle.config.template import fixed_part
from enroot_lifecycle.doctor.facts import Facts, Findings
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.cache_layout import ENTRY
from enroot_lifecycle.linux.account import LOOKUP_SECONDS, Account, current_account, look_up_all
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.guarded import require_guarded
from enroot_lifecycle.linux.mounts import lineage
from enroot_lifecycle.setup import trials
from enroot_lifecycle.setup.permissions import owner_and_mode
from enroot_lifecycle.state import reports

SECONDS = 5
MAX_USERS = 5


def _users(facts: Facts) -> list[Account]:
    """Those who last had a job here. With none, one who is in no group stands for them all."""
    if os.geteuid():
        return [current_account()]
    uids = filter(None, facts.state().latest_users(MAX_USERS))
    return list(look_up_all(uids, Deadline(LOOKUP_SECONDS)).values()) or trials.USERS[:1]


def _closed(path: str, rights: int) -> str | None:
    """The directory that keeps this process from the path, or from making it."""
    nearest = next(filter(os.path.lexists, lineage(path)))
    if os.path.isdir(nearest) and os.access(nearest, rights if nearest == path else os.W_OK | os.X_OK):
        return None
    read_only = os.path.exists(nearest) and os.statvfs(nearest).f_flag & os.ST_RDONLY
    return owner_and_mode(nearest) + (", on a read-only file system" if read_only else "")


def _shut_out(users: list[Account], template: str, rights: int) -> str | None:
    for user in users:
        path = user.expand(template)
        if why := as_user(user, partial(_closed, path, rights), Deadline(SECONDS), f"trying {path}"):
            return f"{'an ordinary user' if user in trials.USERS else user.name} cannot use {path}: {why}"
    return None


def image_cache(facts: Facts) -> Findings:
    if not (template := facts.settings.images.cache):
        return
    facts.live()
    users = _users(facts)
    # The admin may make each user's directory, and has made none for a user with no account.
    if users[0] in trials.USERS and ("{home}" in template or _matches(template)):
        return
    if why := _shut_out(users, template, os.W_OK | os.X_OK):
        yield finding("cache-unusable", facts.cluster_path, f"images.cache: {why}")


def site_cache(facts: Facts) -> Findings:
    rules = facts.settings.images
    if not (path := rules.shared):
        return
    facts.live()
    users = _users(facts)

    def fault() -> str | None:
        # `pull --shared` makes it.
        if not os.path.exists(path):
            return None
        try:
            require_guarded(path, [rules.shared_owner], "")
        except Failure as error:
            return error.message
        return _shut_out(users, path, os.X_OK)

    if why := in_child(fault, Deadline(SECONDS), f"trying {path}"):
        fix = f"give it and all above it to {rules.shared_owner} or root, with mode 0755"
        yield finding("cache-unusable", facts.cluster_path, f"images.shared: {why}", fix)


def _matches(template: str) -> list[str]:
    """A few of the paths that fit, whatever stands in the fields."""
    pattern = "*".join(map(glob.escape, re.split(r"\{\w+\}", template)))
    return in_child(lambda: glob.glob(pattern)[:10], Deadline(SECONDS), f"listing {fixed_part(template)}")


def former_caches(facts: Facts) -> Findings:
    """The sweep empties those on this node's own disks."""
    mounts, state = facts.live(), facts.state()
    for role, template in caches.former(state, facts.settings):
        top = os.path.dirname(template)
        if role != "pulled" or "{home}" in top or mounts.is_local(fixed_part(top)):
            continue
        # A cache that is closed to us counts, since its images cannot be seen.
        if (found := _matches(top)) and (
            _matches(f"{template}/{ENTRY}{{key}}") or not os.access(found[0], os.R_OK | os.X_OK)
        ):
            message = f"images.cache used to lead to {found[0]}, which other nodes may share"
            yield finding("cache-abandoned", fixed_part(top), message)


def reports_directory(facts: Facts) -> Findings:
    if not (path := facts.settings.paths.reports):
        return
    facts.live()
    try:
        in_child(lambda: reports.enter_own_part(path), Deadline(SECONDS), f"opening {path}")
        why = _shut_out(_users(facts), path, os.W_OK | os.X_OK)
    except Failure as error:
        why = error.message
    if why:
        yield finding("reports-unusable", path, why)
