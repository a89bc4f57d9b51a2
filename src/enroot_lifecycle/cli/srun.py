import os
import shlex
import signal

import click

from enroot_lifecycle.cli import common, in_job
from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.job import commands, launch, steps
from enroot_lifecycle.stack.srun import split_options
from enroot_lifecycle.text import redact


@click.command(cls=in_job.StepCommand)
@click.option(
    "--image", metavar="IMAGE", help="A .sqsh file or a registry reference; or use --container-image."
)
@in_job.label_option
@click.option("--print", "only_print", is_flag=True, help="Start nothing; show commands that do the same.")
@common.cluster_option
@in_job.step_argument
def srun(
    image: str | None,
    label: str | None,
    only_print: bool,
    cluster: str,
    srun_options: tuple[str, ...],
    command: list[str],
) -> None:
    """Become the srun that runs COMMAND in the job's container of IMAGE, making that if need be."""
    launches = launch.parse(srun_options, image, label, in_job.cluster_args(cluster))
    if only_print:
        return _print(launches, command)
    if cluster == CLUSTER_FILE and launch.has_service():
        os.environ[launch.ENSURE_VARIABLE] = launch.for_the_wrapper(launches)
        line = launch.srun_line(launches, [each.options for each in launches], command, with_image=True)
    else:
        line = launch.srun_line(launches, [each.ensure() for each in launches], command)
    # Python ignores SIGPIPE, and an ignored signal outlasts an exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp("srun", line)


def _print(launches: list[launch.Launch], command: list[str]) -> None:
    images, lines = {each.image for each in launches}, []
    for each in launches:
        in_job.warn_of_a_choice(each.options)
        lines += [
            commands.ensure_step(c.options, [*steps.SELF, *each.ensure_args(c)]) for c in each.components
        ]
    for line in [*lines, launch.srun_line(launches, [each.options for each in launches], command)]:
        click.echo(os.fsencode(shlex.join(redact(word) if word in images else word for word in line)))
    first, job = launches[0], launches[0].components[0]
    node = split_options(first.options).placement.get("nodelist", "").partition(",")[0]
    shell = commands.shell_command(
        first.name, job.leader, node if node and "[" not in node else None, job.group
    )
    common.say(f"# a shell in the container: {shlex.join(shell)}")
