"""Checks of slurm.conf and the files beside it."""

import os
import posixpath

from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.config.template import fixed_part, in_home, is_within
from enroot_lifecycle.doctor import problems
from enroot_lifecycle.doctor.subject import Findings, Subject
from enroot_lifecycle.linux import programs
from enroot_lifecycle.setup.tree import GRACE_SECONDS
from enroot_lifecycle.setup.wiring import LONGEST_TIMEOUT, impatience, short_limits
from enroot_lifecycle.site import enroot_conf, job_namespace, rooted, slurm_conf
from enroot_lifecycle.site.software import find_bin_dir
from enroot_lifecycle.stack import slurmd

DEFAULT_BATCH_START_TIMEOUT = 10


def _place(subject: Subject, key: str) -> tuple[str, int | None]:
    setting = subject.site.slurm.get(key)
    return (setting.file, setting.line) if setting else (subject.site.slurm.path, None)


def _beside(subject: Subject, name: str) -> list[slurm_conf.Setting]:
    path = subject.site.slurm.beside(name)
    found = rooted.exists(subject.root, path)
    return slurm_conf.read(path, subject.root).settings if found else []


def _pairs(setting: slurm_conf.Setting) -> dict[str, str]:
    return {setting.key.lower(): setting.value, **setting.options}


def prolog_flags(subject: Subject) -> Findings:
    if not subject.settings.precreate.cold:
        return
    flags, place = subject.site.slurm.prolog_flags(), _place(subject, "PrologFlags")
    if lacking := [flag for flag in ("Alloc", "DeferBatch") if flag.lower() not in flags]:
        yield problems.PROLOG_FLAGS.at(*place, f"PrologFlags lacks {' and '.join(lacking)}")
    if "serial" in flags:
        yield problems.PROLOG_SERIAL.at(*place, "PrologFlags has Serial, and the prolog may unpack images")


def batch_start_timeout(subject: Subject) -> Findings:
    setting, precreate = subject.site.slurm.get("BatchStartTimeout"), subject.settings.precreate
    limit = slurm_conf.seconds(setting) if setting else DEFAULT_BATCH_START_TIMEOUT
    longest = precreate.timeout + GRACE_SECONDS
    if precreate.cold and limit is not None and limit <= min(longest, LONGEST_TIMEOUT - 1):
        message = f"BatchStartTimeout is {limit}s, and the prolog may take {longest}s"
        yield problems.BATCH_START_TIMEOUT.at(*_place(subject, "BatchStartTimeout"), message)


def hook_timeouts(subject: Subject) -> Findings:
    for hook, limit, longest in short_limits(subject.site.slurm, subject.settings):
        message = f"{limit.key} is {limit.value}s, and the {hook} may take {longest}s"
        yield problems.HOOK_TIMEOUT.at(limit.file, limit.line, message)


def srun_patience(subject: Subject) -> Findings:
    if found := impatience(subject.site.slurm, subject.settings):
        yield problems.SRUN_GIVES_UP.at(*_place(subject, "ResumeTimeout"), *found)


def slurm_found(subject: Subject) -> Findings:
    """The sweeper goes by the cluster file alone."""
    ours, conf = subject.settings.slurm, subject.site.slurm
    if not subject.cluster_path:
        return
    if (found := find_bin_dir(subject.root, conf, ours.bin_dir)) != ours.bin_dir:
        fix = f'set slurm.bin_dir = "{found}", and install again' if found else ""
        yield problems.SLURM_NOT_FOUND.at(subject.cluster_path, None, f"{ours.bin_dir} has no squeue", fix)
    if conf.path != ours.conf and conf.path not in slurm_conf.USUAL_PLACES:
        fix = f'set slurm.conf = "{conf.path}", and install again'
        yield problems.SLURM_NOT_FOUND.at(subject.cluster_path, None, f"slurmd reads {conf.path}", fix)


def job_container(subject: Subject) -> Findings:
    conf, paths = subject.site.slurm, subject.settings.paths
    if not (namespace := job_namespace.read(conf, subject.root)):
        return
    plugin, ours = (
        namespace.plugin,
        {name: subject.enroot_path(name) for name in ("runtime", "cache", "data")},
    )
    for name, path in {**ours, "state": paths.state, "store": paths.store or ""}.items():
        if above := [directory for directory in namespace.hidden if is_within(path, directory)]:
            message = f"{plugin.value} hides {above[0]}, which holds the {name} path {spell(path)}"
            yield problems.PATHS_HIDDEN.at(plugin.file, plugin.line, message)
    overlays = subject.settings.precreate.strategy != "extract"
    if "runinjob" in conf.prolog_flags() and not namespace.shared and overlays:
        message = f"with RunInJob, a job's namespace is older than our mounts in {subject.store}"
        fix = f'{namespace.sharing}, or precreate.strategy = "extract"'
        yield problems.MOUNTS_HIDDEN.at(*_place(subject, "PrologFlags"), message, fix)


def jail(subject: Subject) -> Findings:
    """soperator's plugin gives each step another root, where our paths must lead to the same files."""
    for entry in subject.site.plugstack.others:
        if posixpath.basename(entry.value) != "chroot.so" or not (top := next(iter(entry.options), None)):
            continue
        subject.live()
        data = subject.enroot_path("data")
        paths = [] if in_home(data) else [fixed_part(data), subject.store]
        for path in paths:
            inside = rooted.under(subject.root / top.lstrip("/"), path)
            if os.path.exists(path) and not (inside.exists() and inside.samefile(path)):
                message = f"steps run in {top}, where {path} is not the directory that the hooks see"
                fix = f"bind one directory to both {path} and {top}{path}, with shared propagation"
                yield problems.PATHS_HIDDEN.at(entry.file, entry.line, message, fix)
                break
        searched = slurmd.search_paths() or [programs.PATH]
        if subject.settings.enroot.wrapper and not all(
            enroot_conf.finds_wrapper(subject.root / top.lstrip("/"), path) for path in searched
        ):
            fix = f"put the package in {top} too, and the wrapper where slurmd's PATH finds it there"
            yield problems.WRAPPER_NOT_FOUND.at(
                entry.file, entry.line, f"steps run in {top}, which lacks the wrapper", fix
            )


def gres_cores(subject: Subject) -> Findings:
    for setting in _beside(subject, "gres.conf"):
        if (pairs := _pairs(setting)).get("name", "").lower() == "gpu" and "cores" in pairs:
            yield problems.GRES_CORES.at(setting.file, setting.line, "GPUs are tied to cores by Cores=")
            return


def slurm_version(subject: Subject) -> Findings:
    if not (release := subject.site.slurm.release):
        return
    found = f"and this is {release[0]}.{release[1]:02}"
    if release < (22, 5) and subject.settings.precreate.cold:
        message = f"PrologFlags=DeferBatch needs Slurm 22.05, {found}"
        yield problems.VERSION_TOO_OLD.at(*_place(subject, "PrologFlags"), message)
    for key in ("Prolog", "Epilog") if release < (24, 5) else ():
        for lost in subject.site.slurm.all(key)[:-1]:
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
