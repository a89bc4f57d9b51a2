"""What the commands share: the cluster option, and the way results and errors are printed."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import CLUSTER_FILE, Settings
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.job import reply
from enroot_lifecycle.text import printable

cluster_option = click.option(
    "--cluster",
    metavar="FILE",
    default=CLUSTER_FILE,
    show_default=True,
    # Other options' callbacks read it.
    is_eager=True,
    help="A cluster file, or a profile's name.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def root_option(help: str) -> Callable[[Callable[..., Any]], Any]:
    directory = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
    return click.option("--root", metavar="DIR", default="/", type=directory, help=help)


def load_settings(cluster: str) -> Settings:
    return file.load(cluster).settings


def require_root(command: str, allowed: bool = False) -> None:
    if os.geteuid() != 0 and not allowed:
        raise Failure(f"only root can {command}", "run it with sudo")


def say(line: str, err: bool = False) -> None:
    click.echo(printable(line), err=err)


def say_all(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        say(line, err)


def complain(failure: Failure) -> None:
    say(f"enroot-lifecycle: {failure.message}", err=True)
    if failure.hint:
        say(f"hint: {failure.hint}", err=True)
    reply.send_failure(failure)


def warn(message: str) -> None:
    say(f"enroot-lifecycle: warning: {message}", err=True)
    reply.send(warning=message)


def print_json(**content: Any) -> None:
    if reply.sent_by() == reply.SRUN:
        reply.send(result={"format": 1, **content})
    else:
        click.echo(json.dumps({"format": 1, **content}))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
