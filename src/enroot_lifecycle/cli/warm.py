import os
import sys

import click

from enroot_lifecycle.cli import common
from enroot_lifecycle.errors import BadInput, Failure, explain
from enroot_lifecycle.linux.account import Account, look_up
from enroot_lifecycle.provision import warm as warming
from enroot_lifecycle.stack.reference import absolute
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.text import printable


def _account(user: str) -> Account:
    if account := look_up(user):
        return account
    raise BadInput(f"cannot look up the user {user!r}", "give a name or uid that `id` knows on this node")


@click.command()
@click.argument("image")
@click.option(
    "--user",
    "users",
    multiple=True,
    metavar="USER",
    help="Open IMAGE as these users. Repeat it, or use commas.",
)
@common.cluster_option
def warm(image: str, users: tuple[str, ...], cluster: str) -> None:
    """Unpack IMAGE into this node's store, so that the first jobs start at once."""
    common.require_root("warm the store")
    source = absolute(f"./{image}" if os.path.isfile(image) and image[0] != "/" else image)
    accounts = [_account(user) for listed in users for user in listed.split(",")] or [_account("0")]
    node = Node(common.load_settings(cluster), Journal("warm"))
    warming.require_lasting_store(node)
    failed = False
    for account in accounts:
        try:
            label, hidden = (printable(account.name) if users else ""), not sys.stderr.isatty()
            with click.progressbar(length=100, label=label, file=sys.stderr, hidden=hidden) as bar:
                cold = warming.warm(node, source, account, not users, lambda done: bar.update(done - bar.pos))
                bar.update(100 - bar.pos)
            whose = f"{account.name}: " if users else ""
            common.say(f"{whose}{image} is {'now' if cold else 'already'} in the store")
        except (OSError, Failure) as error:
            node.journal.fail(account.uid, None, "refused", image, error)
            common.complain(explain(error))
            failed = True
    node.journal.save_counts()
    sys.exit(int(failed))
