"""Puts the wrapper first on slurmd's PATH, where the site's own PATH does not lead to it."""

import posixpath
import re
from pathlib import Path

from enroot_lifecycle.config.settings import WRAPPER, Settings
from enroot_lifecycle.linux import programs
from enroot_lifecycle.setup import machine, public_wrapper
from enroot_lifecycle.setup.changes import Content
from enroot_lifecycle.setup.contents import UNITS
from enroot_lifecycle.setup.manual import MARK
from enroot_lifecycle.site import enroot_conf, rooted, slurmd_unit
from enroot_lifecycle.stack import slurmd

DIRECTORY = posixpath.dirname(WRAPPER)
ENVIRONMENT = "/etc/enroot-lifecycle/slurmd.env"
# The last drop-in wins, and `systemctl edit` calls its own override.conf.
DROP_IN = f"{UNITS}/slurmd.service.d/zz-enroot-lifecycle.conf"
PATHS = (ENVIRONMENT, DROP_IN)
DROP_IN_TEXT = f"""\
# {MARK}: Pyxis finds enroot on slurmd's PATH.
# In a file, since the site's own EnvironmentFile= would override an Environment= line.
[Service]
EnvironmentFile=-{ENVIRONMENT}
"""


def files(root: Path, settings: Settings) -> dict[str, Content]:
    if not settings.enroot.wrapper or will_find_wrapper(root, theirs := _theirs(root)):
        return {}
    path = ":".join([DIRECTORY, *theirs])
    quoted = re.sub(r'["\\]', r"\\\g<0>", path)
    text = f'# {MARK}. If slurmd\'s unit gets another PATH, run `install` again.\nPATH="{quoted}"\n'
    return {
        ENVIRONMENT: Content(text.encode(errors="surrogateescape")),
        DROP_IN: Content(DROP_IN_TEXT.encode()),
    }


def will_find_wrapper(root: Path, directories: list[str]) -> bool:
    """Whether a search of these directories runs the wrapper, once `install` has put it in place."""
    places = [WRAPPER] if public_wrapper.obstacle(root) else public_wrapper.BOTH
    for path in (f"{directory}/enroot" for directory in directories if directory.startswith("/")):
        if any(rooted.same_file(root, path, place) for place in places):
            return True
        if rooted.is_executable(root, path):
            return False
    return False


def unusual_enroot(root: Path) -> str | None:
    """The enroot of slurmd's PATH, if the hooks, which have no PATH, would not find that one."""
    theirs = enroot_conf.first_enroot(root, _theirs(root))
    ours = enroot_conf.first_enroot(root, programs.PATH.split(":"))
    return None if theirs and ours and rooted.same_file(root, theirs, ours) else theirs


def warnings(root: Path, settings: Settings) -> list[str]:
    if not settings.enroot.wrapper:
        return []
    notes = []
    if not settings.enroot.program and (theirs := unusual_enroot(root)):
        fix = f'set enroot.program = "{theirs}"'
        notes.append(f"warning: the hooks and the service will not use {theirs}, as slurmd does; {fix}")
    if settings.pyxis.container_scope == "job" and (obstacle := public_wrapper.obstacle(root)):
        notes.append(
            f"warning: {obstacle}, so Pyxis's epilog cannot reach the wrapper,"
            " and under container_scope=job each container will be a plain directory"
        )
    return notes


def _theirs(root: Path) -> list[str]:
    # What we noted comes before what runs, so that a slurmd that is down changes nothing.
    path = (
        slurmd_unit.path_set(root, without=DROP_IN)
        or slurmd_unit.path_in(root, ENVIRONMENT)
        or (machine.is_live(root) and _running())
        or programs.PATH
    )
    return [each for each in path.split(":") if each != DIRECTORY]


def _running() -> str | None:
    """What systemd gives by default here. A slurmd that was started by hand has somebody's own PATH."""
    started_by_systemd = (each for each in slurmd.running() if "INVOCATION_ID" in each.environment)
    return next((each.environment.get("PATH") for each in started_by_systemd), None)
