"""Files for a node, and the manual."""

import sys
from pathlib import Path

import click

from enroot_lifecycle.cli.common import cluster_option, say_all, warn
from enroot_lifecycle.cli.main import cli
from enroot_lifecycle.config import file
from enroot_lifecycle.setup import changes, tree
from enroot_lifecycle.setup import manual as pages
from enroot_lifecycle.setup.drift import drift


@click.command()
@cluster_option
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the tree goes. Required, except that --check looks at / by default.",
)
@click.option(
    "--check", is_flag=True, help="Write nothing; show how the tree differs, and exit 1 if it does."
)
def render(cluster: str, out: Path | None, check: bool) -> None:
    """Write the hooks and the sweeper's schedule, as a tree that mirrors /."""
    if check:
        differences = drift(out or Path("/"), file.load(cluster))
        say_all([line for change in differences for line in changes.diff(change)] or ["no drift"])
        sys.exit(1 if differences else 0)
    if not out:
        raise click.UsageError("Missing option '--out'.")
    loaded = file.load(cluster)
    for warning in file.warnings(loaded.settings):
        warn(warning)
    say_all(map(str, tree.write_tree(tree.render(loaded), out)))


@click.command()
@click.argument("kind", type=click.Choice(list(pages.PATHS)))
def manual(kind: str) -> None:
    """Print the man page, or the completion for a shell.

    `install` puts them all in place; this is for login nodes, which need no hooks.
    """
    click.echo(pages.text(kind, cli), nl=False)
