"""The directories that a site's enroot binds into containers without recursion.

In a user namespace such a bind fails if any mount lies below its source, so one mount of ours there would
fail every user's container. A prolog reads them for each request, and `re` would add a tenth to its time.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.mounts import MountTable, lineage
from enroot_lifecycle.linux.paths import open_directory

PROGRAMS = ("/usr/local/bin/enroot", "/usr/bin/enroot")
# enroot binds the first by default or under ENROOT_RESTRICT_DEV, and a home under ENROOT_MOUNT_HOME.
ALWAYS = ("/dev/shm", "/home/*")
SYSCONF = "ENROOT_SYSCONF_PATH"
VARIABLE = r"\$\{[^}]*\}|\$\([^)]*\)|\$\w+|%s"


class Binds:
    def __init__(self, program: str | None, mounts: MountTable) -> None:
        """`program` is enroot.program."""
        self._mounts, self.sources = mounts, sorted({*ALWAYS, *_sources(program)})

    def above(self, directory: str, home: str = "") -> str | None:
        """The source that a mount in this directory, given by its real path, would break."""
        device, path = self._mounts.locate(directory)
        for source in filter(None, [*self.sources, home]):
            pattern = _as_glob(source)
            fixed = pattern.partition("*")[0].rpartition("/")[0] if "*" in pattern else pattern
            # By device, since a mount also appears wherever else its disk is mounted.
            with suppress(OSError, Failure), open_directory(fixed or "/", self._mounts) as cursor:
                theirs, real = self._mounts.locate(cursor.path)
                if theirs == device and real in lineage(path) and _fits(path, real, pattern[len(fixed) :]):
                    return source
        return None


def _as_glob(source: str) -> str:
    if "$" not in source and "%s" not in source:
        return source
    import re

    return re.sub(VARIABLE, "*", source)


def _fits(path: str, top: str, glob: str) -> bool:
    """Whether the path, which lies in `top`, lies in what the glob matches there."""
    if not glob:
        return True
    from fnmatch import fnmatchcase

    whole = os.path.normpath(top + glob).replace("//", "/")
    return any(fnmatchcase(each, whole) for each in lineage(path))


def _sources(program: str | None) -> Iterator[str]:
    scripts = [program] if program else PROGRAMS
    usual = [path for script in scripts for path in _sysconf_paths(script)] or ["/etc/enroot"]
    configured = [path for each in usual for path in _sysconf_paths(f"{each}/enroot.conf")]
    for top in {*usual, *configured}:
        for directory, suffix in ((f"{top}/mounts.d", ".fstab"), (f"{top}/hooks.d", ".sh")):
            for name in (name for name in files.names_in(directory) if name.endswith(suffix)):
                yield from filter(None, map(_source_in, _lines(f"{directory}/{name}", "bind")))


def _sysconf_paths(file: str) -> Iterator[str]:
    for line in _lines(file, SYSCONF):
        match line.replace("config::export", "").replace("=", " ", 1).replace('"', " ").split():
            case [key, path, *_] if key == SYSCONF and path.startswith("/"):
                yield path


def _source_in(line: str) -> str | None:
    """Of a line of mounts.d, or of one that a hook prints, if it binds a directory."""
    pieces = f" {line.expandtabs(1)}".partition(" #")[0].split('"')
    _, *endings = " ".join([*pieces, ""]).replace(",", " ").split(" bind")
    if "x-create=file" in line or all(rest[:1].isalnum() or rest.startswith(("_", "-")) for rest in endings):
        return None
    # A quoted path with nothing after it is a command's argument.
    rows = (f"{piece}.".split() for piece in pieces)
    # A blank in a path is written as in /etc/fstab.
    return next((row[0].replace(r"\040", " ") for row in rows if row[0][0] == "/" and row[1:]), None)


def _lines(path: str, word: str) -> list[str]:
    """Those that hold the word, with one kind of quote."""
    try:
        with open(path, "rb") as file:
            text = os.fsdecode(file.read(1 << 18)).removeprefix("\ufeff")
    except OSError:
        return []
    return [line.replace("'", '"') for line in text.split("\n") if word in line] if word in text else []
