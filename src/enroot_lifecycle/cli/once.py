import sys

import click

from enroot_lifecycle.cli import common, in_job
from enroot_lifecycle.job import commands, containers, steps
from enroot_lifecycle.job import once as single
from enroot_lifecycle.job.setting import absolute, current_job
from enroot_lifecycle.stack import pyxis
from enroot_lifecycle.stack.srun import split_options


@click.command(cls=in_job.StepCommand)
@click.option("--key", required=True, metavar="K", help="Callers with the same key share one run.")
@in_job.image_option
@in_job.label_option
@click.option("--job", type=click.IntRange(min=1), hidden=True)
@click.option("--name-id", type=click.IntRange(min=1), hidden=True)
@common.cluster_option
@in_job.step_argument
def once(
    key: str,
    image: str,
    label: str | None,
    job: int | None,
    name_id: int | None,
    cluster: str,
    srun_options: tuple[str, ...],
    command: list[str],
) -> None:
    """Run a set-up COMMAND in a container of IMAGE, once on each node, while other callers wait."""
    image, options = absolute(image), split_options(srun_options)
    label = label or commands.default_label(image)
    if job or (steps.in_a_step() and not options.placement):
        job, setting = job or current_job(), in_job.user_setting(cluster)
        name = containers.ensure(setting, image, label, job, name_id)
        container = f"{setting.data}/{pyxis.directory_name(name, job, setting.scope)}"
        sys.exit(
            single.once(
                container,
                key,
                lambda: single.run_in_container(name, job, options.others, command),
                in_job.tell,
            )
        )
    parts, name_id = steps.parts_of(srun_options)
    helpers = []
    for part in parts:
        ours = [f"--job={part.job}", f"--name-id={name_id}", *in_job.passed_on(cluster), *options.others]
        on_the_node = commands.once_command(key, image, command, label, ours, steps.SELF)
        helpers.append(commands.helper_step(part.options, on_the_node, aloud=True))
    sys.exit(steps.run_steps(helpers)[0])
