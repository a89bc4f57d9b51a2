"""What the commands that users run in their jobs share."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click

from enroot_lifecycle.cli.common import say
from enroot_lifecycle.cli.slurm import with_own_job_id
from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.job.context import UserContext
from enroot_lifecycle.job.placement import leaves_a_choice
from enroot_lifecycle.site import plugstack, slurm_conf
from enroot_lifecycle.text import duration

label_option = click.option(
    "--label", metavar="L", help="The container is named L_JOBID. By default, after the image."
)
image_option = click.option(
    "--image", required=True, metavar="IMAGE", help="A .sqsh file or a registry reference."
)
step_argument = click.argument(
    "srun_options",
    nargs=-1,
    type=click.UNPROCESSED,
    callback=with_own_job_id,
    metavar="[SRUN OPTIONS] -- COMMAND",
)


class StepCommand(click.Command):
    """Takes its own options from among srun's, and leaves all after `--` to the user's command."""

    ignore_unknown_options = True

    def get_help_option_names(self, ctx: click.Context) -> list[str]:
        # click would find -h inside a word such as -Jhello.
        return ["--help"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["command"] = args[end + 1 :]
        if not (ctx.params["command"] or ctx.resilient_parsing):
            raise BadInput("there is no command to run", "put it last, after --")
        return rest


class Progress:
    """Each phase as it begins, and a sign of life while it lasts."""

    def __init__(self) -> None:
        self.began = self.shown = time.monotonic()
        self.phase = ""

    def __call__(self, phase: str) -> None:
        now = time.monotonic()
        if phase != self.phase or now - self.shown >= (2 if sys.stderr.isatty() else 30):
            self.phase, self.shown = phase, now
            tell(f"{phase} ({duration(round(now - self.began))})")


def tell(message: str) -> None:
    node = os.environ.get("SLURMD_NODENAME")
    say(f"enroot-lifecycle: {f'{node}: ' if node else ''}{message}", err=True)


def warn_of_a_choice(srun_options: Sequence[str]) -> None:
    if leaves_a_choice(srun_options):
        tell("warning: with these options, a later step may get other nodes; add --nodelist")


def user_context(cluster: str) -> UserContext:
    # A cancelled job gets a moment before SIGKILL, in which an import can clear up after itself.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return UserContext(cluster, tell, Progress(), _site_scope)


def _site_scope() -> str:
    return found.scope if (found := site_pyxis("container_scope=global")) else "global"


def site_pyxis(assumption: str) -> plugstack.Pyxis | None:
    root = Path("/")
    try:
        conf = slurm_conf.read(slurm_conf.locate(root, os.environ.get("SLURM_CONF")), root)
        return plugstack.read(conf, root).pyxis
    except Failure as error:
        tell(f"assuming {assumption}: {error.message}")
        return None


def cluster_args(cluster: str) -> Sequence[str]:
    """The --cluster option for the same command on another node."""
    if cluster == CLUSTER_FILE:
        return []
    return [f"--cluster={os.path.abspath(cluster) if os.path.exists(cluster) else cluster}"]
