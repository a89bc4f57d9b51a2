from pathlib import Path

import click

from enroot_lifecycle.cli import common
from enroot_lifecycle.config.settings import CLUSTER_FILE, Settings
from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.linux import cgroups
from enroot_lifecycle.service import server
from enroot_lifecycle.site import enroot_conf


@click.command()
def serve() -> None:
    """Run the node service, which gives the wrapper and jobs their containers.

    It stays in the foreground, follows the default cluster file, and uses the socket that systemd hands it,
    if any.
    """
    common.require_root("run the service")
    cgroups.take_delegated_subtree()
    server.Server(
        server.listen(), lambda: common.load_settings(CLUSTER_FILE), _require_enroots_data_path
    ).run()


def _require_enroots_data_path(settings: Settings) -> None:
    """A container anywhere else would fail a step that stock Pyxis runs."""
    root = Path("/")
    if enroot := enroot_conf.find_enroot(root, settings.enroot.program):
        theirs = enroot_conf.read(root, enroot).template("data")
        if theirs != settings.paths.data:
            raise BadInput(
                f"enroot's data path is {spell(theirs)}, and the cluster file's {spell(settings.paths.data)}"
            )
