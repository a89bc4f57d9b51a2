import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.common import say
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.setup import shared, slurmd_path
from enroot_lifecycle.setup.adopt import adopt
from enroot_lifecycle.site import enroot_conf, slurm_conf
from enroot_lifecycle.site.software import read_site

UNFINISHED = "This is not a cluster file, since `enroot-lifecycle init` failed."


@contextmanager
def _never_empty() -> Iterator[None]:
    """An empty file is a good cluster file, and with its defaults `install` would remove named containers."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        # That is how --help ends.
        if not (isinstance(error, click.exceptions.Exit) or sys.stdout.isatty()):
            click.echo(UNFINISHED)
        raise


class InitCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _never_empty():
            return super().parse_args(ctx, args)


@click.command(cls=InitCommand)
@common.root_option("Read a node image that lies here.")
@click.option("--slurm-conf", "conf", metavar="FILE", help="slurm.conf, if it is in an unusual place.")
@click.option(
    "--shared",
    "directory",
    metavar="DIR",
    help="Put the image caches and the reports below this directory, which all nodes share, and make it.",
)
@click.option(
    "--shared-owner",
    "owner",
    metavar="ACCOUNT",
    help="Who owns that directory and fills the site's cache, where root is squashed.  [default: root]",
)
def init(root: Path, conf: str | None, directory: str | None, owner: str | None) -> None:
    """Print a cluster file that matches this site's enroot, Pyxis and Slurm.

    What it cannot adopt, it names on standard error and in the file.
    """
    with _never_empty():
        if directory == "" or (owner is not None and directory is None):
            raise BadInput("no shared directory is named", "give --shared DIR")
        place = shared.check(directory, owner or "root") if directory else None
        draft = adopt(read_site(root, _slurm_conf(root, conf), _slurmds_enroot(root)), place)
        if place and root == Path("/"):
            shared.make(place)
        elif place:
            say(f"enroot-lifecycle: to make the shared directories, run `{place.command()}`", err=True)
    click.echo(draft.text, nl=False)
    for line in draft.not_adopted:
        say(f"enroot-lifecycle: not adopted: {line}", err=True)
    if draft.not_adopted:
        raise SystemExit(1)


def _slurm_conf(root: Path, named: str | None) -> str:
    live = root == Path("/")
    if named:
        return os.path.abspath(named if live else f"/{named.lstrip('/')}")
    return slurm_conf.locate(root, os.environ.get("SLURM_CONF") if live else None)


def _slurmds_enroot(root: Path) -> str | None:
    """`install` reports a unit that cannot be read; most sites have their enroot in the usual place."""
    with suppress(BadInput):
        program = slurmd_path.unusual_enroot(root)
        return program if program and enroot_conf.find_enroot(root, program) else None
    return None
