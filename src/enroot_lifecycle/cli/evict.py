import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from enroot_lifecycle import text
from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.nodes import across_nodes
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision import client
from enroot_lifecycle.stack import reference
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import evict as eviction


def _as_the_store_names_it(_context: click.Context, _parameter: click.Parameter, image: str) -> str:
    """The file may be gone."""
    is_file = reference.is_file(image) or image.endswith((".sqsh", ".squashfs")) or os.path.isfile(image)
    return os.path.realpath(image) if is_file else reference.identity(image)


@click.command()
@click.argument("image", callback=_as_the_store_names_it)
@common.cluster_option
@common.json_option
@across_nodes
def evict(image: str, cluster: str, as_json: bool) -> None:
    """Remove IMAGE's unused entries from this node's store. For root, and for an entry's only user."""
    if os.geteuid():
        try:
            outcome = json.loads(client.ask("evict", image)[0])
        except client.Unserved as why:
            raise Failure(
                f"cannot evict {image}: {why}", "run this on the node, or have root do it"
            ) from None
    else:
        node = Node(common.load_settings(cluster), Journal("evict"))
        outcome = eviction.evict(node, 0, image, Deadline(node.settings.sweep.timeout))
        node.journal.save_counts()
    if as_json:
        common.print_json(**outcome)
    else:
        common.say_all(lines(outcome))
    sys.exit(1 if outcome["kept"] else 0)


def lines(outcome: dict[str, Any]) -> Iterator[str]:
    if outcome["removed"]:
        yield f"evicted {outcome['removed']} of the store's entries, which held {text.size(outcome['bytes'])}"
    elif not outcome["kept"]:
        yield "the store has no entry of this image"
    yield from (f"an entry stays: {reason}" for reason in outcome["kept"])
