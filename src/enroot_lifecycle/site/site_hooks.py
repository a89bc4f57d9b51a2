"""The scripts that Slurm runs around a job, and those among them that get in the way of ours."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.site import enroot_conf, guard, rooted
from enroot_lifecycle.site.deletions import find_spares, holds, parts_of, removed, to_hide
from enroot_lifecycle.site.hook_script import SOURCES, UNKNOWN, Action, read_actions
from enroot_lifecycle.site.slurm_conf import SlurmConf
from enroot_lifecycle.state.node import choose_place, store_places

Hook = Literal["prolog", "epilog"]
HOOKS: tuple[Hook, ...] = ("prolog", "epilog")
OUR_NAME = "50-enroot-lifecycle"
MAX_SCRIPTS = 500
SYSTEM_PROGRAMS = re.compile(r"(/usr)?/s?bin/.*|.*/enroot")
# They change nothing, so a script that holds only these beside our job loses nothing when it is retired.
HARMLESS = frozenset(
    ": awk basename cut dirname echo head hostname id logger printf read set squeue true wc whoami".split()  # noqa: SIM905
)
# One that stands alone is there to fail the hook.
TESTS = frozenset(["[", "[[", "command", "getent", "grep", "test", "which"])
# In a name or a pattern: the id of the hook's job, set off so that no other job's id matches.
OWN_JOB = re.compile(rf"pyxis_(?:[^/]*_)?{UNKNOWN}SLURM_JOB_?ID(?:$|[._/-]|\\[.b]|\[[._]+\]|\$)")


@dataclass(frozen=True)
class Conflict:
    path: str
    line: int
    hook: Hook
    reason: str
    replaceable: bool  # the script does nothing but our job, on the cluster file's paths
    removes: bool  # false if it only makes directories, or removes the ending job's containers
    foreign: str | None  # what it manages and our hooks do not, if only that keeps it from being replaceable
    hidden: tuple[str, ...] = ()  # if it cannot see these directories, it does no harm


def is_ours(path: str) -> bool:
    """A glob such as *.sh makes `install` add a suffix to the name."""
    return posixpath.basename(path).startswith(OUR_NAME)


def scripts_run(conf: SlurmConf, hook: Hook, root: Path) -> list[str]:
    """What slurm.conf names, and after each script those that it runs, in the order of running."""
    return [path for path in scripts_named(conf, hook, root) if rooted.is_executable(root, path)]


def scripts_named(conf: SlurmConf, hook: Hook, root: Path) -> list[str]:
    """As scripts_run, with the files that would run if only they were executable."""
    found: list[str] = []
    # Slurm runs the matches of a glob backwards.
    pending = [path for setting in reversed(conf.all(hook)) for path in rooted.glob(root, setting.value)]
    while pending and len(found) < MAX_SCRIPTS:
        if (path := pending.pop()) not in found:
            found.append(path)
            if rooted.is_executable(root, path) and not is_ours(path) and not guard.is_guard(root, path):
                pending += reversed(list(_called_by(path, root)))
    return found


def _called_by(script: str, root: Path) -> Iterator[str]:
    for action in read_actions(root, script):
        patterns = [action.program]
        if action.name.startswith("run-parts"):
            patterns += [f"{directory}/*" for directory in action.operands]
        elif action.name in SOURCES:
            patterns += action.operands[:1]
        for pattern in patterns:
            if pattern.startswith("/") and not SYSTEM_PROGRAMS.fullmatch(pattern):
                yield from rooted.glob(root, rooted.tidy(root, pattern))


def conflicts(conf: SlurmConf, root: Path, settings: Settings) -> list[Conflict]:
    """One for each script. The paths are those of enroot.conf, and of `settings`."""
    paths, sites = settings.paths, _enroot_paths(root, settings.enroot.program)
    managed, stores = [paths.runtime, paths.cache, paths.data], store_places(paths)
    # A script may spare the data path, and still reach a store that lies above it.
    ours = [paths.state, choose_place(paths, MountTable()) if root == Path("/") else stores[0]]
    found = []
    for hook in HOOKS:
        for path in scripts_run(conf, hook, root):
            if not is_ours(path):
                actions = read_actions(root, guard.original(root, path))
                found += _judge(path, hook, actions, sites, managed, ours, stores)
    return found


def never_created(scripts: Sequence[str], root: Path, templates: Sequence[str]) -> list[str]:
    """Those of enroot's paths that none of the scripts makes."""
    made = [target for path in scripts for action in read_actions(root, path) for target in _made(action)]
    # What the text does not spell out comes from enroot.conf.
    if any(target.startswith(f"{UNKNOWN}ENROOT_") for target in made):
        return []
    return [each for each in templates if not any(parts_of(target) == parts_of(each) for target in made)]


def _made(action: Action) -> list[str]:
    makes = action.name == "mkdir" or (action.name == "install" and "-d" in action.arguments)
    return action.operands if makes else []


def _enroot_paths(root: Path, program: str | None) -> list[str]:
    conf = enroot_conf.read(root, enroot_conf.find_enroot(root, program))
    templates = []
    for name in ("runtime", "cache", "data"):
        with suppress(BadInput):
            templates.append(conf.template(name))
    return templates


