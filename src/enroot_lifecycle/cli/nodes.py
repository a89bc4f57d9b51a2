"""`--nodes` and `--partition`: a decorator that has a command ask many nodes in place of this one."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import click
from click.core import ParameterSource

from enroot_lifecycle.cli.slurm import reports_directory
from enroot_lifecycle.config import values
from enroot_lifecycle.errors import BadInput

# These shape what is printed, which happens here. All other options go to the nodes.
APPLIED_HERE = {"--json", "--summary", "--one-line", "--quiet"}
REFUSED = {"--node", "--root", "--through-slurm", "--reports"}
FROM_REPORTS = ("status", "savings")

reports_option = click.option(
    "--reports/--no-reports",
    default=None,
    help="Read what the nodes' sweeps have left in paths.reports. By default, a login node does.",
)


def across_nodes(command: Callable[..., None]) -> Callable[..., None]:
    """Put it directly above the command's function."""

    @click.option(
        "--nodes",
        metavar="HOSTLIST",
        multiple=True,
        help="Ask these nodes through ssh, such as 'gpu[01-64]', and fold equal answers.",
    )
    @click.option("--partition", metavar="NAME", help="The same, for the nodes of this Slurm partition.")
    @click.option(
        "--node-timeout", metavar="DURATION", help="Give up on each of those nodes after this long."
    )
    @functools.wraps(command)
    def here_or_there(
        nodes: tuple[str, ...], partition: str | None, node_timeout: str | None, **options: Any
    ) -> None:
        # An empty list, as from an unset variable, must not come to mean this node.
        names_nodes, directory = bool(nodes) or partition is not None, None
        if command.__name__ in FROM_REPORTS:
            # Root can ssh to the nodes, and gets their answers of this moment.
            if (wanted := options.pop("reports")) is None and names_nodes and os.geteuid() == 0:
                wanted = False
            directory = reports_directory(options["cluster"], wanted)
        if not (names_nodes or directory):
            if node_timeout is None:
                return command(**options)
            raise BadInput("--node-timeout needs --nodes or --partition", "add one of them, or leave it out")
        arguments = _for_the_nodes(options)
        seconds = None if node_timeout is None else values.timeout(node_timeout)
        names = chosen_nodes(nodes, partition, as_hosts=not directory)
        from enroot_lifecycle.cli.fleet import Question, answer

        raise SystemExit(answer(Question(command.__name__, arguments, options, names, seconds, directory)))

    return reports_option(here_or_there) if command.__name__ in FROM_REPORTS else here_or_there


def chosen_nodes(nodes: Sequence[str], partition: str | None, as_hosts: bool) -> list[str]:
    """ssh knows a node by its host's name, and a report by its name in Slurm."""
    if nodes and partition is not None:
        raise BadInput("--nodes and --partition both choose the nodes", "give only one of them")
    from enroot_lifecycle.fleet import hosts

    if partition is not None:
        return hosts.of_partition(partition, as_hosts)
    return hosts.expand(" ".join(nodes)) if nodes else []


def _for_the_nodes(options: dict[str, Any]) -> list[str]:
    """The arguments, none of which starts with a dash, and the options that were typed."""
    context = click.get_current_context()
    parameters = context.command.params
    arguments = [options[str(each.name)] for each in parameters if isinstance(each, click.Argument)]
    for option in (each for each in parameters if isinstance(each, click.Option)):
        flag, name = option.opts[0], str(option.name)
        typed = name in options and context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if not typed or flag in APPLIED_HERE:
            continue
        # The off half of a pair of flags asks for what a host does anyway when it is asked this way.
        if (value := options[name]) is False:
            continue
        if flag in REFUSED:
            raise BadInput(f"{flag} cannot go with --nodes or --partition", "leave it out")
        # A command starts in the home directory there.
        if flag == "--cluster" and os.path.isfile(value):
            value = os.path.abspath(value)
        given = value if option.multiple else [value]
        arguments += [flag] if option.is_flag else [f"{flag}={each}" for each in given]
    return arguments
