"""A user's or a team's cache of images from registries, with the site's before it. It runs as the user."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import partial

from enroot_lifecycle.config.settings import Images
from enroot_lifecycle.config.template import is_personal
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images import leases
from enroot_lifecycle.images.cache_directory import NO_ROOM, CacheDirectory, Resolution, name_of
from enroot_lifecycle.images.cache_layout import DENIED, IN_SITE, LEASED, PIN, digest_in, key_of, list_key
from enroot_lifecycle.images.leases import Lease as Lease
from enroot_lifecycle.images.registry import Registry
from enroot_lifecycle.images.site_cache import Cached as Cached
from enroot_lifecycle.images.site_cache import SiteCache
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.removal import clear
from enroot_lifecycle.policy.collect import PIN_SECONDS
from enroot_lifecycle.stack.enroot import PassingFault
from enroot_lifecycle.stack.reference import Reference
from enroot_lifecycle.text import digest, duration

PRIVATE, TEAMS = 0o700, 0o2770


class NotCached(Failure):
    """And the caller may not import it."""


def _once_key(holder: str) -> str:
    return f"once-{digest(holder, 24)}"


def _read_link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except (FileNotFoundError, PermissionError):
        return None


def _is_recent(path: str, seconds: float) -> bool:
    try:
        return time.time() - os.lstat(path).st_mtime < seconds
    except FileNotFoundError:
        return False


class Cache:
    def __init__(self, directory: str, rules: Images, runtime: str | None = None) -> None:
        """`runtime` is the user's runtime path, where markers are left for the epilog and the wrapper."""
        self.directory, self.rules, self.runtime = directory, rules, runtime
        self.is_teams = bool(rules.cache and "{gid}" in rules.cache and not is_personal(rules.cache))
        self.own = CacheDirectory(directory, rules.budget, TEAMS if self.is_teams else PRIVATE)
        self.site = SiteCache(rules) if rules.shared else None

    def get(
        self,
        reference: Reference,
        registry: Registry,
        lease: Lease,
        job: int | None,
        may_import: bool = True,
        refresh: bool = False,
        layers: bool = False,
    ) -> Cached:
        """With `refresh`, only what the registry says now will do.

        With `layers`, an image that no cache has as a file is not imported: the result is a `LayerList`.
        """
        search = _Search(self, reference, registry, lease, may_import, layers)
        stale_for = 0 if refresh else self.rules.stale_for
        if job:
            self.leave_marker(LEASED, job)
        if not job or search.obstacle:
            return search.latest(stale_for)[1]
        # The first node of a job to have the image decides what the tag means for them all.
        pin = f"{self.directory}/{PIN}{job}.{name_of(reference)}"
        if key := _read_link(pin):
            if _is_recent(pin, PIN_SECONDS):
                return search.obtain(key)
            files.remove(pin)
        if not lease.job:
            self._drop_pins(set())
        key, cached = search.latest(stale_for)
        try:
            if not reference.digest or key.startswith(IN_SITE):
                os.symlink(key, pin)
        except FileExistsError:
            if (first := _read_link(pin) or key) != key:
                return search.obtain(first)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        return cached

    def resolutions(self, reference: Reference, layers: bool = False) -> list[Resolution]:
        """The images here that it is known to stand for. Of a tag, only the latest word counts."""
        found = [own] if (own := self.own.resolution(reference)) else []
        if self.site and (theirs := self.site.resolution(reference)):
            found.append(theirs.replace(key=IN_SITE + theirs.key))
        found.sort(key=lambda resolution: -resolution.confirmed)
        if reference.digest:
            key, now = key_of(reference.digest), time.time()
            found = [Resolution(key=key, confirmed=now), Resolution(key=IN_SITE + key, confirmed=now), *found]
        elif found:
            key, confirmed = found[0].key.removeprefix(IN_SITE), found[0].confirmed
            found = [Resolution(key=place + key, confirmed=confirmed) for place in (IN_SITE, "")]
        return [each for each in found if self._has(each.key) or (layers and self._has(list_key(each.key)))]

    def _has(self, key: str) -> bool:
        cache = self.site if key.startswith(IN_SITE) else self.own
        return cache is not None and os.access(cache.file(key.removeprefix(IN_SITE)), os.R_OK)

    def get_once(self, uri: str, registry: Registry, lease: Lease) -> Cached:
        """For an image of a local daemon, which has no digest to ask for. It goes with its lease."""
        self.make_directory()
        key, fetch = _once_key(lease.holder), partial(registry.fetch, uri)
        clear(self.own.entry(key))
        how = self.own.add(key, fetch, uri, lease, registry.deadline, registry.on_phase)
        return Cached(path=self.own.file(key), how=how)

    def hold(self, entry: str, job: int) -> None:
        """Lease an entry by its real path, if it is in one of the caches that the job's epilog visits."""
        for cache in filter(None, (self.own, self.site)):
            if os.path.dirname(entry) == os.path.realpath(cache.directory):
                self.leave_marker(LEASED, job)
                leases.take(cache.leases_of(entry), leases.for_job(job))

    def end_lease(self, holder: str) -> None:
        self._end_everywhere(Lease(holder=holder, seconds=0))
        with suppress(PermissionError):
            clear(self.own.entry(_once_key(holder)))

    def end_job(self, job: int) -> None:
        """Its leases from this node go, and its pins with the last node's."""
        self._drop_pins(self._end_everywhere(leases.for_job(job)), str(job))
        for marker in (DENIED, LEASED):
            self.drop_marker(marker, job)

    def _end_everywhere(self, lease: Lease) -> set[str]:
        jobs: set[str] = set()
        for cache in filter(None, (self.own, self.site)):
            with suppress(PermissionError):
                jobs |= cache.end_lease(lease)
        return jobs

    def _drop_pins(self, leasing: set[str], ended: str = "") -> None:
        for name in (name for name in files.names_in(self.directory) if name.startswith(PIN)):
            path, job = f"{self.directory}/{name}", name.removeprefix(PIN).partition(".")[0]
            if job not in leasing and (job == ended or not _is_recent(path, PIN_SECONDS)):
                files.remove(path)

    def _marker(self, marker: str, job: int) -> str:
        return f"{self.runtime}/{marker.format(uid=os.getuid(), job=job)}"

    def leave_marker(self, marker: str, job: int) -> None:
        # With no runtime path, no prolog has run here, and no epilog will.
        with suppress(OSError):
            if self.runtime:
                os.close(os.open(self._marker(marker, job), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))

    def has_marker(self, marker: str, job: int) -> bool:
        return bool(self.runtime) and os.path.lexists(self._marker(marker, job))

    def drop_marker(self, marker: str, job: int) -> None:
        if self.runtime:
            files.remove(self._marker(marker, job))

    def make_directory(self) -> None:
        top = os.path.dirname(self.directory)
        try:
            if self.is_teams:
                _make_parents(top)
            else:
                # By default that is enroot's layer cache, which enroot would have made private.
                os.makedirs(os.path.dirname(top), 0o777 if self.rules.cache else 0o700, exist_ok=True)
            for path in (top, self.directory):
                files.make_directory(path, self.own.mode)
                self._claim(path)
        except OSError as error:
            raise Failure(
                f"cannot make the image cache: {explain(error).message}",
                "run this on a compute node, or set images.cache to a place where users can make a directory",
            ) from None

    def _claim(self, path: str) -> None:
        status, name = os.stat(path), os.lstat(path)
        mine = name.st_uid == os.getuid()
        # An outsider's link may lead to a directory of the team's now, and to their own a moment later.
        teams = status.st_gid == os.getgid() and (name.st_gid == os.getgid() or name.st_uid == 0)
        if status.st_mode & 0o002 or not (mine or (self.is_teams and teams)):
            raise Failure(f"others can change the image cache {path}", "remove it, or change images.cache")
        if self.is_teams and mine and (status.st_gid != os.getgid() or status.st_mode & TEAMS != TEAMS):
            os.chown(path, -1, os.getgid())
            os.chmod(path, TEAMS)


