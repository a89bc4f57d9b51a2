"""An owner's say over one container."""

import os
from contextlib import suppress

import click

from enroot_lifecycle.cleanup.owner_commands import SECONDS, OwnerCommands
from enroot_lifecycle.cleanup.status_words import date
from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.nodes import chosen_nodes
from enroot_lifecycle.cli.slurm import reports_directory
from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.linux.account import Account, current_account, look_up
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision import client
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.text import duration, is_number

user_option = click.option("--user", metavar="USER", help="For root: the container's owner, by name or uid.")


def _owner(command: str, user: str | None) -> Account:
    account = current_account() if user is None else look_up(user)
    if not account:
        raise BadInput(f"there is no user {user}", "for a deleted account, run `sweep --uid N`")
    common.require_root(f"{command} another user's container", allowed=account.uid == os.geteuid())
    return account


def _commands(command: str, cluster: str, user: str | None) -> OwnerCommands:
    account = _owner(command, user)
    node = Node(common.load_settings(cluster), Journal(command), create=os.geteuid() == 0)
    return OwnerCommands(node, account, Deadline(SECONDS))


@click.command()
@click.argument("name")
@click.option("--undo", is_flag=True, help="Let the site's usual rules apply again.")
@click.option(
    "--nodes", metavar="HOSTLIST", multiple=True, help="Leave a request for these nodes in paths.reports."
)
@user_option
@common.cluster_option
def keep(name: str, undo: bool, nodes: tuple[str, ...], user: str | None, cluster: str) -> None:
    """Protect your container NAME on this node from clean-up, for as long as the site allows."""
    if nodes:
        return _request(name, undo, nodes, _owner("keep", user), cluster)
    if reports_directory(cluster, None):
        raise BadInput("this login node holds no containers", "add --nodes with those that `status` shows")
    commands = _commands("keep", cluster, user)
    try:
        decision = commands.undo_keep(name) if undo else commands.keep(name)
    except Failure as error:
        commands.log_refused_keep(name, error)
        raise
    if decision.kept_until:
        common.say(f"{decision.item.name} is kept until {date(decision.kept_until)}")
    else:
        state = "is under the usual rules" if undo else "stays"
        common.say(f"{decision.item.name} {state}: {decision.reason}")


def _request(name: str, undo: bool, nodes: tuple[str, ...], owner: Account, cluster: str) -> None:
    directory, settings = str(reports_directory(cluster, True)), common.load_settings(cluster)
    names = chosen_nodes(nodes, None, as_hosts=False)
    from enroot_lifecycle.fleet import keep_requests

    for warning in keep_requests.leave(directory, settings, owner, names, name, undo):
        common.warn(warning)
    common.say(
        f"a node sweeps every {duration(settings.sweep.interval)}, and honours this before it removes"
        " anything; only then does `status` show the new date, or why not"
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
