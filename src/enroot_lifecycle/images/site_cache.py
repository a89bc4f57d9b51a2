"""The site's cache: root or one account fills it, and every user reads it.

Users can write only in each entry's directory of leases, of which nothing is read but names and times.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from functools import partial

from enroot_lifecycle.config.settings import Images
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images import leases
from enroot_lifecycle.images.cache_directory import CacheDirectory, Resolution
from enroot_lifecycle.images.cache_layout import FILE, LEASES, REFERENCE, VERSION, key_of
from enroot_lifecycle.images.leases import Lease
from enroot_lifecycle.images.registry import Registry
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.guarded import require_guarded
from enroot_lifecycle.stack.enroot import Denied
from enroot_lifecycle.stack.reference import Reference, parse
from enroot_lifecycle.value import Value

FILLING_SECONDS = 3600
OWNERSHIP = (
    "images.shared and all above it must be root's or images.shared_owner's, and writable by no one else; "
    "where root is squashed, name another account in images.shared_owner"
)


class Cached(Value):
    path: str
    how: str
    warning: str = ""


class SiteCache(CacheDirectory):
    def __init__(self, rules: Images) -> None:
        super().__init__(f"{rules.shared}/{VERSION}", rules.shared_budget)
        self.owner = rules.shared_owner

    def leases_of(self, entry: str) -> str:
        return f"{entry}/{LEASES}"

    def take(self, key: str, lease: Lease) -> Cached | None:
        """None unless it is here for this user to read. Raises if others could have changed it."""
        if not os.access(path := self.file(key), os.R_OK):
            return None
        self._require_guarded(self.directory)
        self._require_guarded(path)
        how, warning = "from the site's cache", ""
        try:
            leases.take(self.leases_of(self.entry(key)), lease)
        except OSError as error:
            # The node may have the file system read-only.
            warning = f"it has no lease, so it may be evicted while in use: {explain(error).message}"
            how += f"; warning: {warning}"
        return Cached(path=path, how=how, warning=warning) if os.path.exists(path) else None

    def fill(self, reference: Reference, registry: Registry, group: int | None) -> Cached:
        """For all users, the image is fetched with no credentials, which proves that it is no secret."""
        if group is not None and os.getuid() != 0 and group not in (os.getgid(), *os.getgroups()):
            raise Failure(f"{self.owner} is not in the group {group}", "add the account to that group")
        self._make_directory()
        # A purge on a scratch file system takes empty directories.
        for directory in self.lease_directories():
            with suppress(FileNotFoundError):
                files.make_directory(directory, 0o1777)
        registry = registry.for_the_site(anonymous=group is None)
        reference = reference.replace(user=None) if group is None else reference
        lease = Lease(holder=os.urandom(8).hex(), seconds=FILLING_SECONDS)
        try:
            exact = registry.digest(reference.uri(), patient=True)
            key, source = key_of(exact), str(reference)
            resolution = Resolution(key=key, confirmed=registry.answered_at())
            if self.lease(key, lease, source):
                how = "in the site's cache already"
            else:
                fetch = partial(registry.fetch, reference.uri(exact), patient=True)
                finish = partial(_open, group=group)
                how = self.add(key, fetch, source, lease, registry.deadline, registry.on_phase, finish=finish)
            _require_own_origin(reference, self.entry(key), group)
            _set_readers(self.file(key), group)
            self.remember(reference, resolution)
            self.trim()
        except Denied as error:
            if group is not None:
                raise
            raise Failure(
                f"{error.message} without credentials, so the image cannot be shared with all users",
                "check the name; to share a private image with one group, add --group",
            ) from None
        finally:
            self.end_lease(lease)
        return Cached(path=self.file(key), how=how)

    def _make_directory(self) -> None:
        missing = [path for path in _way_to(self.directory) if not os.path.exists(path)]
        if missing:
            self._require_guarded(os.path.dirname(missing[0]), may_be_sticky=True)
        for path in missing:
            try:
                files.make_directory(path, 0o755)
            except OSError as error:
                hint = f"make it for {self.owner}; where root is squashed, set images.shared_owner"
                raise Failure(explain(error).message, hint) from None
        self._require_guarded(self.directory)
        for path in _way_to(os.path.realpath(self.directory)):
            if not os.stat(path).st_mode & 0o011:
                raise Failure(f"no user can enter {path}", "run chmod a+rx on it")

    def _require_guarded(self, path: str, may_be_sticky: bool = False) -> None:
        require_guarded(path, [self.owner], OWNERSHIP, may_be_sticky)


def _way_to(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:end]) or "/" for end in range(1, len(names) + 1)]


def _open(entry: str, group: int | None) -> None:
    _set_readers(f"{entry}/{FILE}", group)
    os.mkdir(f"{entry}/{LEASES}")
    os.chmod(f"{entry}/{LEASES}", 0o1777)
    os.chmod(entry, 0o755)


def _require_own_origin(reference: Reference, entry: str, group: int | None) -> None:
    """Any registry can name any digest, so only the image's own repository can give it other readers."""
    status, source = os.stat(f"{entry}/{FILE}"), os.readlink(f"{entry}/{REFERENCE}")
    readers, origin = None if status.st_mode & stat.S_IROTH else status.st_gid, parse(source)
    is_own = (origin.registry, origin.repository) == (reference.registry, reference.repository)
    if readers != group and not is_own:
        raise Failure(
            f"the site's cache has this image from {source}, for other readers",
            "to change who reads it, pull it under that name",
        )


def _set_readers(file: str, group: int | None) -> None:
    """Only what differs is set: any change makes it a new image to the nodes' stores."""
    status, mode = os.stat(file), 0o644 if group is None else 0o640
    if group is not None and group != status.st_gid:
        os.chown(file, -1, group)
    if stat.S_IMODE(status.st_mode) != mode:
        os.chmod(file, mode)
    # A default ACL above would let more people read it than its mode says.
    with suppress(OSError):
        if "system.posix_acl_access" in os.listxattr(file):
            os.removexattr(file, "system.posix_acl_access")
