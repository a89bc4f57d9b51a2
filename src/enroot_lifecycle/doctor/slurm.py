"""Checks of slurm.conf and the files beside it."""

import os
import posixpath

from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.config.template import fixed_part, in_home, is_within
from enroot_lifecycle.doctor import problems
from enroot_lifecycle.doctor.facts import Facts, Findings
from enroot_lifecycle.linux import programs
from enroot_lifecycle.setup.timeouts import LONGEST_TIMEOUT, short_limits, srun_gives_up
from enroot_lifecycle.setup.tree import GRACE_SECONDS
from enroot_lifecycle.site import enroot_conf, job_namespace, rooted, slurm_conf
from enroot_lifecycle.site.software import find_bin_dir
from enroot_lifecycle.stack import slurmd

DEFAULT_BATCH_START_TIMEOUT = 10


def _place(facts: Facts, key: str) -> tuple[str, int | None]:
    setting = facts.site.slurm.get(key)
    return (setting.file, setting.line) if setting else (facts.site.slurm.path, None)


def _beside(facts: Facts, name: str) -> list[slurm_conf.Setting]:
    path = facts.site.slurm.beside(name)
    found = rooted.exists(facts.root, path)
    return slurm_conf.read(path, facts.root).settings if found else []


def _pairs(setting: slurm_conf.Setting) -> dict[str, str]:
    return {setting.key.lower(): setting.value, **setting.options}


def prolog_flags(facts: Facts) -> Findings:
    if not facts.settings.precreate.cold:
        return
    flags, place = facts.site.slurm.prolog_flags(), _place(facts, "PrologFlags")
    if lacking := [flag for flag in ("Alloc", "DeferBatch") if flag.lower() not in flags]:
        yield problems.PROLOG_FLAGS.at(*place, f"PrologFlags lacks {' and '.join(lacking)}")
    if "serial" in flags:
        yield problems.PROLOG_SERIAL.at(*place, "PrologFlags has Serial, and the prolog may unpack images")


def batch_start_timeout(facts: Facts) -> Findings:
    setting, precreate = facts.site.slurm.get("BatchStartTimeout"), facts.settings.precreate
    limit = slurm_conf.seconds(setting) if setting else DEFAULT_BATCH_START_TIMEOUT
    longest = precreate.timeout + GRACE_SECONDS
    if precreate.cold and limit is not None and limit <= min(longest, LONGEST_TIMEOUT - 1):
        message = f"BatchStartTimeout is {limit}s, and the prolog may take {longest}s"
        yield problems.BATCH_START_TIMEOUT.at(*_place(facts, "BatchStartTimeout"), message)


def hook_timeouts(facts: Facts) -> Findings:
    for hook, limit, longest in short_limits(facts.site.slurm, facts.settings):
        message = f"{limit.key} is {limit.value}s, and the {hook} may take {longest}s"
        yield problems.HOOK_TIMEOUT.at(limit.file, limit.line, message)


def srun_patience(facts: Facts) -> Findings:
    if found := srun_gives_up(facts.site.slurm, facts.settings):
        yield problems.SRUN_GIVES_UP.at(*_place(facts, "ResumeTimeout"), *found)


def slurm_found(facts: Facts) -> Findings:
    """The sweeper goes by the cluster file alone."""
    ours, conf = facts.settings.slurm, facts.site.slurm
    if not facts.cluster_path:
        return
    if (found := find_bin_dir(facts.root, conf, ours.bin_dir)) != ours.bin_dir:
        fix = f'set slurm.bin_dir = "{found}", and install again' if found else ""
        yield problems.SLURM_NOT_FOUND.at(facts.cluster_path, None, f"{ours.bin_dir} has no squeue", fix)
    if conf.path != ours.conf and conf.path not in slurm_conf.USUAL_PLACES:
        fix = f'set slurm.conf = "{conf.path}", and install again'
        yield problems.SLURM_NOT_FOUND.at(facts.cluster_path, None, f"slurmd reads {conf.path}", fix)


def job_container(facts: Facts) -> Findings:
    conf, paths = facts.site.slurm, facts.settings.paths
    if not (namespace := job_namespace.read(conf, facts.root)):
        return
    plugin, ours = (
        namespace.plugin,
        {name: facts.enroot_path(name) for name in ("runtime", "cache", "data")},
    )
    for name, path in {**ours, "state": paths.state, "store": paths.store or ""}.items():
        if above := [directory for directory in namespace.hidden if is_within(path, directory)]:
            message = f"{plugin.value} hides {above[0]}, which holds the {name} path {spell(path)}"
            yield problems.PATHS_HIDDEN.at(plugin.file, plugin.line, message)
    overlays = facts.settings.precreate.strategy != "extract"
    if "runinjob" in conf.prolog_flags() and not namespace.shared and overlays:
        message = f"with RunInJob, a job's namespace is older than our mounts in {facts.store}"
        fix = f'{namespace.sharing}, or precreate.strategy = "extract"'
        yield problems.MOUNTS_HIDDEN.at(*_place(facts, "PrologFlags"), message, fix)


def jail(facts: Facts) -> Findings:
    """soperator's plugin gives each step another root, where our paths must lead to the same files."""
    for entry in facts.site.plugstack.others:
        if posixpath.basename(entry.value) != "chroot.so" or not (top := next(iter(entry.options), None)):
            continue
        facts.live()
        data = facts.enroot_path("data")
        paths = [] if in_home(data) else [fixed_part(data), facts.store]
        for path in paths:
            inside = rooted.under(facts.root / top.lstrip("/"), path)
            if os.path.exists(path) and not (inside.exists() and inside.samefile(path)):
                message = f"steps run in {top}, where {path} is not the directory that the hooks see"
                fix = f"bind one directory to both {path} and {top}{path}, with shared propagation"
                yield problems.PATHS_HIDDEN.at(entry.file, entry.line, message, fix)
                break
        searched = slurmd.search_paths() or [programs.PATH]
        if facts.settings.enroot.wrapper and not all(
            enroot_conf.finds_wrapper(facts.root / top.lstrip("/"), path) for path in searched
        ):
            fix = f"put the package in {top} too, and the wrapper where slurmd's PATH finds it there"
            yield problems.WRAPPER_NOT_FOUND.at(
                entry.file, entry.line, f"steps run in {top}, which lacks the wrapper", fix
            )


def gres_cores(facts: Facts) -> Findings:
    for setting in _beside(facts, "gres.conf"):
        if (pairs := _pairs(setting)).get("name", "").lower() == "gpu" and "cores" in pairs:
            yield problems.GRES_CORES.at(setting.file, setting.line, "GPUs are tied to cores by Cores=")
            return


def slurm_version(facts: Facts) -> Findings:
    if not (release := facts.site.slurm.release):
        return
    found = f"and this is {release[0]}.{release[1]:02}"
    if release < (22, 5) and facts.settings.precreate.cold:
        message = f"PrologFlags=DeferBatch needs Slurm 22.05, {found}"
        yield problems.VERSION_TOO_OLD.at(*_place(facts, "PrologFlags"), message)
    for key in ("Prolog", "Epilog") if release < (24, 5) else ():
        for lost in facts.site.slurm.all(key)[:-1]:
            message = f"only the last {key}= line holds: several need Slurm 24.05, {found}"
            yield problems.VERSION_TOO_OLD.at(lost.file, lost.line, message)


CHECKS = (
    prolog_flags,
    batch_start_timeout,
    hook_timeouts,
    srun_patience,
    slurm_found,
    job_container,
    jail,
    gres_cores,
    slurm_version,
)
