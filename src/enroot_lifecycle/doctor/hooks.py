"""Checks of our hooks, and of the site's beside them."""

import re
from collections.abc import Iterator
from importlib.metadata import version

from enroot_lifecycle.config.settings import CLUSTER_FILE, DISABLED_FILE
from enroot_lifecycle.doctor.facts import Facts, Findings, Skipped
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.setup import placement, tree, versions
from enroot_lifecycle.site import guard, rooted, site_hooks
from enroot_lifecycle.site.site_hooks import HOOKS, OUR_NAME, Hook

IMPORT_SECONDS = 10
BAD_START = re.compile(rb"\xef\xbb\xbf|#!.*\r\n")


def _ours(facts: Facts) -> Iterator[tuple[Hook, str]]:
    for hook in HOOKS:
        for path in site_hooks.scripts_named(facts.hooks_conf, hook, facts.root):
            if site_hooks.is_ours(path) and rooted.exists(facts.root, path):
                yield hook, path


def cluster_file(facts: Facts) -> Findings:
    if not facts.cluster_path:
        yield finding("cluster-file-missing", CLUSTER_FILE, "there is no cluster file")
    if rooted.glob(facts.root, DISABLED_FILE):
        yield finding("disabled", DISABLED_FILE, "enroot-lifecycle is disabled on this node")


def hooks_wired(facts: Facts) -> Findings:
    conf, called = facts.site.slurm, {hook for hook, _ in _ours(facts)}
    for hook in HOOKS:
        if hook in called:
            continue
        if setting := conf.get(hook):
            value = setting.options.get("relative", setting.value)
            yield finding("hook-not-wired", setting, f"{setting.key}={value} does not lead to {OUR_NAME}")
        else:
            yield finding("hook-not-wired", conf.path, f"there is no {hook.title()}= line")


def hooks_sourced(facts: Facts) -> Findings:
    for hook in HOOKS:
        for route in placement.routes(facts.hooks_conf, hook, facts.root):
            for path in rooted.glob(facts.root, route.pattern) if route.sourced else ():
                if placement.is_our_script(path):
                    yield finding("hook-sourced", path, f"{route.place} sources it")


def hooks_runnable(facts: Facts) -> Findings:
    root = facts.root
    settings = [setting for hook in HOOKS for setting in facts.hooks_conf.all(hook) if setting.value]
    for setting in settings:
        if not rooted.glob(root, setting.value):
            yield finding("hook-unrunnable", setting, f"{setting.value} matches no file")
    # A runner passes over what is not executable, but Slurm fails on it.
    named = {path: setting for setting in settings for path in rooted.glob(root, setting.value)}
    for path in dict.fromkeys([*named, *(path for _, path in _ours(facts))]):
        if not rooted.is_executable(root, path):
            by = f", and {named[path].place} names it" if path in named else ""
            yield finding("hook-unrunnable", path, f"is not an executable file{by}")
        elif BAD_START.match(rooted.peek(root, path)):
            message = "its #! line has a byte-order mark, or ends in CRLF"
            yield finding("hook-unrunnable", path, message, line=1)


def hooks_current(facts: Facts) -> Findings:
    def compared(text: str) -> str:
        # Unless the cluster file names one, any interpreter that has the package will do.
        return text if facts.settings.hooks.python else re.sub(r"(?m)^(python|packages)=.*", "", text)

    rendered = {path: content.data.decode() for path, content in tree.render(facts.cluster).items()}
    for hook, path in _ours(facts) if facts.cluster_path else ():
        found = compared(rooted.read_text(facts.root, path)).split("\n")
        wanted = compared(rendered[placement.usual_path(hook)]).split("\n")
        if found != wanted:
            line = next((n for n, (a, b) in enumerate(zip(found, wanted, strict=False), 1) if a != b), None)
            yield finding(
                "hook-out-of-date", path, f"is not what {facts.cluster_path} renders now", line=line
            )


def hooks_interpreter(facts: Facts) -> Findings:
    for _, path in _ours(facts):
        python = versions.variable(rooted.read_text(facts.root, path), "python")
        if python and not rooted.is_executable(facts.root, python[0]):
            yield finding("hook-interpreter", path, f"this node lacks {python[0]}", line=python[1])


def hooks_package(facts: Facts) -> Findings:
    facts.live()
    for _, path in _ours(facts):
        text = rooted.read_text(facts.root, path)
        python, packages = versions.variable(text, "python"), versions.variable(text, "packages")
        if python and packages and rooted.is_executable(facts.root, python[0]):
            code = "import sys; sys.path += filter(None, sys.argv[1:]); import enroot_lifecycle.hooks.prolog"
            try:
                programs.run([python[0], "-I", "-c", code, packages[0]], Deadline(IMPORT_SECONDS))
            except Failure as error:
                yield finding("hook-interpreter", path, error.message, line=python[1])
            except PermissionError:
                raise Skipped(f"only root may run {python[0]}") from None
            if (theirs := versions.of_hook(text)) not in (None, ours := version("enroot-lifecycle")):
                yield finding(
                    "hook-out-of-date", path, f"it runs {theirs}, and this is {ours}", line=python[1]
                )


def other_hooks(facts: Facts) -> Findings:
    for conflict in site_hooks.conflicts(facts.hooks_conf, facts.root, facts.settings):
        if conflict.hidden and rooted.read_bytes(facts.root, conflict.path) == guard.text(
            guard.retired_as(facts.root, conflict.path), conflict.hidden
        ):
            continue
        problem = "hook-wipes-paths" if conflict.removes else "hook-duplicate"
        movable = placement.movable(conflict, facts.hooks_conf, facts.root)
        fix = "run `enroot-lifecycle install --replace`" if movable or conflict.hidden else ""
        yield finding(problem, conflict.path, f"this {conflict.hook} {conflict.reason}", fix, conflict.line)
