"""The directories that a site's enroot binds into containers without recursion.

In a user namespace such a bind fails if any mount lies below its source, so one mount of ours there would
fail every user's container.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.mounts import MountTable, lineage
from enroot_lifecycle.linux.paths import open_directory

PROGRAMS = ("/usr/local/bin/enroot", "/usr/bin/enroot")
# enroot binds the first by default or under ENROOT_RESTRICT_DEV, and a home under ENROOT_MOUNT_HOME.
ALWAYS = ("/dev/shm", "/home/*")
SYSCONF = r"""(?m)^\s*(?:config::export +)?ENROOT_SYSCONF_PATH[\s=]+["']?(/[^\s"']*)"""
# The source of a line of mounts.d, or of one that a hook prints.
BIND = r"""(?m)^(?:[^#\n]*?["'])??[ \t]*(/[^\s"']*)[ \t][^#\n]*?[ \t,]bind(?![\w-])"""
VARIABLE = r"\$\{[^}]*\}|\$\([^)]*\)|\$\w+|%s"


class Binds:
    def __init__(self, program: str | None, mounts: MountTable) -> None:
        """`program` is enroot.program."""
        self._mounts, self.sources = mounts, sorted({*ALWAYS, *_sources(program)})

    def above(self, directory: str, home: str = "") -> str | None:
        """The source that a mount in this directory, given by its real path, would break."""
        device, path = self._mounts.locate(directory)
        for source in filter(None, [*self.sources, home]):
            pattern = re.sub(VARIABLE, "*", source)
            fixed = pattern.partition("*")[0].rpartition("/")[0] if "*" in pattern else pattern
            # By device, since a mount also appears wherever else its disk is mounted.
            with suppress(OSError, Failure), open_directory(fixed or "/", self._mounts) as cursor:
                theirs, real = self._mounts.locate(cursor.path)
                whole = os.path.normpath(real + pattern[len(fixed) :]).replace("//", "/")
                if theirs == device and any(fnmatch.fnmatchcase(each, whole) for each in lineage(path)):
                    return source
        return None


def _sources(program: str | None) -> Iterator[str]:
    scripts = [program] if program else PROGRAMS
    built_in = [path for script in scripts for path in re.findall(SYSCONF, _read(script))]
    usual = built_in or ["/etc/enroot"]
    configured = [path for each in usual for path in re.findall(SYSCONF, _read(f"{each}/enroot.conf"))]
    for top in {*usual, *configured}:
        for directory, suffix in ((f"{top}/mounts.d", ".fstab"), (f"{top}/hooks.d", ".sh")):
            for name in files.names_in(directory):
                text = _read(f"{directory}/{name}") if name.endswith(suffix) else ""
                lines = (line for line in text.split("\n") if "bind" in line and "x-create=file" not in line)
                # A blank in a path is written as in /etc/fstab.
                yield from (path.replace(r"\040", " ") for line in lines for path in re.findall(BIND, line))


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            return file.read(1 << 18)
    except OSError:
        return ""
