import json
import shlex
import signal
import sys
from dataclasses import asdict

import click

from enroot_lifecycle.cli import common, in_job
from enroot_lifecycle.cli.slurm import with_own_job_id
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.job import stage as staging
from enroot_lifecycle.job import stage_nodes
from enroot_lifecycle.job import stage_task as tasks
from enroot_lifecycle.stack import reference
from enroot_lifecycle.text import redact


# click would find -h inside a word such as -whost1.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("image")
@click.argument(
    "srun_options", nargs=-1, type=click.UNPROCESSED, callback=with_own_job_id, metavar="[SRUN OPTIONS]"
)
@common.json_option
@common.cluster_option
def stage(image: str, srun_options: tuple[str, ...], as_json: bool, cluster: str) -> None:
    """Make IMAGE ready on some nodes (-w), a partition (-p) or your allocation, ahead of a job."""
    if image.startswith("-"):
        raise BadInput(f"{redact(image)} is not an image", "give the image first, and then srun's options")
    image = reference.absolute(image)
    local, choice = staging.inspect(image), stage_nodes.choose(srun_options)
    if reference.is_file(image) and not local:
        in_job.tell(f"warning: this host has no {image}, so each node must have its own")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    pyxis = None if reference.is_file(image) else in_job.site_pyxis("use_squashfuse=0")
    # Pyxis mounts what an importer gives it, but not what it imports itself.
    layers = not (pyxis and pyxis.uses_squashfuse and pyxis.entry.options.get("importer"))
    results = staging.stage(image, local, choice, in_job.cluster_args(cluster), in_job.Progress(), layers)
    groups = [(stage_nodes.fold(nodes), len(nodes), result) for nodes, result in staging.grouped(results)]
    if as_json:
        rows = [{"nodes": nodes, "count": count, **asdict(result)} for nodes, count, result in groups]
        common.print_json(image=redact(image), groups=rows)
    else:
        for hint in dict.fromkeys(result.hint for _, _, result in groups if result.hint):
            common.say(f"hint: {hint}", err=True)
        for nodes, _, result in groups:
            name = f"; use --container-image={shlex.quote(result.image)}" if result.image else ""
            common.say(f"{nodes}: {result.state}: {result.reason}{name}")
    sys.exit(0 if staging.succeeded(results) else 1)


@click.command("stage_task", hidden=True)
@click.argument(
    "action", type=click.Choice(["survey", "fetch", "lacks", "download", "send", "receive", "unpack"])
)
@click.argument("order")
@common.cluster_option
def stage_task(action: str, order: str, cluster: str) -> None:
    """One node's part of `stage`."""
    tasks.run(action, json.loads(order), lambda: in_job.user_context(cluster))
