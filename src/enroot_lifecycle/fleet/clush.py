"""The site's settings for ClusterShell, so that we reach the nodes as its `clush` does."""

import configparser
import os
import shlex
import shutil
from typing import Any

from ClusterShell.CLI.Config import ClushConfig, ClushConfigError

from enroot_lifecycle.errors import BadInput, Failure


def settings_files(name: str) -> list[str]:
    """The last one wins.

    Not ClusterShell's own list. That puts the samples in a virtual environment above the site's files, and
    has root run the commands in whichever home directory the environment names.
    """
    directories = ["/etc/clustershell"]
    if os.geteuid():
        directories.append(
            f"{os.environ.get('XDG_CONFIG_HOME') or os.path.expanduser('~/.config')}/clustershell"
        )
    if chosen := os.environ.get("CLUSTERSHELL_CFGDIR"):
        directories.append(chosen)
    return [f"{directory}/{name}" for directory in directories]


class _Config(ClushConfig):  # type: ignore[misc]
    """ClusterShell's reader, which follows `confdir`, on our choice of files."""

    MAIN_DEFAULTS = ClushConfig.MAIN_DEFAULTS | {"fanout": "64", "connect_timeout": "15"}

    def __init__(self, paths: list[str], opened: list[str]) -> None:
        self._paths, self._opened = paths, opened
        super().__init__(_NoOptions())

    def read(self, filenames: str | list[str]) -> list[str]:
        # It passes its own list first, and then each file of a confdir by itself.
        paths = [filenames] if isinstance(filenames, str) else self._paths
        self._opened += filter(os.path.exists, paths)
        return list(super().read(paths, encoding="utf-8-sig"))


class _NoOptions:
    """In place of clush's command line."""

    def __getattr__(self, name: str) -> tuple[()]:
        return ()


def ssh_settings() -> dict[str, Any]:
    """By the names that ClusterShell's tasks use."""
    opened: list[str] = []
    try:
        config = _Config(settings_files("clush.conf"), opened)
        found: dict[str, Any] = {
            **{key: getattr(config, key) or "" for key in ("ssh_path", "ssh_user", "ssh_options")},
            "fanout": config.fanout,
            "connect_timeout": config.connect_timeout,
        }
        program, *_ = shlex.split(found["ssh_path"]) or ["ssh"]
        shlex.split(found["ssh_options"])
        if found["fanout"] < 1:
            raise ValueError("fanout must be 1 or more")
    except (ClushConfigError, configparser.Error, ValueError) as error:
        where = " or ".join(opened)
        raise BadInput(f"cannot use clush.conf: {' '.join(str(error).split())}", f"correct {where}") from None
    # ClusterShell would report every node as failed, and give no reason.
    if not shutil.which(os.path.expanduser(program)):
        raise Failure(
            f"{program} is not installed", "install OpenSSH's client, or set ssh_path in clush.conf"
        )
    return found
