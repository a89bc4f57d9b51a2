"""Runs the real enroot, and says in plain words why a registry failed it."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence

from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.stack import slurmd
from enroot_lifecycle.text import redact, shorten
from enroot_lifecycle.value import Value

TICK_SECONDS = 0.5
# Pyxis drops these from a job's environment, so we must too, or we would look in other places than it does.
DROPPED = [f"ENROOT_{name}_PATH" for name in ("LIBRARY", "SYSCONF", "RUNTIME", "CACHE", "DATA", "TEMP")]
LOGIN = "check the name, and the registry's line in the .credentials file of enroot's config directory"
NETWORK = "check the node's network, and the proxy in enroot.conf"
# How TLS libraries say that the other side hung up.
HUNG_UP = (
    "SSL_ERROR_SYSCALL|reset|[Ee]nd of file|eof|EOF|Broken pipe|non-properly terminated|pu(?:ll|sh) function"
)
FULL = r"No space left|quota exceeded|Wrote only \d+ of|Is the disk full|Failed to write to output filesystem"
# enroot ends without a word when the request that tries a Basic login fails, for whatever reason.
SILENT_LOGIN = r"Authenticating with user.*\n(.*from file.*\n)?\Z"
# In CURL_HOME, where the caller has curl leave the headers of its last answer.
HEADERS = "headers"


class PassingFault(Failure):
    """The registry is down or unwell: a retry or a cached image may help."""


class Denied(Failure):
    """Other credentials may help. Many registries answer 404 for an image that they hide."""


class Unexplained(Failure):
    """enroot failed for no reason that we know."""


# What enroot and curl print; the cause; a hint; and the kind.
FAULTS = [
    (r"error(?: code)?: (40[13])", "the registry refused access ({})", LOGIN, Denied),
    (r"error(?: code)?: (404)", "the registry has no such image ({})", "check the name and the tag", Denied),
    (
        r"error(?: code)?: (429)",
        "the registry is limiting requests ({})",
        "log in to it, or try later",
        PassingFault,
    ),
    (r"error(?: code)?: (408|5\d\d)", "the registry is failing ({})", "try later", PassingFault),
    (r"curl: \((?:5|6|7)\)", "the registry cannot be reached", NETWORK, PassingFault),
    (r"curl: \(28\)", "the registry stalled", NETWORK, PassingFault),
    (
        rf"curl: \((?:16|18|52|55|56|92)\)|curl: \(35\).*(?:{HUNG_UP})",
        "the connection was cut",
        NETWORK,
        PassingFault,
    ),
    (r"curl: \((?:35|60)\)", "the TLS connection failed", "check the registry's certificate", Failure),
    (
        r"(/[^\s:']+)'?: (?:Cannot \w+: )?Permission denied",
        "{}: permission denied",
        "have its owner open it up or remove it; in a layer cache that users share, it may be another's",
        Failure,
    ),
    (
        r"(?:aufs2ovlfs: failed to create|xattr).*Operation not supported|failed to create (?:opaque )?ovlfs",
        "the layers' deleted files cannot be marked in the temp path",
        "put ENROOT_TEMP_PATH on a local file system with extended attributes, and not on overlayfs",
        Failure,
    ),
    (r"Checksum mismatch", "the connection was cut", NETWORK, PassingFault),
]


class Setup(Value):
    """enroot's settings for this user, as enroot itself evaluates them."""

    data: str
    cache: str
    temp: str