def _judge(
    path: str,
    hook: Hook,
    actions: Sequence[Action],
    sites: list[str],
    managed: list[str],
    ours: list[str],
    stores: list[str],
) -> list[Conflict]:
    """`sites` are enroot.conf's paths, and `managed` those that our hooks make and clean."""
    enroots, removals, duplicates = sites + managed, [], []
    hidden: list[str | None] = []
    for index, action in enumerate(actions):
        if action.name == "enroot" and action.operands[:1] == ["remove"]:
            if hook == "epilog" and _names_own_job(action.operands[1:], actions):
                duplicates.append((action.line, "removes the ending job's containers"))
            else:
                removals.append((action.line, "removes containers"))
                hidden.append(None)
        for target in removed(action, actions[index + 1 : index + 4]):
            if held := [each for each in enroots + ours if holds(target, each)]:
                reached = [each for each in held if not find_spares(action, each)]
                removals += [(action.line, f"deletes files in {_shown(each)}") for each in reached]
                reached += [each for each in stores if reached and holds(target, each)]
                hidden += [to_hide(action, target, each) for each in reached]
            elif hook == "epilog" and OWN_JOB.search(target):
                duplicates.append((action.line, "deletes the ending job's containers"))
            elif _is_enroots(target, enroots):
                removals.append((action.line, f"deletes {_shown(target)}"))
                hidden.append(None)
        made = [target for target in _made(action) if _is_enroots(target, enroots)]
        duplicates += [(action.line, f"makes {_shown(target)}") for target in made]
    if not removals and not duplicates:
        return []
    line, reason = (removals or duplicates)[0]
    only_our_job = all(_is_our_job(action, enroots) for action in actions)
    unmanaged = [target for action in actions for target in _unmanaged(action, sites, managed)]
    foreign = _shown(unmanaged[0]) if only_our_job and unmanaged else None
    can_hide = (
        removals
        and all(hidden)
        and all(action.name in guard.PROGRAMS | HARMLESS | TESTS for action in actions)
        and not any(map(_may_be_health_check, actions))
    )
    tops = sorted(set(filter(None, hidden))) if can_hide else []
    tops = [top for top in tops if not any(top.startswith(f"{other}/") for other in tops)]
    replaceable = only_our_job and not foreign
    return [Conflict(path, line, hook, reason, replaceable, bool(removals), foreign, tuple(tops))]


def _may_be_health_check(action: Action) -> bool:
    """A guard always exits 0, so it would switch such a check off."""
    return (action.name == "exit" and action.arguments not in ([], ["0"])) or (
        action.name in TESTS and action.alone
    )


def _names_own_job(names: list[str], actions: Sequence[Action]) -> bool:
    """A name that the text does not spell out comes from a listing, which the script filters."""
    filters = [word for each in actions if each.name in ("awk", "egrep", "grep") for word in each.operands]
    inverted = any(each.name.endswith("grep") and "-v" in each.arguments for each in actions)
    filtered = not inverted and any(map(OWN_JOB.search, filters))
    return all(OWN_JOB.search(name) or (name.startswith(UNKNOWN) and filtered) for name in names or [UNKNOWN])


def _is_enroots(target: str, enroots: list[str]) -> bool:
    """Whether all that the target holds is enroot's."""
    if any(parts_of(target)[: len(parts_of(template))] == parts_of(template) for template in enroots):
        return True
    if any(holds(target, template) for template in enroots) and "enroot" in posixpath.basename(target):
        return True
    return bool(re.search(rf"{UNKNOWN}ENROOT_(RUNTIME|CACHE|DATA)_PATH|/pyxis_[^/]*$", target))


def _targets(action: Action) -> list[str]:
    if action.name in ("install", "mkdir"):
        return [each for each in action.operands if not re.fullmatch(r"\d+|\{(uid|gid|user)\}", each)]
    if action.name in ("chmod", "chown"):
        return action.operands[1:]
    return action.operands if action.name == "rm" else []


def _is_our_job(action: Action, enroots: list[str]) -> bool:
    name, operands = action.name, action.operands
    if targets := _targets(action):
        return all(_is_enroots(target, enroots) for target in targets)
    return (
        name in HARMLESS
        or (name in TESTS and not action.alone and (name != "command" or action.arguments[:1] == ["-v"]))
        # With any other status the script is also a health check, which drains the node.
        or (name in ("exit", "return") and action.arguments == ["0"])
        or (name == "enroot" and operands[:1] in (["list"], ["remove"]))
        or (name == ">" and all(target.startswith(("/dev/", "/var/log/")) for target in operands))
    )


def _unmanaged(action: Action, sites: list[str], managed: list[str]) -> Iterator[str]:
    """The action's targets that nothing would make or clean, were the script retired."""
    for target in [UNKNOWN] if action.name == "enroot" else _targets(action):
        # What the text does not spell out comes from enroot.conf.
        for path in sites if target.startswith(UNKNOWN) else [target]:
            inside = action.name == "rm" and any(holds(each, path) for each in managed)
            if not (inside or any(holds(path, each) for each in managed)):
                yield path


def _shown(template: str) -> str:
    return "$".join(spell(piece).replace("\\*", "*") for piece in template.split(UNKNOWN))
