"""An owner's say over one container."""

import os
from contextlib import suppress

import click

from enroot_lifecycle.cleanup.owner_commands import SECONDS, OwnerCommands
from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.status import date
from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.linux.account import current_account, look_up
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision import client
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.text import is_number

user_option = click.option("--user", metavar="USER", help="For root: the container's owner, by name or uid.")


def _commands(command: str, cluster: str, user: str | None) -> OwnerCommands:
    account = current_account() if user is None else look_up(int(user) if is_number(user) else user)
    if not account:
        raise BadInput(f"there is no user {user}", "for a deleted account, run `sweep --uid N`")
    common.require_root(f"{command} another user's container", allowed=account.uid == os.geteuid())
    node = Node(common.load_settings(cluster), Journal(command), create=os.geteuid() == 0)
    return OwnerCommands(node, account, Deadline(SECONDS))


@click.command()
@click.argument("name")
@click.option("--undo", is_flag=True, help="Let the site's usual rules apply again.")
@user_option
@common.cluster_option
def keep(name: str, undo: bool, user: str | None, cluster: str) -> None:
    """Protect your container NAME on this node from clean-up, for as long as the site allows."""
    commands = _commands("keep", cluster, user)
    decision = commands.undo_keep(name) if undo else commands.keep(name)
    if decision.kept_until:
        common.say(f"{decision.item.name} is kept until {date(decision.kept_until)}")
    else:
        common.say(
            f"{decision.item.name} {'is under the usual rules' if undo else 'stays'}: {decision.reason}"
        )


@click.command()
@click.argument("name")
@user_option
@common.cluster_option
def remove(name: str, user: str | None, cluster: str) -> None:
    """Remove your container NAME from this node, unless a process or a live job may need it."""
    commands = _commands("remove", cluster, user)
    job = int(own) if is_number(own := os.environ.get("SLURM_JOB_ID", "")) and user is None else None
    if os.geteuid() != 0 and cluster == CLUSTER_FILE:
        with suppress(client.Unserved):
            verdict, *words = client.ask("discard", job or 0, name)
            if verdict != "removed":
                raise (BadInput if verdict == "bad input" else Failure)(*words)
            return common.say(f"removed {words[0]}")
    try:
        commands.remove(name, job, lambda gone: common.say(f"removed {gone}"))
    finally:
        commands.node.journal.save_counts()
