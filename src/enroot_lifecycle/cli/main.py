"""The command line, and the one place where an error becomes a message and an exit code."""

import atexit
import gc
import importlib
import sys

import click

from enroot_lifecycle.cli.common import complain
from enroot_lifecycle.errors import BadInput, Failure, explain
from enroot_lifecycle.job import reply

# Each is a function in its module, which is imported only when it is needed.
COMMANDS = {
    **{name: name for name in ("doctor", "evict", "images", "init", "install", "lint", "log", "once")},
    **{name: name for name in ("savings", "serve", "srun", "status", "sweep", "uninstall", "warm")},
    **dict.fromkeys(["ensure", "pull", "release"], "containers"),
    **dict.fromkeys(["create", "ready"], "wrapper"),
    **dict.fromkeys(["keep", "remove"], "keep"),
    **dict.fromkeys(["render", "manual"], "render"),
    **dict.fromkeys(["stage", "stage_task"], "stage"),
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__package__}.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="enroot-lifecycle")
def cli() -> None:
    """Owns the life of enroot and Pyxis containers on a Slurm cluster."""


def main() -> None:
    # Imports leave no garbage. Searching them for it, as they load and again at the exit, would take a third
    # of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Before any child can inherit the variable.
    reply.sent_by()
    try:
        cli(prog_name="enroot-lifecycle")
    except (Failure, OSError) as error:
        complain(explain(error))
        sys.exit(2 if isinstance(error, BadInput) else 1)
