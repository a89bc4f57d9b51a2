import os
from pathlib import Path

import click

from enroot_lifecycle.admin.adopt import adopt
from enroot_lifecycle.admin.install import slurmd_path
from enroot_lifecycle.admin.site import enroot_conf, slurm_conf
from enroot_lifecycle.admin.site.software import read_site
from enroot_lifecycle.cli.common import say


@click.command()
@click.option(
    "--root",
    metavar="DIR",
    default="/",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Read a node image that lies here.",
)
@click.option("--slurm-conf", "conf", metavar="FILE", help="slurm.conf, if it is in an unusual place.")
def init(root: Path, conf: str | None) -> None:
    """Print a cluster file that matches this site's enroot, Pyxis and Slurm.

    What it cannot adopt, it names on standard error and in the file.
    """
    live = root == Path("/")
    if conf:
        path = os.path.abspath(conf if live else f"/{conf.lstrip('/')}")
    else:
        path = slurm_conf.locate(root, os.environ.get("SLURM_CONF") if live else None)
    elsewhere = slurmd_path.unusual_enroot(root)
    real = elsewhere and enroot_conf.find_enroot(root, elsewhere)
    draft = adopt(read_site(root, path, real.program if real else None))
    click.echo(draft.text, nl=False)
    for line in draft.not_adopted:
        say(f"enroot-lifecycle: not adopted: {line}", err=True)
    if draft.not_adopted:
        raise SystemExit(1)
