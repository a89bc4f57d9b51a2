"""Lets root fetch an image and parse none of it: enroot runs confined, under a uid that is nobody else's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images.cache_layout import FILE
from enroot_lifecycle.images.oci import DIGEST
from enroot_lifecycle.images.registry import Registry, scratch, within_memory
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import report
from enroot_lifecycle.linux.confine import Limits
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.linux.space import space_at
from enroot_lifecycle.stack.enroot import Enroot

# Above all that systemd gives out, and below 2**31, which some programs take for negative.
UIDS = range(0x7FFF8000, 0x7FFFFFFF)
# The rest of root's environment may hold secrets.
PASSED_ON = re.compile(
    r"PATH|ENROOT_(?!.*_PATH$).*|(?i:(all|no|https?)_proxy)|SSL_CERT_(DIR|FILE)|CURL_CA_BUNDLE|SOURCE_DATE_EPOCH"
)
CHUNK = 16 << 20


class UnprivilegedRegistry(Registry):
    def __init__(self, registry: Registry, limits: Limits, anonymous: bool = True) -> None:
        super().__init__(registry.enroot, registry.rules, registry.deadline, registry.on_phase)
        self._limits, self._anonymous = limits, anonymous
        # Each pull has its own, so that one registry's bytes cannot reach another's.
        uid = UIDS[int.from_bytes(os.urandom(4), "little") % len(UIDS)]
        self._account = Account(uid=uid, gid=uid, groups=())

    def for_the_site(self, anonymous: bool) -> Registry:
        return UnprivilegedRegistry(self, self._limits, anonymous)

    def digest(self, uri: str, patient: bool, lists: dict[str, str] | None = None) -> str:
        with self._home() as home:
            found = str(self._run(home, lambda registry: registry.digest(uri, patient), lambda: None))
        # It becomes a part of a path.
        if not DIGEST.fullmatch(found):
            raise Failure("the registry gave no digest", "check the registry's name")
        return found

    def fetch(self, uri: str, file: str, beat: Callable[[], None], patient: bool = True) -> None:
        def run(registry: Registry) -> None:
            registry.fetch(uri, os.path.abspath(FILE), lambda: None, patient)

        with self._home() as home:
            self._run(home, run, beat)
            self._copy_out(home, file, beat)

    @contextmanager
    def _home(self) -> Iterator[int]:
        """An open directory of the account's, on the disk of the temp path."""
        with (
            scratch(_open_to_others(self.temp()), self.deadline) as held,
            files.Descriptor(held, os.O_RDONLY | NO_FOLLOW) as outer,
        ):
            os.fchmod(outer, 0o711)
            os.mkdir("home", 0o700, dir_fd=outer)
            self._give(outer, "home")
            with files.Descriptor("home", os.O_RDONLY | NO_FOLLOW, outer) as home:
                yield home

    def _give(self, directory: int, name: str) -> None:
        try:
            os.chown(name, self._account.uid, self._account.gid, dir_fd=directory, follow_symlinks=False)
        except OSError as error:
            raise Failure(
                f"cannot give uid {self._account.uid} a temporary directory: {explain(error).message}",
                "put ENROOT_TEMP_PATH on a local file system, or name an account in images.shared_owner",
            ) from None

    def _run(self, home: int, work: Callable[[Registry], Any], beat: Callable[[], None]) -> Any:
        secrets = {} if self._anonymous else self._secrets()
        inherited = {
            name: value for name, value in self.enroot.environment.items() if PASSED_ON.fullmatch(name)
        }

        def as_account() -> Any:
            for name, content in secrets.items():
                files.write(f"./{name}", content)
            places = [f"ENROOT_{name}_PATH" for name in ("TEMP", "CACHE", "DATA", "RUNTIME", "CONFIG")]
            own = dict.fromkeys(["HOME", "TMPDIR", *places], os.getcwd())
            own |= {"ENROOT_MAX_PROCESSORS": str(self._limits.cpus), "USER": str(self._account.uid)}
            rules = within_memory(self.rules, self._limits.memory)
            return work(Registry(Enroot(self.enroot.program, inherited | own), rules, self.deadline, report))

        def on_phase(phase: str) -> None:
            beat()
            self.on_phase(phase)

        limits = self._limits.writing(space_at(home).free, home)
        return as_user(self._account, as_account, self.deadline, "fetching it", home, (), on_phase, limits)

    def _secrets(self) -> dict[str, bytes]:
        # enroot would run a password that starts with $ a second time, but only in a line's sixth field.
        credentials = re.sub(r"[ \t]password[ \t]", " \npassword ", self.enroot.credentials(self.deadline))
        return {".credentials": os.fsencode(credentials), ".curlrc": self.own_curlrc()}

    def _copy_out(self, home: int, file: str, beat: Callable[[], None]) -> None:
        """A new file, to which no descriptor or link of the account's leads."""
        self.on_phase("Copying the image to the site's cache")
        with open(os.open(FILE, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=home), "rb") as made:
            if os.fstat(made.fileno()).st_uid != self._account.uid:
                raise Failure("the import left a file that is not its own")
            with open(file, "xb") as copy:
                while chunk := made.read(CHUNK):
                    copy.write(chunk)
                    beat()


def _open_to_others(directory: str) -> str:
    """That directory, or the nearest above it that any uid can reach. Root's own are often closed."""
    reached = ""
    for name in os.path.realpath(directory).split("/")[1:]:
        if not os.stat(f"{reached}/{name}").st_mode & 0o001:
            break
        reached += f"/{name}"
    return reached or "/var/tmp"
