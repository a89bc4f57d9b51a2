"""Carries out a plan. Whatever can be foreseen to fail does so before the first file changes."""

import sys
from collections.abc import Callable
from pathlib import Path

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.setup import changes, machine, manifest, self_test, trust
from enroot_lifecycle.setup.changes import Change
from enroot_lifecycle.setup.contents import LINKS, SERVICE_UNIT, SOCKET_UNIT, TIMER, UNITS
from enroot_lifecycle.setup.plan import Plan
from enroot_lifecycle.site import rooted
from enroot_lifecycle.state.directory import CONFIRMED, State


def check_python(root: Path, settings: Settings) -> list[str]:
    """Returns warnings, and what could not be checked."""
    python, notes = settings.hooks.python or sys.executable, []
    seen: set[str] = set()
    found = trust.check_interpreter(root, python, seen)
    if not machine.is_live(root):
        notes.append("skipped: running the hooks and checking the package, which need a live node")
        notes += [] if found else [f"the image lacks {python}, which the hooks need"]
    elif not found:
        raise Failure(f"the interpreter {python} is not on this node", "install it, or change hooks.python")
    else:
        trust.check_code(python, seen)
    if closed := trust.closed_to_users(root, seen):
        notes.append(
            f"warning: ordinary users cannot read {closed}, so their jobs cannot run enroot-lifecycle;"
            " install the package again with umask 022, where they can reach it"
        )
    return notes


def carry_out(root: Path, plan: Plan, settings: Settings, done: Callable[[Change], None]) -> None:
    live = machine.is_live(root)
    systemd = live and machine.has_systemd()
    units = {change.path: change for change in plan.changes if change.path.startswith(UNITS)}
    noting = _manifest_change(root, plan.during) if plan.changes else []
    with changes.staged(root, [*noting, *plan.changes]):
        if live and plan.hooks:
            # From beside their places, so that no job meets a hook that has not passed.
            new = {change.path for change in plan.changes}
            where = {
                hook: (changes.aside if path in new else rooted.locate)(root, path)
                for hook, path in plan.hooks.items()
            }
            self_test.run_hooks(where, settings, "so nothing was changed")
        for change in noting:
            changes.commit(root, change)
        # The socket before the service, which it would start again.
        for unit in (TIMER, SOCKET_UNIT, SERVICE_UNIT):
            if systemd and (file := units.get(f"{UNITS}/{unit}")) and not file.after:
                machine.systemctl("stop", unit)
        for change in plan.changes:
            if live and not change.after and change.before and (change.before.mode or 0o111) & 0o111:
                machine.wait_for_hooks()
            changes.commit(root, change)
            done(change)
    last = _manifest_change(root, plan.after)
    with changes.staged(root, last):
        for change in last:
            changes.commit(root, change)
    if not plan.hooks:
        changes.remove_if_empty(root, plan.after.directories)
    if live and (not plan.hooks or any(change.path == plan.hooks["prolog"] for change in plan.changes)):
        _drop_confirmation(settings)
    serving = bool(plan.hooks) and settings.enroot.wrapper
    if systemd and (units or serving):
        machine.systemctl("daemon-reload")
    if systemd and LINKS[f"{UNITS}/{TIMER}"] in plan.after.files:
        machine.systemctl("start", TIMER)
    if systemd and serving:
        machine.systemctl("start", SOCKET_UNIT)
        # Every time, since a new package may change no file of ours.
        machine.systemctl("restart", SERVICE_UNIT)
    if live and plan.hooks and plan.changes:
        # What counts is what Slurm will find, and a later change may have undone an earlier one.
        placed = {hook: rooted.locate(root, path) for hook, path in plan.hooks.items()}
        self_test.run_hooks(placed, settings, "now that the files are in place")


def _manifest_change(root: Path, wanted: manifest.Manifest) -> list[Change]:
    before = changes.read(root, manifest.PATH)
    after = wanted.content() if wanted.files or wanted.retired else None
    return [] if before == after else [Change(manifest.PATH, before, after)]


def _drop_confirmation(settings: Settings) -> None:
    """Jobs that start while the prolog is away get no record."""
    if rooted.exists(Path("/"), settings.paths.state):
        State(settings.paths.state, create=False).drop_note(CONFIRMED)
