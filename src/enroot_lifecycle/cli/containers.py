"""A job's own containers and images."""

import grp
import os
import sys
from functools import partial

import click

from enroot_lifecycle.cli import common, in_job, slurm
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.images import output_file
from enroot_lifecycle.job import containers, placement, reply
from enroot_lifecycle.job.context import current_job
from enroot_lifecycle.job.release import everywhere
from enroot_lifecycle.stack import reference
from enroot_lifecycle.text import is_number


@click.command()
@click.argument("image")
@in_job.label_option
@click.option("--job", callback=slurm.job_id, metavar="ID", help="The job, if it is not $SLURM_JOB_ID.")
@click.option("--name-id", type=click.IntRange(min=1), hidden=True)
@common.cluster_option
def ensure(image: str, label: str | None, job: int | None, name_id: int | None, cluster: str) -> None:
    """Make sure that this node has a container of IMAGE for the job, and print its name."""
    job = job or current_job()
    common.say(containers.ensure(in_job.user_context(cluster), image, label, job, name_id))


@click.command()
@click.option("--local", is_flag=True, help="Only on this node, as when run by a step or with --job.")
@click.option(
    "--job", "jobs", callback=slurm.job_ids_of, multiple=True, metavar="ID", help="Another job of yours."
)
@common.cluster_option
def release(local: bool, jobs: tuple[int, ...], cluster: str) -> None:
    """Remove the containers that `ensure` made for the job, on all its nodes."""
    if not (local or jobs or placement.in_a_step()):
        return everywhere(lambda: in_job.user_context(cluster), in_job.cluster_args(cluster))
    context, jobs = in_job.user_context(cluster), jobs or (current_job(),)
    removed, kept = containers.release(context, list(jobs))
    # Elsewhere the epilog does this.
    for job in () if context.managed else jobs:
        context.cache.end_job(job)
    for name in removed:
        in_job.tell(f"removed {name}")
    for name, reason in kept.items():
        in_job.tell(f"kept {name}: {reason}")
    reply.send(result={"kept": kept})
    sys.exit(1 if kept else 0)


@click.command()
@click.argument("image")
@click.option(
    "-o", "--output", metavar="FILE", help="Also write the image to FILE, unless that holds it already."
)
@click.option("--refresh", is_flag=True, help="Take only what the registry has now, and no earlier import.")
@click.option("--shared", is_flag=True, help="Into the site's cache. For root and images.shared_owner.")
@click.option(
    "--group", metavar="GROUP", help="With --shared: a private image, for this group alone to read."
)
@common.cluster_option
def pull(
    image: str, output: str | None, refresh: bool, shared: bool, group: str | None, cluster: str
) -> None:
    """Fetch IMAGE from its registry into your image cache, and print the file's path."""
    if reference.is_file(image):
        raise BadInput(f"{image} is a file, which needs no fetching", "name an image in a registry")
    if group is not None and not shared:
        raise BadInput("--group is for the site's cache", "add --shared")
    if output is not None and shared:
        raise BadInput("--output and --shared do not go together", "run `pull` once with each")
    context = in_job.user_context(cluster)
    if output is not None:
        cached_file = partial(context.image_file, image, job=None, refresh=refresh)
        if not output_file.pull(image, output, context.registry, cached_file, refresh):
            in_job.tell(f"{reference.parse(image)}: the file holds it already")
        common.say(os.path.join(os.getcwd(), output.removeprefix("./")))
        return
    if shared:
        common.say(context.share(image, None if group is None else _gid(group)))
        return
    with context.image_file(image, job=None, refresh=refresh) as path:
        common.say(path)


def _gid(group: str) -> int:
    try:
        return int(group) if is_number(group) else grp.getgrnam(group).gr_gid
    except KeyError:
        raise BadInput(
            f"cannot look up the group {group!r}", "give a name that `getent group` knows"
        ) from None
