"""A guard stands in for a site's script that wipes a user's files, and runs it with ours out of sight."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import jinja2

from enroot_lifecycle.config.resources import shipped
from enroot_lifecycle.site import rooted

# Outside every hook directory, where a copy would be run.
RETIRED = "/etc/enroot-lifecycle/retired"
MARKER = b"\n# A guard of enroot-lifecycle's."
# They do the same from another path, and in a mount namespace of their own.
PROGRAMS = frozenset([">", "exit", "find", "rm", "xargs"])
VARIABLES = {"{uid}": '"$SLURM_JOB_UID"', "{gid}": '"$SLURM_JOB_GID"', "{user}": '"$SLURM_JOB_USER"'}


def text(path: str, hidden: Sequence[str]) -> bytes:
    def word(template: str) -> str:
        pieces = filter(None, re.split(r"(\{\w+\})", template))
        return "".join(VARIABLES.get(piece) or shlex.quote(piece) for piece in pieces)

    source = jinja2.Template((shipped("templates") / "guard.j2").read_text(), keep_trailing_newline=True)
    rendered: str = source.render(script=shlex.quote(RETIRED + path), hidden=" ".join(map(word, hidden)))
    return rendered.encode(errors="surrogateescape")


def is_guard(root: Path, path: str) -> bool:
    return MARKER in rooted.peek(root, path)


def original(root: Path, path: str) -> str:
    """Where the site's own text is."""
    return RETIRED + retired_as(root, path) if is_guard(root, path) else path


def retired_as(root: Path, path: str) -> str:
    """How the path was spelled when its script was retired. A link may lead Slurm there by now."""
    top = rooted.under(root, RETIRED)
    spellings = (f"/{each.relative_to(top)}" for each in top.rglob("*") if each.is_file())
    return next((each for each in spellings if rooted.same_file(root, each, path)), path)
