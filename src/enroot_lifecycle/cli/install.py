from pathlib import Path

import click

from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.common import say, say_all
from enroot_lifecycle.cli.main import cli
from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import CLUSTER_FILE, Settings
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.provision import directories
from enroot_lifecycle.setup import act, changes, machine, plan, service, trials
from enroot_lifecycle.site import rooted

root_option = common.root_option("A node image to work on, in place of this node.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Change nothing; show a diff.")


def cluster_in(root: Path, cluster: str) -> str:
    return str(rooted.under(root, cluster)) if cluster == CLUSTER_FILE else cluster


def follow(root: Path, planned: plan.Plan, settings: Settings, dry_run: bool) -> None:
    def done(change: changes.Change) -> None:
        say(f"{'wrote' if change.after else 'removed'} {rooted.locate(root, change.path)}")

    if dry_run:
        say_all(line for change in planned.changes for line in changes.diff(change))
    else:
        act.carry_out(root, planned, settings, done)


def advise(planned: plan.Plan) -> None:
    say_all(planned.notes)
    if planned.lines:
        say("Set these in slurm.conf on every node, then run `scontrol reconfigure`:")
        say_all(f"  {line}" for line in planned.lines)


def _try_as_users(settings: Settings) -> None:
    """The install stands, whatever this finds."""
    try:
        for obstacle in trials.obstacles(settings, directories.wanted(settings.paths)):
            say(f"warning: {obstacle.message}; {obstacle.fix or 'see `doctor`'}")
    except (OSError, Failure) as error:
        say(f"warning: cannot try enroot's directories as ordinary users: {explain(error).message}")


@click.command()
@common.cluster_option
@root_option
@dry_run_option
@click.option(
    "--replace", is_flag=True, help="Retire the site's hooks that do our job, and guard those that wipe it."
)
def install(cluster: str, root: Path, dry_run: bool, replace: bool) -> None:
    """Put the hooks, the sweeper and the service in place, or bring them up to date.

    It is safe while jobs run. It runs each hook once before any job meets it, names the site's hooks that
    conflict with ours, and prints the lines that slurm.conf needs. It never restarts slurmd.
    """
    live = machine.is_live(root)
    common.require_root("install on this node", allowed=not live)
    source = cluster_in(root, cluster)
    loaded = file.load(source)
    with machine.alone(root):
        needs = [] if loaded.settings.enroot.wrapper else service.needs(root, loaded.settings)
        planned = plan.install(root, loaded, source, cli, replace, keep_service=bool(needs))
        planned.notes += [f"the service stays: {need}" for need in needs]
        planned.notes += act.check_python(root, loaded.settings)
        follow(root, planned, loaded.settings, dry_run)
    if not planned.changes:
        say("nothing to change")
    if live and not dry_run:
        say("the prolog and the epilog work on this node")
        _try_as_users(loaded.settings)
        if lack := machine.lack_of_scheduler(loaded.settings.sweep.scheduler):
            say(f"the sweeper will not run: {lack}; see sweep.scheduler")
    if live:
        planned.notes += service.advice(planned, loaded.settings, dry_run)
    advise(planned)
