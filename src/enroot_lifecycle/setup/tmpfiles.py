"""What an admin must know when our prolog goes, and nothing else makes enroot's directories."""

import json
import re
from pathlib import Path

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.config.template import SYSTEM_DIRECTORIES, fixed_part
from enroot_lifecycle.provision import directories
from enroot_lifecycle.site import rooted, site_hooks


def advice(root: Path, settings: Settings, prologs: list[str]) -> list[str]:
    """enroot makes its own directories, as the user, wherever the user may."""

    def is_open(directory: str) -> bool:
        return rooted.exists(root, directory) and bool(rooted.under(root, directory).stat().st_mode & 0o002)

    missing = site_hooks.never_created(prologs, root, list(directories.wanted(settings.paths).values()))
    # A config path is only read.
    missing = [each for each in missing if each != settings.paths.config and not is_open(fixed_part(each))]
    if not missing:
        return []
    notes = [
        f"warning: from now on nothing makes {', '.join(map(spell, missing))}, so container steps will fail"
        " for new users, and after a reboot for all."
    ]
    # With /run or /var/lib open to all, a user could lay what root's programs will take for their own.
    if closed := [each for each in missing if fixed_part(each) in SYSTEM_DIRECTORIES]:
        notes.append(f"Have a prolog of the site's make {', '.join(map(spell, closed))}.")
    if parents := dict.fromkeys(fixed_part(each) for each in missing if each not in closed):
        notes.append(
            "To let enroot do it, put this in /etc/tmpfiles.d/enroot.conf"
            " and run `systemd-tmpfiles --create`:"
        )
        notes += [f"    d {_tmpfiles_path(parent)} 1777 root root -" for parent in parents]
    return notes


def _tmpfiles_path(path: str) -> str:
    path = path.replace("%", "%%")
    return path if re.fullmatch(r"[\w/.+%-]+", path) else json.dumps(path, ensure_ascii=False)
