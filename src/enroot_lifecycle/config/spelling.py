"""Reads a path as sites spell it in enroot.conf, without the shell that enroot hands it to."""

import re

from enroot_lifecycle.config.template import SYSTEM_DIRECTORIES, is_within
from enroot_lifecycle.errors import BadInput

VARIABLES = {
    "UID": "{uid}",
    "EUID": "{uid}",
    "SLURM_JOB_UID": "{uid}",
    "USER": "{user}",
    "LOGNAME": "{user}",
    "HOME": "{home}",
}
COMMANDS = {
    **dict.fromkeys(["id -u", "id --user", "id -ru", "id -ur"], "{uid}"),
    **dict.fromkeys(["id -g", "id --group"], "{gid}"),
    **dict.fromkeys(["id -u -n", "id -n -u", "id -un", "id -nu", "whoami"], "{user}"),
}
SPELLINGS = {
    "{uid}": "$(id -u)",
    "{gid}": "$(id -g)",
    "{user}": "$(id -un)",
    "{home}": "${HOME}",
}
EXPANSION = re.compile(r"\$\(([^)]*)\)|`([^`]*)`|\$\{([^}]*)\}|\$(\w+)|[{}$`]")
ALLOWED = "a path may hold $(id -u), $(id -g), $(id -un), $(whoami), $UID, $EUID, $USER, or start with $HOME"


def read_path(spelling: str) -> str:
    """Turn a spelling into a template with no doubled or trailing slash."""
    if not spelling.isprintable():
        raise BadInput("holds a control character", "write the path on one line, without tabs")
    # enroot's default for its temp path. A job that sets TMPDIR brings its own directory.
    if spelling == "${TMPDIR:-/tmp}":
        return "/tmp"
    if spelling.startswith("~/"):
        spelling = "${HOME}" + spelling[1:]
    template = EXPANSION.sub(_field, spelling)
    if "{home}" in template[1:]:
        raise BadInput("$HOME can only start a path", ALLOWED)
    if not template.startswith(("/", "{home}/")):
        raise BadInput(f"{spelling!r} is not an absolute path", "start it with / or ${HOME}/")
    return normalise(template)


def normalise(path: str) -> str:
    first, *rest = path.split("/")
    if ".." in rest:
        raise BadInput("a path must not hold '..'", "name the directory directly")
    if len(path.encode()) > 1024:
        raise BadInput("a path must not be longer than 1024 bytes", "choose a shorter one")
    return "/".join([first, *(part for part in rest if part not in ("", "."))]) or "/"


def require_own_directory(template: str) -> str:
    homes = ("{home}", "/home/{user}")
    is_the_kernels = any(is_within(template, top) for top in ("/proc", "/sys"))
    if template in SYSTEM_DIRECTORIES or template in homes or is_the_kernels:
        raise BadInput(
            f"{spell(template)} holds other files, and removal needs a directory of its own",
            "name a directory below it, such as /var/lib/enroot/user-$(id -u)",
        )
    return template


def spell(template: str) -> str:
    """The template as a value for enroot.conf, which bash evaluates: all else in it stays text."""
    pieces = re.split(r"(\{\w+\})", template)
    return "".join(SPELLINGS.get(piece) or re.sub(r"([^\w/.+:@,-])", r"\\\1", piece) for piece in pieces)


def _field(match: re.Match[str]) -> str:
    command = match[1] if match[1] is not None else match[2]
    if command is not None:
        if field := COMMANDS.get(" ".join(command.split())):
            return field
        raise BadInput(f"{match[0]} would need a shell, and no command is ever run", ALLOWED)
    if variable := match[3] or match[4]:
        if field := VARIABLES.get(variable):
            return field
        raise BadInput(f"{match[0]} depends on the job's environment, which a hook cannot see", ALLOWED)
    raise BadInput(f"holds a stray {match[0]!r}", ALLOWED)
