"""Gets an image from a user's cache: as that user, or for root through a child with their rights."""

from __future__ import annotations

import hashlib  # noqa: F401 (a user's child needs it, and may be unable to read this Python)
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.images import leases
from enroot_lifecycle.images.cache import Cache, Cached, Lease
from enroot_lifecycle.images.cache_layout import DENIED, cache_template
from enroot_lifecycle.images.registry import Registry, within_memory
from enroot_lifecycle.images.site_cache import SiteCache
from enroot_lifecycle.images.unprivileged import UnprivilegedRegistry
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.account import Account, look_up
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import report
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.stack import reference
from enroot_lifecycle.stack.enroot import Denied, Enroot

# Does some work with the user's rights, given a time limit and what to call it.
Act = Callable[[Callable[[], Any], Deadline, str], Any]


def enroot_paths(settings: Settings, account: Account) -> dict[str, str]:
    templates = {key: getattr(settings.paths, key) for key in ("runtime", "cache", "data", "temp", "config")}
    return {f"ENROOT_{key.upper()}_PATH": account.expand(path) for key, path in templates.items() if path}


def cache_of(settings: Settings, account: Account) -> Cache:
    return Cache(
        account.expand(cache_template(settings)), settings.images, account.expand(settings.paths.runtime)
    )


@contextmanager
def naming(image: str) -> Iterator[reference.Reference]:
    wanted = reference.parse(image)
    try:
        yield wanted
    except Failure as error:
        # To the callers, TimedOut means that their own time is up.
        kind = Failure if isinstance(error, TimedOut) else type(error)
        raise kind(f"{wanted}: {error.message}", error.hint) from None


def share(settings: Settings, registry: Registry, image: str, group: int | None) -> Cached:
    if os.getuid() == 0:
        registry = UnprivilegedRegistry(registry, limits_of(settings))
    with naming(image) as wanted:
        return SiteCache(settings.images).fill(wanted, registry, group)


@contextmanager
def leased(
    cache: Cache,
    work: Callable[[Lease], Cached],
    job: int | None,
    deadline: Deadline,
    doing: str = "",
    act: Act = lambda work, *_: work(),
) -> Iterator[Cached]:
    """The image that `work` gets stays in its cache until the job's epilog; with none, for the block."""
    lease = leases.for_job(job) if job else Lease(holder=os.urandom(8).hex(), seconds=deadline.left())
    try:
        yield Cached(**act(lambda: work(lease).as_dict(), deadline, doing))
    finally:
        # A lease runs out by itself, too.
        with suppress(Failure):
            if not job:
                act(lambda: cache.end_lease(lease.holder), Deadline(2), "ending its lease")


def tools_of(account: Account, settings: Settings, deadline: Deadline) -> tuple[Account, Cache, Registry]:
    """For root, to hand to a child that has the user's rights."""
    account = (look_up(account.uid) or account).replace(gid=account.gid)
    return account, cache_of(settings, account), _registry_for(account, settings, deadline)


def leased_for(
    account: Account,
    settings: Settings,
    image: str,
    job: int | None,
    deadline: Deadline,
    may_import: bool = True,
    layers: bool = False,
) -> AbstractContextManager[Cached]:
    account, cache, registry = tools_of(account, settings, deadline)

    def work(lease: Lease) -> Cached:
        try:
            with naming(image) as wanted:
                return cache.get(wanted, registry, lease, job, may_import, layers=layers)
        except Denied as error:
            if not job:
                raise
            cache.leave_marker(DENIED, job)
            again = "the first step or `ensure`" if settings.enroot.wrapper else "`enroot-lifecycle ensure`"
            raise Denied(
                f"{error.message}; the prolog cannot see credentials in the job's environment",
                f"{again} will try again with them; if the job has none, {error.hint}",
            ) from None

    def act(work: Callable[[], Any], until: Deadline, doing: str) -> Any:
        return as_user(account, work, until, doing, limits=limits_of(settings))

    return leased(cache, work, job, deadline, f"fetching {reference.parse(image)}", act)


def share_as(
    account: Account,
    settings: Settings,
    image: str,
    group: int | None,
    deadline: Deadline,
    on_phase: Callable[[str], None],
) -> Cached:
    """For root, which may be squashed, and must not write where the account could have laid a link."""
    registry = _registry_for(account, settings, deadline)
    registry.on_phase = report

    def work() -> dict[str, Any]:
        return share(settings, registry, image, group).as_dict()

    doing, limits = f"fetching {reference.parse(image)}", limits_of(settings)
    return Cached(**as_user(account, work, deadline, doing, on_progress=on_phase, limits=limits))


def _registry_for(account: Account, settings: Settings, deadline: Deadline) -> Registry:
    identity = {
        "PATH": programs.PATH,
        "HOME": account.home or "/",
        "USER": account.name,
        "LOGNAME": account.name,
    }
    more = {"ENROOT_MAX_PROCESSORS": str(settings.precreate.cpus), "SLURM_JOB_UID": str(account.uid)}
    enroot = Enroot(settings.enroot.program, identity | more | enroot_paths(settings, account))
    rules = within_memory(settings.images, limits_of(settings).memory)
    # The child stops a little early, to clear away a partial import.
    return Registry(enroot, rules, deadline.changed(None, -min(deadline.left() / 4, 10)))
