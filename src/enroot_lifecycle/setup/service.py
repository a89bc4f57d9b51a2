"""What still needs the node service, and what the admin must do about it and about slurmd."""

import shlex
import sys
from pathlib import Path

from enroot_lifecycle.cleanup.sweep import SQUEUE_SECONDS, Ask, squeue_for
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.policy.facts import NAME
from enroot_lifecycle.provision import client, flatten
from enroot_lifecycle.setup import machine, slurmd_path
from enroot_lifecycle.setup.contents import SERVICE_UNIT, UNITS
from enroot_lifecycle.setup.plan import Plan
from enroot_lifecycle.site import rooted
from enroot_lifecycle.stack import slurmd
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node

UNIT = f"{UNITS}/{SERVICE_UNIT}"
# A restart in the middle of a launch can drain the node.
RESTART = "restart slurmd, at a moment when it launches no job,"


def needs(root: Path, settings: Settings) -> list[str]:
    """Why a service that the cluster file no longer asks for cannot go yet."""
    if not (machine.is_live(root) and rooted.exists(root, UNIT)):
        return []
    node = Node(settings, Journal("uninstall"), create=False)
    reasons = needed_by_jobs(node, squeue_for(node, None))
    if any(overlay.owner == NAME for overlay in flatten.overlays(node)):
        reasons.insert(0, "named containers are overlays; `uninstall` makes them plain directories")
    return reasons


def needed_by_jobs(node: Node, ask: Ask) -> list[str]:
    """Pyxis's own epilog drains the node if it must remove an overlay with the real enroot."""
    if node.settings.pyxis.container_scope != "job":
        return []
    jobs = {each.run.job for each in flatten.overlays(node) if each.run and each.run.boot == node.boot}
    try:
        live = jobs and jobs.intersection(ask(SQUEUE_SECONDS))
    except Failure as error:
        return [f"cannot tell whether the jobs that have overlays are live: {error.message}"]
    return [f"job {job} is live, and has an overlay under container_scope=job" for job in sorted(live)]


def advice(planned: Plan, settings: Settings, dry_run: bool) -> list[str]:
    """After `install` on a live node."""
    if not settings.enroot.wrapper:
        return parting_advice(planned)
    root, notes = Path("/"), []
    paths = [each.split(":") for each in slurmd.search_paths()]
    # With no slurmd running, the next one gets the PATH of its unit.
    found = all(slurmd_path.will_find_wrapper(root, each) for each in paths)
    if not machine.has_systemd():
        serve = shlex.join([settings.hooks.python or sys.executable, "-I", "-m", "enroot_lifecycle", "serve"])
        notes.append(f"systemd is not running: keep `{serve}` running as root from boot, and restart it now")
        if not found or (not paths and slurmd_path.DROP_IN in planned.after.files):
            notes.append(f"{RESTART} with {slurmd_path.DIRECTORY} first on its PATH")
        return notes
    if not dry_run:
        try:
            notes.append(f"the service answers, as release {client.ping()}")
        except client.Unserved as why:
            notes.append(f"warning: {why}; read `journalctl -u {SERVICE_UNIT}`")
    if not found or any(change.after and change.path in slurmd_path.PATHS for change in planned.changes):
        notes.append(f"{RESTART} so that it finds the wrapper: `systemctl restart slurmd`")
    return notes


def parting_advice(planned: Plan) -> list[str]:
    gone, notes = {change.path for change in planned.changes if not change.after}, []
    if slurmd_path.DROP_IN in gone:
        notes.append(f"{RESTART} to take {slurmd_path.DIRECTORY} off its PATH; steps work meanwhile")
    if UNIT in gone and not machine.has_systemd():
        notes.append("systemd is not running: stop `enroot-lifecycle serve`, and no longer start it at boot")
    return notes
