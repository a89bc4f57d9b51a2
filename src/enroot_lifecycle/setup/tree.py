"""Turns a cluster file into the tree of files that a node needs."""

import os
import re
import shlex
import sys
from functools import cache
from pathlib import Path

import jinja2

from enroot_lifecycle.config.file import Cluster
from enroot_lifecycle.config.resources import PACKAGE, shipped
from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.linux import files
from enroot_lifecycle.provision.client import SOCKET
from enroot_lifecycle.setup.changes import Content
from enroot_lifecycle.setup.timeouts import longest_run
from enroot_lifecycle.site.site_hooks import HOOKS
from enroot_lifecycle.state.node import store_places

# Debian's cron silently cuts a longer command.
MAX_CRON_LINE = 990


def cron_word(text: str) -> str:
    """One shell word in a crontab, where % ends the command and crons disagree about a doubled backslash."""
    special = {"%": r"\%", "\\": r"'\'"}
    return "".join(special.get(piece) or shlex.quote(piece) for piece in re.split(r"([%\\])", text) if piece)


def unit_word(text: str) -> str:
    """One argument in a systemd unit, where % starts a specifier and $ a variable."""
    return '"' + text.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"})) + '"'


def tmpfiles_word(path: str) -> str:
    """A glob for tmpfiles.d that matches the path. Its quoting differs between releases, so ? stands in."""
    return re.sub(r"[^\w/.+-]", "?", path, flags=re.ASCII)


def schedule(seconds: int) -> str:
    return f"*/{seconds // 60} * * * *" if seconds < 3600 else f"0 */{seconds // 3600} * * *"


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("templates")),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shell": shlex.quote, "cron": cron_word, "schedule": schedule, "spell": spell}
    environment.filters |= {"unit": unit_word, "tmpfiles": tmpfiles_word}
    return environment


def render(cluster: Cluster) -> dict[str, Content]:
    """By their paths on a node."""
    settings, environment = cluster.settings, templates()
    context = {
        "settings": settings,
        "stores": store_places(settings.paths),
        "cluster_text": cluster.text,
        "cluster_file": CLUSTER_FILE,
        "python": settings.hooks.python or sys.executable,
        "socket": SOCKET,
        # Another interpreter finds the package by itself.
        "packages": "" if settings.hooks.python else str(PACKAGE.parent),
        "limits": {hook: longest_run(hook, settings) for hook in HOOKS},
    }
    rendered = {}
    for name in environment.list_templates(filter_func=lambda name: "/" in name and name.endswith(".j2")):
        text = environment.get_template(name).render(context)
        if name.startswith("etc/cron.d/") and max(map(len, text.encode().split(b"\n"))) > MAX_CRON_LINE:
            raise BadInput(
                "hooks.python: the path is too long for a crontab line", "link to it from a shorter one"
            )
        if text:
            mode = 0o755 if text.startswith("#!") else 0o644
            rendered["/" + name.removesuffix(".j2")] = Content(text.encode(), mode)
    return rendered


def write_tree(rendered: dict[str, Content], out: Path) -> list[Path]:
    """Each file is replaced in one step, so `out` may be a tree that Slurm is reading."""
    targets = {out / path.lstrip("/"): content for path, content in rendered.items()}
    mask = os.umask(0o022)
    try:
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
        for target, content in targets.items():
            assert content.mode, "no template is a link"
            files.write(str(target), content.data, content.mode)
    finally:
        os.umask(mask)
    return list(targets)