def _make_parents(path: str) -> None:
    """Whatever the first user's umask, the others must get through."""
    if not os.path.isdir(parent := os.path.dirname(path)):
        _make_parents(parent)
        files.make_directory(parent, 0o755)


class _Search:
    """For one image, on behalf of one caller."""

    def __init__(
        self,
        cache: Cache,
        reference: Reference,
        registry: Registry,
        lease: Lease,
        may_import: bool,
        layers: bool,
    ) -> None:
        self.cache, self.own, self.reference, self.registry = cache, cache.own, reference, registry
        self.lease, self.may_import, self.layers = lease, may_import, layers
        self.warning = ""
        # The site's cache serves even where the user can have none.
        self.obstacle: Failure | None = None
        try:
            cache.make_directory()
        except Failure as error:
            if not cache.site:
                raise
            self.obstacle = error

    def latest(self, stale_for: float) -> tuple[str, Cached]:
        """The image and its key. In an outage, one that was confirmed within `stale_for` may stand in."""
        known = self.cache.resolutions(self.reference, self.layers)
        if self.obstacle:
            known = [each for each in known if each.key.startswith(IN_SITE)]
        # A digest never moves.
        for each in known if self.reference.digest else ():
            if cached := self._take(each.key):
                return each.key, cached
        stand_ins = [each for each in known if each.age() < stale_for]
        try:
            return self._current(patient=not stand_ins)
        except PassingFault as fault:
            for each in stand_ins:
                if cached := self._take(each.key):
                    risk = f"its tag may have moved in the last {duration(round(each.age()))}"
                    warning = f"{fault.message}, so the cached image is used; {risk}"
                    return each.key, Cached(path=cached.path, how=f"warning: {warning}", warning=warning)
            raise

    def _current(self, patient: bool) -> tuple[str, Cached]:
        exact = self.reference.digest
        # The digest of a list of images is not that of this machine's, under which the site's cache has it.
        given = exact if exact and not self.cache.site else self._ask(patient)
        confirmed = self.registry.answered_at()
        if cached := self._from_site(key_of(given)):
            key = IN_SITE + key_of(given)
        else:
            cached = self.obtain(key := key_of(exact or given), patient)
        self._remember(self.reference, Resolution(key=key, confirmed=confirmed))
        return key, cached

    def _ask(self, patient: bool) -> str:
        """One more link says what the tag's last list of images held, so that a HEAD confirms the tag."""
        noted = self.reference.replace(version=f"{self.reference.version} list")
        last = self.own.resolution(noted)
        lists = {words[0]: words[1]} if last and len(words := last.key.split()) == 2 else {}
        count, given = len(lists), self.registry.digest(self.reference.uri(), patient, lists)
        if len(lists) > count:
            self._remember(noted, Resolution(key=" ".join(lists.popitem()), confirmed=time.time()))
        return given

    def _remember(self, reference: Reference, resolution: Resolution) -> None:
        # A user who is over quota can still use what they have.
        with suppress(OSError):
            if not self.obstacle:
                self.own.remember(reference, resolution)

    def _take(self, key: str) -> Cached | None:
        if key.startswith(IN_SITE):
            return self._from_site(key.removeprefix(IN_SITE))
        for held in (key, list_key(key)) if self.layers else (key,):
            if self.own.lease(held, self.lease, str(self.reference)):
                return self._own(held, "from the cache")
        return None

    def obtain(self, key: str, patient: bool = True) -> Cached:
        if key.startswith(IN_SITE) and (cached := self._take(key)):
            return cached
        if self.obstacle:
            raise self.obstacle
        if cached := self._take(key := key.removeprefix(IN_SITE)):
            return cached
        if not self.may_import:
            raise NotCached("it is not in the cache, and the prolog may not import", "run `pull` first")
        uri, source, registry = self.reference.uri(digest_in(key)), str(self.reference), self.registry
        if self.layers:
            key, fetch = list_key(key), partial(registry.list_layers, uri, source, patient=patient)
        else:
            fetch = partial(registry.fetch, uri, patient=patient)
        how = self.own.add(key, fetch, source, self.lease, registry.deadline, registry.on_phase, patient)
        return self._own(key, "downloaded its manifest" if self.layers else how)

    def _own(self, key: str, how: str) -> Cached:
        if self.warning:
            how += f"; warning: {self.warning}"
        return Cached(path=self.own.file(key), how=how, warning=self.warning)

    def _from_site(self, key: str) -> Cached | None:
        try:
            return self.cache.site.take(key, self.lease) if self.cache.site else None
        except (OSError, Failure) as error:
            self.warning = f"the site's copy is not used: {explain(error).message}"
            return None
