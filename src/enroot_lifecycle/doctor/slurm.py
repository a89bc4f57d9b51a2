"""Checks of slurm.conf and the files beside it."""

import os
import posixpath

from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.config.template import fixed_part, in_home, is_within
from enroot_lifecycle.doctor.facts import Facts, Findings
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.linux import programs
from enroot_lifecycle.setup import timeouts
from enroot_lifecycle.site import enroot_conf, job_namespace, rooted, slurm_conf
from enroot_lifecycle.site.software import find_bin_dir
from enroot_lifecycle.stack import slurmd


def prolog_flags(facts: Facts) -> Findings:
    conf, place = facts.site.slurm, facts.slurm_place("PrologFlags")
    if missing := timeouts.missing_prolog_flags(conf, facts.settings):
        yield finding("prolog-flags", place, f"PrologFlags lacks {' and '.join(missing)}")
    if facts.settings.precreate.cold and "serial" in conf.prolog_flags():
        yield finding("prolog-serial", place, "PrologFlags has Serial, and the prolog may unpack images")


def batch_start_timeout(facts: Facts) -> Findings:
    if (limit := timeouts.short_batch_start(facts.site.slurm, facts.settings)) is not None:
        longest = timeouts.longest_run("prolog", facts.settings)
        message = f"BatchStartTimeout is {limit}s, and the prolog may take {longest}s"
        yield finding("batch-start-timeout", facts.slurm_place("BatchStartTimeout"), message)


def hook_timeouts(facts: Facts) -> Findings:
    for hook, limit, longest in timeouts.short_limits(facts.site.slurm, facts.settings):
        message = f"{limit.key} is {limit.value}s, and the {hook} may take {longest}s"
        yield finding("hook-timeout", limit, message)


def srun_patience(facts: Facts) -> Findings:
    if found := timeouts.srun_gives_up(facts.site.slurm, facts.settings):
        yield finding("srun-gives-up", facts.slurm_place("ResumeTimeout"), *found)


def slurm_found(facts: Facts) -> Findings:
    """The sweeper goes by the cluster file alone."""
    ours, conf = facts.settings.slurm, facts.site.slurm
    if not facts.cluster_path:
        return
    if (found := find_bin_dir(facts.root, conf, ours.bin_dir)) != ours.bin_dir:
        fix = f'set slurm.bin_dir = "{found}", and install again' if found else ""
        yield finding("slurm-not-found", facts.cluster_path, f"{ours.bin_dir} has no squeue", fix)
    if conf.path != ours.conf and conf.path not in slurm_conf.USUAL_PLACES:
        fix = f'set slurm.conf = "{conf.path}", and install again'
        yield finding("slurm-not-found", facts.cluster_path, f"slurmd reads {conf.path}", fix)


def job_container(facts: Facts) -> Findings:
    conf, paths = facts.site.slurm, facts.settings.paths
    if not (namespace := job_namespace.read(conf, facts.root)):
        return
    plugin, ours = namespace.plugin, {name: facts.enroot_path(name) for name in ("runtime", "cache", "data")}
    for name, path in {**ours, "state": paths.state, "store": paths.store or ""}.items():
        if above := [directory for directory in namespace.hidden if is_within(path, directory)]:
            message = f"{plugin.value} hides {above[0]}, which holds the {name} path {spell(path)}"
            yield finding("paths-hidden", plugin, message)
    overlays = facts.settings.precreate.strategy != "extract"
    if "runinjob" in conf.prolog_flags() and not namespace.shared and overlays:
        message = f"with RunInJob, a job's namespace is older than our mounts in {facts.store}"
        fix = f'{namespace.sharing}, or precreate.strategy = "extract"'
        yield finding("mounts-hidden", facts.slurm_place("PrologFlags"), message, fix)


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
                yield finding("paths-hidden", entry, message, fix)
                break
        searched = slurmd.search_paths() or [programs.PATH]
        if facts.settings.enroot.wrapper and not all(
            enroot_conf.finds_wrapper(facts.root / top.lstrip("/"), path) for path in searched
        ):
            fix = f"put the package in {top} too, and the wrapper where slurmd's PATH finds it there"
            yield finding("wrapper-not-found", entry, f"steps run in {top}, which lacks the wrapper", fix)


def gres_cores(facts: Facts) -> Findings:
    for setting in slurm_conf.read_beside(facts.site.slurm, "gres.conf", facts.root):
        if setting.pairs.get("name", "").lower() == "gpu" and "cores" in setting.pairs:
            yield finding("gres-cores", setting, "GPUs are tied to cores by Cores=")
            return


def slurm_version(facts: Facts) -> Findings:
    if not (release := facts.site.slurm.release):
        return
    found = f"and this is {release[0]}.{release[1]:02}"
    if release < (22, 5) and facts.settings.precreate.cold:
        message = f"PrologFlags=DeferBatch needs Slurm 22.05, {found}"
        yield finding("version-too-old", facts.slurm_place("PrologFlags"), message)
    for key in ("Prolog", "Epilog") if release < (24, 5) else ():
        for lost in facts.site.slurm.all(key)[:-1]:
            message = f"only the last {key}= line holds: several need Slurm 24.05, {found}"
            yield finding("version-too-old", lost, message)
