import os
from pathlib import Path

import click

from enroot_lifecycle.cleanup.sweep import squeue_for
from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.common import say, say_all
from enroot_lifecycle.cli.install import advise, cluster_in, dry_run_option, follow, root_option
from enroot_lifecycle.config.settings import CLUSTER_FILE, Settings
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.linux import cgroups
from enroot_lifecycle.provision import flatten
from enroot_lifecycle.setup import machine, plan, service
from enroot_lifecycle.setup import purge as purging
from enroot_lifecycle.site import rooted
from enroot_lifecycle.site.guard import RETIRED
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node


@click.command()
@common.cluster_option
@root_option
@dry_run_option
@click.option("--purge", is_flag=True, help="Also free the store, overlays, records and logs, once idle.")
@click.option("--node", "name", metavar="NAME", help="This node's name in Slurm, if no prolog has noted it.")
def uninstall(cluster: str, root: Path, dry_run: bool, purge: bool, name: str | None) -> None:
    """Take the hooks, the sweeper and the service away, restore the site's own, and list what remains.

    Running jobs keep their containers, and each named overlay becomes a plain directory. It exits 1 while
    one cannot yet, and with --purge while anything must stay. Containers that users made are never removed.
    """
    live = machine.is_live(root)
    common.require_root("uninstall from this node", allowed=not live)
    if purge and not live:
        raise BadInput("--purge needs a live node, to tell what is in use", "leave out --purge or --root")
    settings = _settings(root, cluster, purge)
    with machine.alone(root):
        had_data = bool(purging.directories(root, settings))
        changed = _take_away(root, settings, name, had_data, dry_run)
        if purge and had_data:
            _purge(root, settings, name, dry_run)
        elif not changed:
            say("nothing to change")
    if not dry_run:
        if live:
            cgroups.stop_scope()
        _list_remains(root, settings, purge)


def _take_away(root: Path, settings: Settings, name: str | None, had_data: bool, dry_run: bool) -> bool:
    """The hooks go first, and the wrapper and the service last. Returns whether anything changed."""
    live, changed = machine.is_live(root), False

    def take_away(keep_service: bool) -> plan.Plan:
        # The cluster file says where the data is, so it stays for a later --purge.
        planned = plan.uninstall(root, settings, had_data, keep_service)
        follow(root, planned, settings, dry_run)
        planned.notes += service.parting_advice(planned) if live else []
        return planned

    if not (live and had_data):
        advise(planned := take_away(keep_service=False))
        if had_data and settings.enroot.wrapper:
            say("skipped: turning named overlays into plain directories, which needs a live node")
        return bool(planned.changes)
    if not dry_run:
        advise(planned := take_away(keep_service=True))
        changed = bool(planned.changes)
    node = Node(settings, Journal("uninstall"), create=False)
    ask, waiting = squeue_for(node, name), False
    for path, failure in flatten.flatten_all(node, ask, dry_run):
        if failure:
            say(f"remains an overlay: {path}: {failure.with_hint}")
        else:
            say(f"{'would make' if dry_run else 'made'} {path} a plain directory")
        changed, waiting = True, waiting or bool(failure)
    for need in (needs := service.needed_by_jobs(node, ask)):
        say(f"the service stays: {need}")
    last = take_away(keep_service=waiting or bool(needs))
    if dry_run:
        advise(last)
    elif waiting or needs:
        raise Failure(
            "the hooks are gone, but some overlays still need the wrapper and the service",
            "leave those and the package here, and run `uninstall` again later",
        )
    else:
        say_all(note for note in last.notes if note not in planned.notes)
    return changed or bool(last.changes)


def _settings(root: Path, cluster: str, purge: bool) -> Settings:
    """A cluster file that is lost or broken must not stand in the way of backing out."""
    source = cluster_in(root, cluster)
    try:
        return common.load_settings(source)
    except BadInput as error:
        if cluster != CLUSTER_FILE or (purge and os.path.lexists(source)):
            raise
        say(f"using the default paths: {error.message}")
        return Settings()


def _purge(root: Path, settings: Settings, name: str | None, dry_run: bool) -> None:
    report = purging.free(settings, name, dry_run)
    for decision in report.removed:
        say(f"{'would remove' if dry_run else 'removed'} {decision.item.path}: {decision.reason}")
    if not dry_run and (staying := purging.inventory(settings)):
        reasons = {decision.item.path: decision.reason for decision in report.kept} | report.failed
        for path, what in staying.items():
            say(f"remains: {path}: {reasons.get(path, what)}")
        raise report.error or Failure(
            "the hooks are gone, but some of what they made is still in use",
            "run `uninstall --purge` again later",
        )
    if report.error:
        raise report.error
    if not dry_run:
        purging.remove_directories(settings)
        follow(root, plan.uninstall(root, settings, keep_cluster_file=False), settings, dry_run)


def _list_remains(root: Path, settings: Settings, purged: bool) -> None:
    data = purging.directories(root, settings)
    made = purging.inventory(settings) if data and machine.is_live(root) else {}
    kept = [CLUSTER_FILE, RETIRED, plan.SAVED]
    there = [path for path in kept if os.path.lexists(rooted.locate(root, path))]
    say_all(f"remains: {path}: {what}" for path, what in made.items())
    say_all(f"remains: {line}" for line in [*data, *there])
    if data and not purged:
        say("`uninstall --purge` frees what the hooks made, once no job uses it")
