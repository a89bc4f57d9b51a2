"""Talks to registries, also through enroot: with retries, a limit on stalls, and nothing left behind."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from enroot_lifecycle.config.settings import Images
from enroot_lifecycle.errors import Failure, systems_reason
from enroot_lifecycle.images.oci import PAUSES, Repository
from enroot_lifecycle.linux import files, programs, staging
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import STAGING
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.removal import clear
from enroot_lifecycle.stack.enroot import HEADERS, Enroot, PassingFault, Setup
from enroot_lifecycle.stack.reference import Reference, parse

T = TypeVar("T")

ZSTD, UNCOMPRESSED = "-comp zstd -Xcompression-level 1", "-noI -noD -noF -noX"


@contextmanager
def scratch(temp: str, deadline: Deadline) -> Iterator[str]:
    """A new directory in the temp path. Its lock tells a sweep that it is not yet a leftover."""
    # Those of the user's killed imports go first. There may be no sweeper to take them.
    if MountTable().is_local(os.path.realpath(temp)):
        for path in (f"{temp}/{name}" for name in files.names_in(temp) if name.startswith(STAGING)):
            with suppress(OSError, Failure), staging.held(path, Deadline(0), make=False):
                clear(path)
    with staging.held(path := f"{temp}/{STAGING}{os.urandom(8).hex()}", deadline):
        try:
            yield path
        finally:
            clear(path)


def within_memory(rules: Images, memory: int) -> Images:
    """Left alone, mksquashfs fills a quarter of the node's RAM. The site's own -mem comes later, and wins."""
    return rules.replace(squash_options=["-mem", f"{memory // 4 >> 20}M", *rules.squash_options])


def _usable(directory: str | None) -> str | None:
    """On a login node, no prolog has made enroot's directories."""
    with suppress(OSError):
        if directory:
            os.makedirs(directory, 0o700, exist_ok=True)
            return directory if os.access(directory, os.W_OK | os.X_OK) else None
    return None


class Registry:
    def __init__(
        self,
        enroot: Enroot,
        rules: Images,
        deadline: Deadline,
        on_phase: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.enroot, self.rules, self.deadline, self.on_phase = enroot, rules, deadline, on_phase
        self._repositories: dict[str, Repository] = {}
        self._keeps_layers, self._anonymous = True, False

    def for_the_site(self, anonymous: bool) -> Registry:
        """enroot takes a cached layer unchecked, and others may be able to write to the layer cache."""
        other = Registry(self.enroot, self.rules, self.deadline, self.on_phase)
        other._keeps_layers, other._anonymous = False, anonymous
        return other

    @property
    def setup(self) -> Setup:
        return self.enroot.setup(self.deadline)

    def repository(self, reference: Reference) -> Repository:
        """It keeps its token."""
        if (name := reference.uri("any")) not in self._repositories:
            self._repositories[name] = Repository(
                self.enroot, reference, self.rules.stall_timeout, self.deadline, self._anonymous
            )
        return self._repositories[name]

    def digest(self, uri: str, patient: bool, lists: dict[str, str] | None = None) -> str:
        """That of this machine's image. `lists` has it by the digest of a list of images, or gains it."""
        repository, known = self.repository(wanted := parse(uri)), {} if lists is None else lists

        def ask() -> str:
            digest, is_list = repository.head(wanted.version)
            if not digest:
                return repository.manifest(wanted.version)[0]
            if is_list and digest not in known:
                known[digest] = repository.manifest(digest)[0]
            return known[digest] if is_list else digest

        return self._retrying(ask, patient)

    def list_layers(self, uri: str, source: str, file: str, beat: Callable[[], None], patient: bool) -> None:
        from enroot_lifecycle.images.manifest import write_list

        repository = self.repository(wanted := parse(uri))
        with scratch(self.temp(), self.deadline) as temp:
            self._retrying(lambda: write_list(repository, wanted.version, source, file, temp), patient)

    def answered_at(self) -> float:
        """When what `digest` says was true."""
        return time.time()

    def fetch(self, uri: str, file: str, beat: Callable[[], None], patient: bool = True) -> None:
        def tick(phase: str) -> None:
            beat()
            self.on_phase(phase)

        def run() -> None:
            files.remove(file)
            self.enroot.run(["import", "--output", file, uri], self.deadline, variables, tick)

        with scratch(self.temp(), self.deadline) as temp:
            self._configure_curl(temp)
            variables = self._variables(temp)
            self._retrying(run, patient)

    def _variables(self, temp: str) -> dict[str, str]:
        """For an import that unpacks the layers in `temp`."""
        # enroot insists on making its directories, even those that it will not use.
        paths = ["TEMP", "CACHE", "DATA", "RUNTIME", *(["CONFIG"] if self._anonymous else [])]
        # GNU parallel keeps its output in TMPDIR, and leaves it there when it is killed.
        variables = {f"ENROOT_{name}_PATH": temp for name in paths} | {"CURL_HOME": temp, "TMPDIR": temp}
        if self._keeps_layers and _usable(self.setup.cache):
            variables["ENROOT_CACHE_PATH"] = self.setup.cache
        return variables | {"ENROOT_SQUASH_OPTIONS": self._squash_options(temp)}

    def _squash_options(self, temp: str) -> str:
        """squashfs-tools before 4.4, as on RHEL 8, has no zstd, and that must not fail the default."""
        options, trial = " ".join(self.rules.squash_options), ["mksquashfs", os.devnull, f"{temp}/trial"]
        if ZSTD in options:
            trial += [*ZSTD.split(), "-noappend", "-processors", "1", "-mem", "64M"]
            ran = programs.run(trial, self.deadline, environment=self.enroot.environment, check=False)
            if "not supported" in ran.complaints:
                return options.replace(ZSTD, UNCOMPRESSED)
        return options

    def temp(self) -> str:
        return _usable(self.setup.temp) or _usable(self.enroot.environment.get("TMPDIR")) or "/tmp"

    def own_curlrc(self) -> bytes:
        environment = self.enroot.environment
        try:
            with open(f"{environment.get('CURL_HOME') or environment.get('HOME')}/.curlrc", "rb") as file:
                return file.read(1 << 16)
        except OSError:
            return b""

    def _retrying(self, work: Callable[[], T], patient: bool) -> T:
        for pause in PAUSES if patient else ():
            try:
                return work()
            except PassingFault as fault:
                if self.deadline.left() < 2 * pause:
                    raise
                self.on_phase(f"Trying again in {pause}s: {fault.message}")
                time.sleep(pause)
        return work()

    def _configure_curl(self, directory: str) -> None:
        """enroot can limit only a transfer's whole time, which would cut off a large layer too."""
        # The user's own file may hold credentials.
        theirs = b"" if self._anonymous else self.own_curlrc()
        headers = f"{directory}/{HEADERS}".replace("\\", "\\\\").replace('"', '\\"')
        ours = f'speed-limit = 1\nspeed-time = {self.rules.stall_timeout:.0f}\ndump-header = "{headers}"\n'
        try:
            files.write(f"{directory}/.curlrc", os.fsencode(ours) + theirs)
        except OSError as error:
            raise Failure(
                f"cannot write in the temp path {os.path.dirname(directory)}: {systems_reason(error)}",
                "free some space there, or move ENROOT_TEMP_PATH",
            ) from None
