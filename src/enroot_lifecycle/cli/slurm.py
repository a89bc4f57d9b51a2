"""What commands ask Slurm about their arguments, and about this host."""

import os
from collections.abc import Sequence
from contextlib import suppress

import click

from enroot_lifecycle.cli.common import load_settings
from enroot_lifecycle.config.settings import CLUSTER_FILE, Settings
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.job import reply
from enroot_lifecycle.stack import job_ids
from enroot_lifecycle.stack.slurm_tools import SlurmTools
from enroot_lifecycle.stack.srun import split_options


def settings_if_any(cluster: str) -> Settings:
    """A login node needs no cluster file."""
    return Settings() if cluster == CLUSTER_FILE and not os.path.lexists(cluster) else load_settings(cluster)


def slurm_of(settings: Settings) -> SlurmTools:
    return SlurmTools(settings.slurm.bin_dir, settings.slurm.conf, os.environ)


def is_login_node(settings: Settings) -> bool:
    """Where a prolog has run, Slurm is not asked."""
    if "SLURMD_NODENAME" in os.environ or os.path.exists(f"{settings.paths.state}/node.json"):
        return False
    with suppress(OSError, Failure):
        return not slurm_of(settings).is_a_node()
    return False


def reports_directory(cluster: str, wanted: bool | None) -> str | None:
    """paths.reports, if --reports asks for it, or else on a login node."""
    if wanted is False or reply.sent_by():
        return None
    if wanted:
        if not (directory := load_settings(cluster).paths.reports):
            raise BadInput(f"{cluster} does not set paths.reports", "`init --shared DIR` sets it")
        return directory
    # With --nodes, the file need be only on those.
    with suppress(BadInput):
        if (settings := settings_if_any(cluster)).paths.reports and is_login_node(settings):
            return settings.paths.reports
    return None


def job_id(context: click.Context, _: click.Parameter, text: str | None) -> int | None:
    """The callback of an option that names a job."""
    if text is None or context.resilient_parsing:
        return None
    shown = job_ids.parse(text)
    if shown.task is None and not shown.component:
        return shown.number
    return slurm_of(settings_if_any(context.params["cluster"])).own_id(shown)


def job_ids_of(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> list[int | None]:
    return [job_id(context, option, text) for text in texts]


def with_own_job_id(context: click.Context, option: click.Parameter, words: Sequence[str]) -> Sequence[str]:
    """The callback of srun's options. srun's --jobid takes no task of an array, component or step."""
    if context.resilient_parsing:
        return words
    if ":" in words:
        at = words.index(":")
        before, after = (with_own_job_id(context, option, part) for part in (words[:at], words[at + 1 :]))
        return [*before, ":", *after]
    options = split_options(words)
    if (text := options.placement.get("jobid")) is None or text == str((shown := job_ids.parse(text)).number):
        return words
    if shown.component is None:
        options.placement["jobid"] = str(job_id(context, option, text))
    else:
        options.placement.update({"jobid": str(shown.number), "het-group": str(shown.component)})
    return [*options.others, *options.placement_args]
