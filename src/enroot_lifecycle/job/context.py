"""Where a user's containers and images go: by the cluster file, or else by the settings of the site."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import CLUSTER_FILE, Settings
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.images import fetch, leases
from enroot_lifecycle.images.cache import Cache, Cached, Lease
from enroot_lifecycle.images.cache_layout import BESIDE_LAYERS, VERSION
from enroot_lifecycle.images.registry import Registry
from enroot_lifecycle.images.site_cache import SiteCache
from enroot_lifecycle.linux.account import current_account, look_up
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.stack import pyxis, reference
from enroot_lifecycle.stack.enroot import DROPPED, Enroot
from enroot_lifecycle.state import fallbacks
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.text import is_number

# Slurm's time limit is the real bound; this one only ends what nothing else would.
PATIENCE_SECONDS = 12 * 3600

Tell = Callable[[str], None]


def current_job() -> int:
    if not is_number(job := os.environ.get("SLURM_JOB_ID", "")):
        raise BadInput("this is not inside a Slurm job", "run it from a batch script, or under salloc")
    # In a heterogeneous job every step gets the leader's id, and only its slurmstepd shows the component's.
    if "SLURM_HET_SIZE" in os.environ:
        # It loads psutil, for which every step on a registry image would wait.
        from enroot_lifecycle.stack.stepd import enclosing_jobs

        return next((own for own in enclosing_jobs() if leader_of(own) == int(job)), int(job))
    return int(job)


def leader_of(job: int) -> int:
    """All components of a heterogeneous job count as one, so that a tag means one image to them."""
    components = [value for name, value in os.environ.items() if name.startswith("SLURM_JOB_ID_HET_GROUP_")]
    first = os.environ.get("SLURM_JOB_ID_HET_GROUP_0", "")
    return int(first) if str(job) in components and is_number(first) else job


def site_of(settings: Settings) -> SiteCache:
    if not settings.images.shared:
        raise BadInput("this cluster has no site-wide image cache", "set images.shared in the cluster file")
    return SiteCache(settings.images)


class UserContext:
    def __init__(
        self,
        cluster: str = CLUSTER_FILE,
        tell: Tell = lambda _: None,
        on_phase: Tell = lambda _: None,
        find_scope: Callable[[], str] = lambda: "global",
    ) -> None:
        """`find_scope` reads container_scope from the site's files, where there is no cluster file."""
        self.tell, self._find_scope = tell, find_scope
        self.managed = cluster != CLUSTER_FILE or os.path.lexists(CLUSTER_FILE)
        self.settings = file.load(cluster).settings if self.managed else Settings()
        self.account = current_account()
        self.deadline = Deadline(PATIENCE_SECONDS)
        environment = {name: value for name, value in os.environ.items() if name not in DROPPED}
        if self.managed:
            environment = fetch.enroot_paths(self.settings, self.account) | environment
        enroot = Enroot(self.settings.enroot.program, environment)
        self.registry = Registry(enroot, self.settings.images, self.deadline, on_phase)

    @cached_property
    def data(self) -> str:
        path = self.account.expand(self.settings.paths.data) if self.managed else self.registry.setup.data
        os.makedirs(path, 0o700, exist_ok=True)
        return os.path.realpath(path)

    @cached_property
    def scope(self) -> str:
        return self.settings.pyxis.container_scope if self.managed else self._find_scope()

    @cached_property
    def cache(self) -> Cache:
        if self.managed:
            return fetch.cache_of(self.settings, self.account)
        directory = f"{self.registry.setup.cache}/{self.account.expand(BESIDE_LAYERS)}/{VERSION}"
        return Cache(directory, self.settings.images)

    def container(self, name: str, job: int) -> str:
        return f"{self.data}/{pyxis.directory_name(name, job, self.scope)}"

    def lease(self, job: int) -> Lease:
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        return leases.for_job(job, int(end) - time.time() + 86400 if is_number(end) else 0)

    def fetch(self, image: str, leader: int, layers: bool = False) -> Cached:
        """For a step, whose job keeps a lease on it."""
        with fetch.naming(image) as wanted:
            return self.cache.get(wanted, self.registry, self.lease(leader), leader, layers=layers)

    def log_fetch(self, job: int, action: str, how: str, image: str, file: str, began: float) -> None:
        seconds = time.monotonic() - began
        Journal("importer").log(os.getuid(), job, action, "an image", how, seconds)
        with suppress(OSError, Failure):
            # Elsewhere no epilog or sweep would take the note away.
            if self.managed and MountTable().is_local(self.data):
                fallbacks.append_fetch(self.data, job, action, image, file, how, seconds)

    @contextmanager
    def image_file(
        self, image: str, job: int | None, refresh: bool = False, layers: bool = False
    ) -> Iterator[str]:
        """With `layers`, it may be the list of them."""
        if reference.is_file(image):
            yield image
            return
        leader = job and leader_of(job)

        def work(lease: Lease) -> Cached:
            with fetch.naming(image) as wanted:
                return self.cache.get(wanted, self.registry, lease, leader, refresh=refresh, layers=layers)

        # With no cluster file there is no epilog, and no container that goes on reading the file.
        with fetch.leased(self.cache, work, leader if self.managed else None, self.deadline) as cached:
            yield self._told(image, cached)

    def share(self, image: str, group: int | None) -> str:
        """Put the image into the site's cache."""
        settings, owner = self.settings, site_of(self.settings).owner
        if not (account := look_up(owner)):
            raise Failure(f"cannot look up the user {owner!r}", "check images.shared_owner")
        if self.account.uid == account.uid:
            return self._told(image, fetch.share(settings, self.registry, image, group))
        if self.account.uid != 0:
            who = "root" if account.uid == 0 else f"root and {owner}"
            raise Failure(f"only {who} can fill the site's cache", "ask an admin, or leave --shared out")
        cached = fetch.share_as(account, settings, image, group, self.deadline, self.registry.on_phase)
        return self._told(image, cached)

    def _told(self, image: str, cached: Cached) -> str:
        self.tell(f"{reference.parse(image)}: {cached.how}")
        return cached.path
