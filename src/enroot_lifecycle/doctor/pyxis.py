"""Checks of Pyxis and its line in plugstack.conf."""

import posixpath

from enroot_lifecycle.config.settings import IMPORTER
from enroot_lifecycle.config.template import is_within
from enroot_lifecycle.doctor.facts import Facts, Findings, Skipped
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.site import plugstack, rooted
from enroot_lifecycle.site.enroot_conf import PATH_KEYS


def plugstack_lines(facts: Facts) -> Findings:
    stack = facts.site.plugstack
    for entry, why in stack.faults:
        yield finding("plugstack-line", entry, why)
    if not (stack.pyxis or stack.spoiled):
        yield finding("pyxis-missing", stack.path, "no line loads Pyxis")
    elif stack.pyxis and not stack.pyxis.plugin:
        yield finding("pyxis-missing", stack.pyxis.entry, f"this node lacks {stack.pyxis.entry.value}")


def pyxis_settings(facts: Facts) -> Findings:
    if not (pyxis := facts.pyxis):
        return
    ours, place = facts.settings.pyxis, pyxis.entry
    if pyxis.scope != ours.container_scope:
        message = f"container_scope is {pyxis.scope}, but {ours.container_scope} in the cluster file"
        yield finding("scope-differs", place, message)
    if posixpath.normpath(pyxis.runtime_path) != ours.runtime_path:
        message = f"runtime_path is {pyxis.runtime_path}, but {ours.runtime_path} in the cluster file"
        yield finding("pyxis-setting-differs", place, message)
    importer = pyxis.entry.options.get("importer")
    is_ours = rooted.same_file(facts.root, importer or "", IMPORTER)
    if facts.cluster_path and ours.importer and not is_ours and not pyxis.refuses_importer:
        yield finding(
            "pyxis-setting-differs", place, f"pyxis.importer is true, but importer={IMPORTER} is not here"
        )
    if importer and not rooted.is_executable(facts.root, importer):
        yield finding("plugstack-line", place, f"this node lacks the importer {importer}")
    if pyxis.entry.options.get("execute_entrypoint") in plugstack.YES:
        yield finding("entrypoint", place, "execute_entrypoint is on")


def job_scope(facts: Facts) -> Findings:
    pyxis, conf = facts.pyxis, facts.site.enroot_conf
    if not pyxis or pyxis.scope != "job":
        return
    for name in ("runtime", "cache", "data"):
        if PATH_KEYS[name] in conf.settings and facts.enroot_path(name).startswith("{home}"):
            message = f"{PATH_KEYS[name]} needs HOME, which Pyxis's epilog lacks under container_scope=job"
            yield finding("job-scope-drains", facts.enroot_place(name), message)
    runtime = conf.settings.get(PATH_KEYS["runtime"])
    if not runtime or "XDG_RUNTIME_DIR" in runtime.value or is_within(runtime.value, "/run/user"):
        message = "Pyxis's epilog may find no runtime directory under container_scope=job"
        yield finding("job-scope-drains", facts.enroot_place("runtime"), message)


def other_plugins(facts: Facts) -> Findings:
    stack = facts.site.plugstack
    if not stack.pyxis or stack.pyxis.entry.options.get("sbatch_support") in plugstack.NO:
        return
    for entry in stack.others:
        if plugstack.has_job_prolog(entry, facts.site.slurm, facts.root):
            message = f"{entry.value} has a job prolog, so Slurm hides Pyxis's options from ours"
            yield finding("spank-prolog", entry, message)


def pyxis_version(facts: Facts) -> Findings:
    if not (pyxis := facts.pyxis) or not pyxis.plugin:
        return
    if not pyxis.version:
        raise Skipped(f"{pyxis.plugin} does not tell its version")
    features = {"NAME:no_exec": 14, **({"pyxis.importer": 21} if facts.settings.pyxis.importer else {})}
    for feature, minor in features.items():
        if pyxis.version < (0, minor):
            message = f"{feature} needs Pyxis 0.{minor}, and this is {'.'.join(map(str, pyxis.version))}"
            yield finding("version-too-old", pyxis.entry, message)
