"""What the running slurmd says of itself: where Slurm is, and what it would take for enroot."""

from __future__ import annotations

import os
from contextlib import suppress

from enroot_lifecycle.linux.files import read_text
from enroot_lifecycle.value import Value

# Only a wrapper that can wait for the service holds this.
WRAPPER_MARK = b"enroot_lifecycle_ask"
# Pyxis's epilog sets this, whatever slurmd has.
EPILOG_PATH = "/usr/local/bin:/usr/bin:/bin"
# The wrapper is far shorter, and a site's enroot may be a large binary.
MAX_WRAPPER_BYTES = 1 << 16


class Slurmd(Value):
    program: str
    arguments: list[str]
    environment: dict[str, str]  # as it was at the start


def running() -> list[Slurmd]:
    """Each slurmd here. Only root can read them."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            # Anybody can give a process this name, but only root's counts.
            is_slurmd = read_text(f"/proc/{pid}/comm").strip() == "slurmd"
            if not (is_slurmd and "\nUid:\t0\t" in read_text(f"/proc/{pid}/status")):
                continue
            variables = read_text(f"/proc/{pid}/environ").split("\0")
            called, *arguments = read_text(f"/proc/{pid}/cmdline").split("\0")
            # The path that it was called by outlasts an upgrade, where a link names the current release.
            program = called if called.startswith("/") else os.readlink(f"/proc/{pid}/exe")
            environment = dict(each.partition("=")[::2] for each in variables)
            found.append(Slurmd(program=program, arguments=arguments, environment=environment))
    return found


def search_paths() -> list[str]:
    """The PATH of each slurmd here, which Pyxis searches."""
    return [each.environment.get("PATH", "/bin:/usr/bin") for each in running()]


def finds_wrapper() -> bool | None:
    """None if that cannot be told."""
    paths = search_paths()
    return all(map(_leads_to_wrapper, paths)) if paths else None


def epilog_finds_wrapper() -> bool:
    """Under container_scope=job, Pyxis's epilog removes a job's containers with the enroot that it finds."""
    return _leads_to_wrapper(EPILOG_PATH)


def is_wrapper(program: str) -> bool:
    try:
        with open(program, "rb") as file:
            return WRAPPER_MARK in file.read(MAX_WRAPPER_BYTES)
    except OSError:
        return False


def enroots(path: str) -> list[str]:
    """Each `enroot` that a search of the PATH could run, the first first."""
    places = (f"{directory}/enroot" for directory in path.split(":") if directory.startswith("/"))
    return [place for place in places if os.path.isfile(place) and os.access(place, os.X_OK)]


def _leads_to_wrapper(path: str) -> bool:
    return any(map(is_wrapper, enroots(path)[:1]))