class Enroot:
    def __init__(self, program: str | None, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)
        self._settings: dict[str, str] = {}
        # Past the wrapper, which may be our own caller.
        found = [program] if program else []
        found += slurmd.enroots(environment.get("PATH", programs.PATH))
        self.program = next((each for each in found if not slurmd.is_wrapper(each)), "enroot")

    def settings(self, deadline: Deadline) -> dict[str, str]:
        """The environment in which enroot works, which has its configuration and the site's proxies."""
        if not self._settings:
            variables = self._after_its_settings('printf "\\0"; env -0', deadline).split("\0")[1:-1]
            self._settings = dict(variable.partition("=")[::2] for variable in variables)
        return self._settings

    def setup(self, deadline: Deadline) -> Setup:
        found = self.settings(deadline)
        data, cache, temp = (found.get(f"ENROOT_{name}_PATH", "") for name in ("DATA", "CACHE", "TEMP"))
        if not all(path.startswith("/") for path in (data, cache, temp)):
            raise Failure(f"cannot read the settings of {self.program}", "check that `enroot version` works")
        return Setup(data=data, cache=cache, temp=temp)

    def configure(self, root: str, config: str, architecture: str, deadline: Deadline) -> None:
        """Have enroot write its own files for an image, such as /etc/rc, into the new directory `root`."""
        call = 'unset -f mkdir; docker::configure "$TOP_ROOT" "$TOP_CONFIG" "$TOP_ARCH"; printf "\\0"'
        more = {"TOP_ROOT": root, "TOP_CONFIG": config, "TOP_ARCH": architecture}
        if not self._after_its_settings(call, deadline, more).endswith("\0"):
            raise Failure(f"{self.program} does not write an image's /etc/rc as enroot does")

    def credentials(self, deadline: Deadline) -> str:
        """The user's file of them, with each password that is a variable or a command filled in."""
        read = 'printf "\\0"; common::evalnetrc "$ENROOT_CONFIG_PATH/.credentials" || :'
        return self._after_its_settings(read, deadline).partition("\0")[2]

    def _after_its_settings(self, command: str, deadline: Deadline, more: Mapping[str, str] = {}) -> str:
        """The output of `enroot version`, and then of a command of ours in the same shell."""
        # enroot is a bash script, and bash first reads BASH_ENV. Its directories are not made, since on a
        # login node they cannot be.
        reading, writing = os.pipe()
        with open(writing, "wb") as pipe:
            pipe.write(f"unset BASH_ENV; mkdir() {{ :; }}; trap '{command}' EXIT\n".encode())
        with open(reading, "rb") as script:
            more = {**more, "BASH_ENV": f"/proc/self/fd/{script.fileno()}"}
            return self.run(["version"], deadline, more, pass_fds=[script.fileno()])

    def run(
        self,
        arguments: Sequence[str],
        deadline: Deadline,
        more: Mapping[str, str],
        on_tick: Callable[[str], None] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> str:
        """Its output. `on_tick` gets the phase that enroot last announced."""

        def tick(complaints: bytes) -> None:
            if on_tick:
                phases = re.findall(r"\[INFO\] (.*)", os.fsdecode(complaints))
                on_tick(redact(phases[-1]).rstrip(".") if phases else "Starting")

        environment = {**self.environment, **more, "LC_ALL": "C"}
        try:
            ran = programs.run(
                # timeout passes a SIGTERM on to all of enroot's children.
                ["timeout", "--kill-after=2", f"{deadline.left() + 1:.0f}", self.program, *arguments],
                deadline,
                on_tick=tick,
                tick=TICK_SECONDS,
                pass_fds=pass_fds,
                environment=environment,
                check=False,
                stop=signal.SIGTERM,
            )
        except TimedOut:
            raise TimedOut(f"enroot {arguments[0]} timed out", "fetch it ahead of time with `pull`") from None
        if ran.status:
            raise _fault(arguments, ran.status, ran.complaints, environment)
        return ran.output


def _known_fault(complaints: str) -> Failure | None:
    for pattern, cause, hint, kind in FAULTS:
        if match := re.search(pattern, complaints):
            return kind(cause.format(*match.groups()), hint)
    return None


def registry_fault(complaints: str) -> Failure:
    """From what curl has said."""
    return _known_fault(complaints) or Unexplained(f"curl failed: {shorten(redact(complaints.strip()), 400)}")


def _fault(arguments: Sequence[str], status: int, complaints: str, environment: Mapping[str, str]) -> Failure:
    if status == 127 and re.search("^timeout:|/enroot is not installed", complaints):
        return Failure("enroot is not installed", "install it, or set enroot.program")
    if full := re.search(f".*(?:{FULL})", complaints):
        return _full_disk(full[0], complaints[: full.start()], arguments, environment)
    if status > 0 and re.search(SILENT_LOGIN, complaints):
        complaints += _last_answer(environment)
    if fault := _known_fault(complaints):
        return fault
    failed = f"enroot {arguments[0]} failed"
    if status < 0 or status - 128 in programs.SIGNALS:
        return Failure(f"{failed}: {programs.killed_by(-status if status < 0 else status - 128)}")
    if child := re.search(r"died with signal (\d+)", complaints):
        return Failure(f"{failed}: {programs.killed_by(int(child[1]))}")
    lines = [line for line in complaints.splitlines() if line.strip() and not line.startswith("[INFO]")]
    return Unexplained(f"{failed}: {shorten(redact('; '.join(lines[-2:])), 400) or f'exit status {status}'}")


def _last_answer(environment: Mapping[str, str]) -> str:
    """In the words that curl would have used."""
    try:
        with open(f"{environment['CURL_HOME']}/{HEADERS}", "rb") as file:
            codes = re.findall(rb"^HTTP/\S+ (\d+)", file.read(1 << 16), re.M)
    except (KeyError, OSError):
        codes = [b"401"]
    return f"returned error: {int(codes[-1])}" if codes and int(codes[-1]) >= 400 else "curl: (56)"


def _full_disk(line: str, before: str, arguments: Sequence[str], environment: Mapping[str, str]) -> Failure:
    """enroot has cleared up by now, so only its phase tells which disk it was."""
    if "Creating squashfs" in before:
        place, setting = f"the image cache {arguments[2].partition('/import.')[0]}", "images.cache"
    # The last is GNU parallel's.
    elif "Extracting image" in before or line.startswith(("tar", "mkdir")) or "Is the disk full" in line:
        temp = os.path.dirname(environment.get("ENROOT_TEMP_PATH", ""))
        place, setting = f"the temp path {temp}", "ENROOT_TEMP_PATH"
    else:
        place, setting = f"the layer cache {environment.get('ENROOT_CACHE_PATH', '')}", "ENROOT_CACHE_PATH"
    return Failure(
        f"there is no space left in {place}", f"free some, import fewer images at once, or move {setting}"
    )
