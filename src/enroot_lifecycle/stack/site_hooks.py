"""The scripts that Slurm runs around a job, and those among them that get in the way of ours."""

import fnmatch
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from enroot_lifecycle.cluster.settings import Settings
from enroot_lifecycle.cluster.spelling import spell
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.stack import enroot_conf, rooted
from enroot_lifecycle.stack.hook_script import SHELLS, UNKNOWN, Action, read_actions
from enroot_lifecycle.stack.slurm_conf import SlurmConf

Hook = Literal["prolog", "epilog"]
HOOKS: tuple[Hook, ...] = ("prolog", "epilog")
OUR_NAME = "50-enroot-lifecycle"
MAX_SCRIPTS = 500
SYSTEM_PROGRAMS = re.compile(r"(/usr)?/s?bin/.*|.*/enroot")
# They change nothing, so a script that holds only these beside our job loses nothing when it is retired.
HARMLESS = frozenset(
    ": [ [[ awk basename cut dirname echo exit false getent grep head hostname id logger printf read "  # noqa: SIM905
    "return set squeue test true wc which whoami".split()
)


@dataclass(frozen=True)
class Conflict:
    path: str
    line: int
    hook: Hook
    reason: str
    replaceable: bool  # the script does nothing but our job
    removes: bool  # false if it only makes directories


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
            if rooted.is_executable(root, path) and not is_ours(path):
                pending += reversed(list(_called_by(path, root)))
    return found


def _called_by(script: str, root: Path) -> Iterator[str]:
    for action in read_actions(root, script):
        patterns = [action.program]
        if action.name.startswith("run-parts"):
            patterns += [f"{directory}/*" for directory in action.operands]
        elif action.name in (*SHELLS, ".", "source"):
            patterns += action.operands[:1]
        for pattern in patterns:
            if pattern.startswith("/") and not SYSTEM_PROGRAMS.fullmatch(pattern):
                yield from rooted.glob(root, posixpath.normpath(pattern))


def conflicts(conf: SlurmConf, root: Path, settings: Settings | None = None) -> list[Conflict]:
    """One for each script. The paths are those of enroot.conf, and of `settings` if given."""
    enroots, ours = _enroot_paths(root), []
    if settings:
        paths = settings.paths
        enroots += [paths.runtime, paths.cache, paths.data]
        ours = [paths.state, *filter(None, [paths.store])]
    found = []
    for hook in HOOKS:
        for path in scripts_run(conf, hook, root):
            if not is_ours(path):
                found += _judge(path, hook, read_actions(root, path), enroots, ours)
    return found


def _enroot_paths(root: Path) -> list[str]:
    conf = enroot_conf.read(root, enroot_conf.find_enroot(root))
    templates = []
    for name in ("runtime", "cache", "data"):
        try:
            templates.append(conf.template(name))
        except BadInput:
            continue
    return templates


def _judge(
    path: str, hook: Hook, actions: Sequence[Action], enroots: list[str], ours: list[str]
) -> list[Conflict]:
    removals, makings = [], []
    for index, action in enumerate(actions):
        if action.name == "enroot" and action.operands[:1] == ["remove"]:
            removals.append((action.line, "removes containers"))
        for target in _removed(action, actions[index + 1 : index + 4]):
            if held := [each for each in enroots + ours if _holds(target, each)]:
                removals.append((action.line, f"deletes files in {_shown(held[0])}"))
            elif _is_enroots(target, enroots):
                removals.append((action.line, f"deletes {_shown(target)}"))
        if action.name == "mkdir" or (action.name == "install" and "-d" in action.arguments):
            made = [target for target in action.operands if _is_enroots(target, enroots)]
            makings += [(action.line, f"makes {_shown(target)}") for target in made]
    if not removals and not makings:
        return []
    line, reason = (removals or makings)[0]
    replaceable = all(_is_our_job(action, enroots) for action in actions)
    return [Conflict(path, line, hook, reason, replaceable, bool(removals))]


def _removed(action: Action, following: Sequence[Action]) -> list[str]:
    if action.name == "rm" and any(re.fullmatch(r"-\w*[rR]\w*|--recursive", a) for a in action.arguments):
        return action.operands
    if action.name != "find":
        return []
    piped_to_rm = action.piped and any(other.name == "rm" and not other.operands for other in following)
    if not (piped_to_rm or {"-delete", "rm", "/bin/rm", "/usr/bin/rm"} & set(action.arguments)):
        return []
    starts = [argument for argument in action.arguments if argument.startswith(("/", "{home}", UNKNOWN))]
    starts = [start for start in starts if not SYSTEM_PROGRAMS.fullmatch(start)]
    if "-name" in action.arguments[:-1]:
        return [f"{start}/{action.arguments[action.arguments.index('-name') + 1]}" for start in starts]
    return starts


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _holds(target: str, template: str) -> bool:
    """Whether the target, which may be a glob, is the path or a directory above it."""
    above, below = _parts(target), _parts(template)
    return (
        target.startswith(("/", "{home}"))
        and len(above) <= len(below)
        and all(map(fnmatch.fnmatchcase, below, above))
    )


def _is_enroots(target: str, enroots: list[str]) -> bool:
    """Whether all that the target holds is enroot's."""
    if any(_parts(target)[: len(_parts(template))] == _parts(template) for template in enroots):
        return True
    if any(_holds(target, template) for template in enroots) and "enroot" in posixpath.basename(target):
        return True
    return bool(re.search(rf"{UNKNOWN}ENROOT_(RUNTIME|CACHE|DATA)_PATH|/pyxis_[^/]*$", target))


def _is_our_job(action: Action, enroots: list[str]) -> bool:
    operands = action.operands
    if action.name in ("chmod", "chown"):
        operands = operands[1:]
    elif action.name in ("install", "mkdir"):
        operands = [operand for operand in operands if not re.fullmatch(r"\d+|\{(uid|gid|user)\}", operand)]
    elif action.name != "rm":
        return (
            action.name in HARMLESS
            or (action.name == "command" and action.arguments[:1] == ["-v"])
            or (action.name == "enroot" and operands[:1] in (["list"], ["remove"]))
            or (action.name == ">" and all(target.startswith(("/dev/", "/var/log/")) for target in operands))
        )
    return bool(operands) and all(_is_enroots(operand, enroots) for operand in operands)


def _shown(template: str) -> str:
    return "$".join(spell(piece).replace("\\*", "*") for piece in template.split(UNKNOWN))
