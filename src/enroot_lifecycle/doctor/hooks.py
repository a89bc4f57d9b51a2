"""Checks of our hooks, and of the site's beside them."""

import re
import shlex
from collections.abc import Iterator

from enroot_lifecycle.config.settings import CLUSTER_FILE, DISABLED_FILE
from enroot_lifecycle.doctor import problems
from enroot_lifecycle.doctor.subject import Findings, Skipped, Subject
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.setup import tree, wiring
from enroot_lifecycle.site import guard, rooted, site_hooks
from enroot_lifecycle.site.site_hooks import HOOKS, OUR_NAME, Hook

IMPORT_SECONDS = 10


def _ours(subject: Subject) -> Iterator[tuple[Hook, str]]:
    for hook in HOOKS:
        for path in site_hooks.scripts_named(subject.hooks_conf, hook, subject.root):
            if site_hooks.is_ours(path) and rooted.exists(subject.root, path):
                yield hook, path


def _variable(text: str, name: str) -> tuple[str, int] | None:
    """The value and the line of one of the variables at the top of a hook."""
    match = re.search(rf"^{name}=(.*)", text, re.MULTILINE)
    try:
        return ("".join(shlex.split(match[1])), text.count("\n", 0, match.start()) + 1) if match else None
    except ValueError:
        return None


def cluster_file(subject: Subject) -> Findings:
    if not subject.cluster_path:
        yield problems.CLUSTER_FILE_MISSING.at(CLUSTER_FILE, None, "there is no cluster file")
    if rooted.glob(subject.root, DISABLED_FILE):
        yield problems.DISABLED.at(DISABLED_FILE, None, "enroot-lifecycle is disabled on this node")


def hooks_wired(subject: Subject) -> Findings:
    conf, wired = subject.site.slurm, {hook for hook, _ in _ours(subject)}
    for hook in HOOKS:
        if hook in wired:
            continue
        if setting := conf.get(hook):
            message = (
                f"{setting.key}={setting.options.get('relative', setting.value)} does not lead to {OUR_NAME}"
            )
            yield problems.HOOK_NOT_WIRED.at(setting.file, setting.line, message)
        else:
            yield problems.HOOK_NOT_WIRED.at(conf.path, None, f"there is no {hook.title()}= line")


def hooks_sourced(subject: Subject) -> Findings:
    for hook in HOOKS:
        for route in wiring.routes(subject.hooks_conf, hook, subject.root):
            for path in rooted.glob(subject.root, route.pattern) if route.sourced else ():
                if wiring.is_our_script(path):
                    yield problems.HOOK_SOURCED.at(path, None, f"{route.place} sources it")


def hooks_runnable(subject: Subject) -> Findings:
    root = subject.root
    for hook in HOOKS:
        for setting in subject.hooks_conf.all(hook):
            if setting.value and not rooted.glob(root, setting.value):
                yield problems.HOOK_UNRUNNABLE.at(
                    setting.file, setting.line, f"{setting.value} matches no file"
                )
    # A runner passes over what is not executable, but Slurm fails on it.
    named = {
        path: setting
        for hook in HOOKS
        for setting in subject.hooks_conf.all(hook)
        for path in rooted.glob(root, setting.value)
        if setting.value
    }
    for path in dict.fromkeys([*named, *(path for _, path in _ours(subject))]):
        if not rooted.is_executable(root, path):
            by = f", and {named[path].place} names it" if path in named else ""
            yield problems.HOOK_UNRUNNABLE.at(path, None, f"is not an executable file{by}")
        elif _starts_badly(subject, path):
            yield problems.HOOK_UNRUNNABLE.at(path, 1, "its #! line has a byte-order mark, or ends in CRLF")


def _starts_badly(subject: Subject, path: str) -> bool:
    try:
        with rooted.under(subject.root, path).open("rb") as file:
            return bool(re.match(rb"\xef\xbb\xbf|#!.*\r\n", file.read(256)))
    except PermissionError:
        return False


def hooks_current(subject: Subject) -> Findings:
    def compared(text: str) -> str:
        # Unless the cluster file names one, any interpreter that has the package will do.
        return text if subject.settings.hooks.python else re.sub(r"(?m)^(python|packages)=.*", "", text)

    rendered = {each.path: each.text for each in tree.render(subject.cluster)}
    for hook, path in _ours(subject) if subject.cluster_path else ():
        found = compared(rooted.read_text(subject.root, path)).split("\n")
        wanted = compared(rendered[f"/etc/slurm/{hook}.d/{OUR_NAME}"]).split("\n")
        if found != wanted:
            line = next((n for n, (a, b) in enumerate(zip(found, wanted, strict=False), 1) if a != b), None)
            yield problems.HOOK_OUT_OF_DATE.at(path, line, f"is not what {subject.cluster_path} renders now")


def hooks_interpreter(subject: Subject) -> Findings:
    for _, path in _ours(subject):
        python = _variable(rooted.read_text(subject.root, path), "python")
        if python and not rooted.is_executable(subject.root, python[0]):
            yield problems.HOOK_INTERPRETER.at(path, python[1], f"this node lacks {python[0]}")


def hooks_package(subject: Subject) -> Findings:
    subject.live()
    for _, path in _ours(subject):
        text = rooted.read_text(subject.root, path)
        python, packages = _variable(text, "python"), _variable(text, "packages")
        if python and packages and rooted.is_executable(subject.root, python[0]):
            code = "import sys; sys.path += filter(None, sys.argv[1:]); import enroot_lifecycle.hooks.prolog"
            try:
                programs.run([python[0], "-I", "-c", code, packages[0]], Deadline(IMPORT_SECONDS))
            except Failure as error:
                yield problems.HOOK_INTERPRETER.at(path, python[1], error.message)
            except PermissionError:
                raise Skipped(f"only root may run {python[0]}") from None


def other_hooks(subject: Subject) -> Findings:
    for conflict in site_hooks.conflicts(subject.hooks_conf, subject.root, subject.settings):
        if conflict.hidden and rooted.read_bytes(subject.root, conflict.path) == guard.text(
            guard.retired_as(subject.root, conflict.path), conflict.hidden
        ):
            continue
        problem = problems.HOOK_WIPES_PATHS if conflict.removes else problems.HOOK_DUPLICATE
        movable = wiring.movable(conflict, subject.hooks_conf, subject.root)
        fix = "run `enroot-lifecycle install --replace`" if movable or conflict.hidden else ""
        yield problem.at(conflict.path, conflict.line, f"this {conflict.hook} {conflict.reason}", fix)


CHECKS = (
    cluster_file,
    hooks_wired,
    hooks_sourced,
    hooks_runnable,
    hooks_current,
    hooks_interpreter,
    hooks_package,
    other_hooks,
)
