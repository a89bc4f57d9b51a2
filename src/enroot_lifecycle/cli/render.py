from pathlib import Path

import click

from enroot_lifecycle.cli.common import cluster_option, say
from enroot_lifecycle.cluster import file
from enroot_lifecycle.render import tree


@click.command()
@cluster_option
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="Where the tree goes."
)
def render(cluster: str, out: Path) -> None:
    """Write the hooks and the cron entry, as a tree that mirrors /."""
    rendered = tree.render(file.load(cluster))
    tree.write_tree(rendered, out)
    for each in rendered:
        say(str(out / each.path.lstrip("/")))
