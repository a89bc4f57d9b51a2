"""Slurm's time limits, beside the time that our hooks may take."""

from collections.abc import Iterator

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.hooks.epilog import RENAME_SECONDS
from enroot_lifecycle.setup.tree import GRACE_SECONDS
from enroot_lifecycle.site import slurm_conf
from enroot_lifecycle.site.site_hooks import HOOKS, Hook
from enroot_lifecycle.site.slurm_conf import Setting, SlurmConf

LONGEST_TIMEOUT = 65533


def short_limits(conf: SlurmConf, settings: Settings) -> Iterator[tuple[Hook, Setting, int]]:
    """Each hook that Slurm would kill before it ends by itself, with that limit and its own."""
    ours = {"prolog": settings.precreate.timeout, "epilog": RENAME_SECONDS + settings.cleanup.epilog_timeout}
    for hook in HOOKS:
        limit, longest = conf.hook_timeout(hook), ours[hook] + GRACE_SECONDS
        if limit and (slurm_conf.seconds(limit) or 0) <= longest:
            yield hook, limit, longest


def srun_gives_up(conf: SlurmConf, settings: Settings) -> tuple[str, str] | None:
    """Why srun may give up on a job whose prolog is still at work, and the fix."""
    wait, longest = conf.srun_wait(), settings.precreate.timeout + GRACE_SECONDS
    if not (settings.precreate.cold and wait and wait < longest):
        return None
    return (
        f"before Slurm 23.02, srun waits {wait}s for the prolog, which may take {longest}s",
        f"lower precreate.timeout, or bring SuspendTimeout and ResumeTimeout to {-(-longest // 5)}s together",
    )


def conf_lines(conf: SlurmConf, settings: Settings) -> list[str]:
    shortest_first = sorted(short_limits(conf, settings), key=lambda each: each[2])
    limits = {limit.key: longest for _, limit, longest in shortest_first}
    lines = [f"{key}={min(longest + 50, LONGEST_TIMEOUT)}" for key, longest in limits.items()]
    if not settings.precreate.cold:
        return lines
    # Without these, a job's first step fails while another node's prolog is still unpacking.
    longest = settings.precreate.timeout + GRACE_SECONDS
    flags, timeout = conf.get("PrologFlags"), conf.get("BatchStartTimeout")
    if lacking := [flag for flag in ("Alloc", "DeferBatch") if flag.lower() not in conf.prolog_flags()]:
        lines.append("PrologFlags=" + ",".join([*([flags.value] if flags and flags.value else []), *lacking]))
    if not timeout or (slurm_conf.seconds(timeout) or longest + 1) <= longest:
        lines.append(f"BatchStartTimeout={min(longest + 50, LONGEST_TIMEOUT)}")
    return lines
