import sys
from functools import partial

import click

from enroot_lifecycle.cli import common, in_job
from enroot_lifecycle.job import commands, containers, placement, steps
from enroot_lifecycle.job.once import run_in_container, run_once
from enroot_lifecycle.stack.reference import absolute
from enroot_lifecycle.stack.srun import split_options


@click.command(cls=in_job.StepCommand)
@click.option("--key", required=True, metavar="K", help="Callers with the same key share one run.")
@in_job.image_option
@in_job.label_option
# How this command calls itself on a node: the job, its leader, its group or -1, and the id in the name.
@click.option("--part", "given", type=int, nargs=4, hidden=True)
@common.cluster_option
@in_job.step_argument
def once(
    key: str,
    image: str,
    label: str | None,
    given: tuple[int, int, int, int] | None,
    cluster: str,
    srun_options: tuple[str, ...],
    command: list[str],
) -> None:
    """Run a set-up COMMAND in a container of IMAGE, once on each node, while other callers wait."""
    image, options = absolute(image), split_options(srun_options)
    label = label or commands.default_label(image)
    if given or (placement.in_a_step() and not options.placement):
        if given:
            job, leader, group, name_id = given
            own = placement.Component(job, leader, None if group < 0 else group)
        else:
            own = placement.own_component()
            name_id = own.job
        context = in_job.user_context(cluster)
        name = containers.ensure(context, image, label, own.job, name_id)
        work = partial(run_in_container, name, own, options.others, command)
        sys.exit(run_once(context.container(name, own.job), key, work, in_job.tell))
    in_job.warn_of_a_choice(srun_options)
    components, name_id = placement.components_of(srun_options)
    calls = []
    for each in components:
        numbers = (each.job, each.leader, -1 if each.group is None else each.group, name_id)
        ours = ["--part", *map(str, numbers), *in_job.cluster_args(cluster), *options.others]
        calls.append((each.options, commands.once_command(key, image, command, label, ours, steps.SELF)))
    sys.exit(steps.run(calls, show_output=True).status)
