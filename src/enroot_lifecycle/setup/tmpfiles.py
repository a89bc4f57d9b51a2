"""What an admin must know when our prolog goes, and nothing else makes enroot's directories."""

import json
import re
from pathlib import Path

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.config.template import fixed_part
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
    lines = dict.fromkeys(f"    d {_tmpfiles_path(fixed_part(each))} 1777 root root -" for each in missing)
    return [
        f"warning: from now on nothing makes {', '.join(map(spell, missing))}, so container steps will fail"
        " for new users, and after a reboot for all.",
        "To let enroot do it, put this in /etc/tmpfiles.d/enroot.conf and run `systemd-tmpfiles --create`:",
        *lines,
    ]


def _tmpfiles_path(path: str) -> str:
    path = path.replace("%", "%%")
    return path if re.fullmatch(r"[\w/.+%-]+", path) else json.dumps(path, ensure_ascii=False)
