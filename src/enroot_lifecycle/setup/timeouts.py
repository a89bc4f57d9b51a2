"""Slurm's time limits, beside the time that our hooks may take."""

from collections.abc import Iterator

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.hooks.epilog import RENAME_SECONDS
from enroot_lifecycle.site import slurm_conf
from enroot_lifecycle.site.includes import Setting
from enroot_lifecycle.site.site_hooks import HOOKS, Hook
from enroot_lifecycle.site.slurm_conf import SlurmConf

# How long after its own deadline a hook is killed from outside.
GRACE_SECONDS = 10
LONGEST_TIMEOUT = 65533
DEFAULT_BATCH_START_TIMEOUT = 10


def longest_run(hook: Hook, settings: Settings) -> int:
    if hook == "prolog":
        return settings.precreate.timeout + GRACE_SECONDS
    return RENAME_SECONDS + settings.cleanup.epilog_timeout + GRACE_SECONDS


def short_limits(conf: SlurmConf, settings: Settings) -> Iterator[tuple[Hook, Setting, int]]:
    """Each hook that Slurm would kill before it ends by itself, with that limit and its own."""
    for hook in HOOKS:
        limit, longest = conf.hook_timeout(hook), longest_run(hook, settings)
        if limit and (slurm_conf.seconds(limit) or 0) <= longest:
            yield hook, limit, longest


def srun_gives_up(conf: SlurmConf, settings: Settings) -> tuple[str, str] | None:
    """Why srun may give up on a job whose prolog is still at work, and the fix."""
    wait, longest = conf.srun_wait(), longest_run("prolog", settings)
    if not (settings.precreate.cold and wait and wait < longest):
        return None
    return (
        f"before Slurm 23.02, srun waits {wait}s for the prolog, which may take {longest}s",
        f"lower precreate.timeout, or bring SuspendTimeout and ResumeTimeout to {-(-longest // 5)}s together",
    )


def missing_prolog_flags(conf: SlurmConf, settings: Settings) -> list[str]:
    """Without these, a job's first step fails while another node's prolog is still unpacking."""
    needed = ("Alloc", "DeferBatch") if settings.precreate.cold else ()
    return [flag for flag in needed if flag.lower() not in conf.prolog_flags()]


def short_batch_start(conf: SlurmConf, settings: Settings) -> int | None:
    """BatchStartTimeout, if it may pass while the prolog unpacks."""
    setting = conf.get("BatchStartTimeout")
    limit = slurm_conf.seconds(setting) if setting else DEFAULT_BATCH_START_TIMEOUT
    longest = min(longest_run("prolog", settings), LONGEST_TIMEOUT - 1)
    return limit if settings.precreate.cold and limit is not None and limit <= longest else None


def conf_lines(conf: SlurmConf, settings: Settings) -> list[str]:
    shortest_first = sorted(short_limits(conf, settings), key=lambda each: each[2])
    limits = {limit.key: longest for _, limit, longest in shortest_first}
    lines = [f"{key}={min(longest + 50, LONGEST_TIMEOUT)}" for key, longest in limits.items()]
    if missing := missing_prolog_flags(conf, settings):
        flags = conf.get("PrologFlags")
        lines.append("PrologFlags=" + ",".join(filter(None, [flags.value if flags else "", *missing])))
    if short_batch_start(conf, settings) is not None:
        lines.append(f"BatchStartTimeout={min(longest_run('prolog', settings) + 50, LONGEST_TIMEOUT)}")
    return lines
