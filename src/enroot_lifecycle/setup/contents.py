"""The files that an installed node has: the rendered tree, fitted to the site, and the manual."""

from collections.abc import Mapping

import click

from enroot_lifecycle.config.file import Cluster
from enroot_lifecycle.config.resources import shipped
from enroot_lifecycle.setup import manual, tree
from enroot_lifecycle.setup.changes import Content
from enroot_lifecycle.setup.placement import Placement, usual_path
from enroot_lifecycle.site.site_hooks import HOOKS, Hook

TIMER = "enroot-lifecycle-sweep.timer"
UNITS = "/etc/systemd/system"
SOCKET_UNIT, SERVICE_UNIT = "enroot-lifecycle.socket", "enroot-lifecycle.service"
# What `systemctl enable` would make; by hand it works in a node image too.
LINKS = {
    f"{UNITS}/{unit}": f"{UNITS}/{target}.target.wants/{unit}"
    for unit, target in ((TIMER, "timers"), (SOCKET_UNIT, "sockets"), (SERVICE_UNIT, "multi-user"))
}
SERVICE_FILES = [path for pair in LINKS.items() for path in pair if not path.endswith(TIMER)]
PLACEHOLDER = Content(
    f"#!/bin/sh\n# {manual.MARK}. It does nothing, but a hook that is missing drains the node.\n".encode(),
    0o755,
)


def template_paths() -> list[str]:
    """Every path that some cluster file renders."""
    top = shipped("templates")
    return sorted(f"/{path.relative_to(top).with_suffix('')}" for path in top.glob("*/**/*.j2"))


def wanted(cluster: Cluster, places: Mapping[Hook, Placement], program: click.Group) -> dict[str, Content]:
    """In an order in which each file finds what it needs; and no job gets a prolog without an epilog."""
    files = tree.render(cluster)
    hooks = {hook: files.pop(usual_path(hook)) for hook in HOOKS}
    schedule = {path: files.pop(path) for path in list(files) if path.startswith(("/etc/cron.d", UNITS))}
    files |= {path: Content(manual.text(kind, program).encode()) for kind, path in manual.PATHS.items()}
    for hook in reversed(HOOKS):
        files[places[hook].path] = hooks[hook]
        if dispatcher := places[hook].dispatcher:
            files[dispatcher] = _dispatcher(hook, places[hook])
    links = {link: Content(unit.encode(), mode=None) for unit, link in LINKS.items() if unit in schedule}
    return files | schedule | links


def _dispatcher(hook: Hook, place: Placement) -> Content:
    template = tree.templates().get_template("dispatcher.j2")
    text = template.render(hook=hook, ours=place.path, theirs=place.theirs)
    return Content(text.encode(errors="surrogateescape"), 0o755)
