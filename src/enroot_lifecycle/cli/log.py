import os
import time

import click

from enroot_lifecycle.cli import job_log
from enroot_lifecycle.cli.common import cluster_option, json_option, load_settings, print_json, say
from enroot_lifecycle.cli.nodes import across_nodes, reports_option
from enroot_lifecycle.cli.slurm import is_login_node, job_id, reports_directory, settings_if_any
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.job import reply
from enroot_lifecycle.job.history import History
from enroot_lifecycle.state import events
from enroot_lifecycle.state.node import Node


@click.command()
@cluster_option
@click.option("--job", callback=job_id, metavar="ID", help="Only this job's entries.")
@click.option(
    "--through-slurm/--local",
    "remote",
    default=None,
    help="Ask the job's nodes, or read this host's log. By default, a login node asks.",
)
@reports_option
# The steps of a heterogeneous job know only its leader's id.
@click.option("--leader", type=click.IntRange(min=0), hidden=True)
@json_option
@across_nodes
def log(
    cluster: str,
    job: int | None,
    remote: bool | None,
    reports: bool | None,
    leader: int | None,
    as_json: bool,
) -> None:
    """Show what was made, removed or refused on this node, or on a job's nodes. Users see their own."""
    if (remote or reports) and job is None:
        raise BadInput(f"{'--reports' if reports else '--through-slurm'} needs a job", "add --job ID")
    if reports and remote is not None:
        raise BadInput("--reports cannot go with --through-slurm or --local", "give only one of them")
    if job is not None and remote is not False and not reply.sent_by():
        settings = settings_if_any(cluster)
        directory = None if remote else reports_directory(cluster, reports)
        if directory or remote or is_login_node(settings):
            return job_log.show(settings, cluster, job, as_json, directory, may_ask=not reports)
    history = History(Node(load_settings(cluster), events.Journal("log"), create=False))
    jobs = [each for each in (job, leader) if each is not None]
    entries, under_way = history.events(jobs), history.under_way(jobs)
    if as_json:
        print_json(events=entries, **({"under_way": under_way} if under_way else {}))
        return
    for entry in [*entries, *under_way]:
        say(f"{time.strftime('%F %T', time.localtime(entry['time']))} {events.describe(entry)}")
    if not (entries or under_way):
        say(f"no entries on {os.uname().nodename}; each node keeps its own log", err=True)
        if job is None and not reply.sent_by():
            say("hint: on a login node, add --job ID to read the logs of that job's nodes", err=True)
