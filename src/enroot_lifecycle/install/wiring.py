"""How Slurm reaches the hooks at this site: where ours must lie, and what slurm.conf must say."""

import posixpath
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from enroot_lifecycle.cluster.settings import Settings
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.render.tree import GRACE_SECONDS
from enroot_lifecycle.stack import rooted, slurm_conf
from enroot_lifecycle.stack.hook_script import UNKNOWN, read_actions
from enroot_lifecycle.stack.site_hooks import HOOKS, OUR_NAME, Hook, scripts_run
from enroot_lifecycle.stack.slurm_conf import SlurmConf

# For a glob such as *.sh, which the hook's own name does not match.
FORWARDER = "50-run-enroot-lifecycle"
WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Route:
    """A pattern whose matches run as a hook."""

    pattern: str
    place: str  # the file and line that hold it
    may_be_empty: bool

    def takes(self, path: str) -> bool:
        (directory, name), (theirs, pattern) = posixpath.split(path), posixpath.split(self.pattern)
        return fnmatchcase(directory, theirs) and fnmatchcase(name, pattern.replace("[^", "[!"))


@dataclass(frozen=True)
class Wiring:
    path: str  # of our hook
    dispatcher: str | None = None  # a script of ours that Slurm runs, and that runs the hook
    theirs: str | None = None  # the site's single script, which the dispatcher runs too
    line: str | None = None  # what slurm.conf lacks


def read_conf(root: Path, settings: Settings) -> SlurmConf | None:
    try:
        path = slurm_conf.locate(root, settings.slurm.conf)
    except BadInput:
        return None
    return slurm_conf.read(path, root)


def usual_path(hook: Hook) -> str:
    return f"/etc/slurm/{hook}.d/{OUR_NAME}"


def script_behind(path: str) -> str | None:
    """A dispatcher's path ends in that of the site's script, so a new node learns both from slurm.conf."""
    match = re.fullmatch(r"/etc/enroot-lifecycle/(?:pro|epi)log(/.+)", path)
    return match[1] if match else None


def is_our_script(path: str) -> bool:
    return posixpath.basename(path).startswith((OUR_NAME, FORWARDER)) or bool(script_behind(path))


def routes(conf: SlurmConf, hook: Hook, root: Path) -> list[Route]:
    found = [
        Route(posixpath.normpath(each.value), each.place, False) for each in conf.all(hook) if each.value
    ]
    for script in scripts_run(conf, hook, root):
        if is_our_script(script):
            continue
        for action in read_actions(root, script):
            place = f"{script}:{action.line}"
            if not action.name.startswith("run-parts"):
                found.append(Route(action.program, place, False))
            elif not any(argument.startswith("--regex") for argument in action.arguments):
                found += [Route(posixpath.normpath(f"{each}/*"), place, True) for each in action.operands]
    return [route for route in found if route.pattern.startswith("/") and UNKNOWN not in route.pattern]


def wire(conf: SlurmConf, root: Path) -> dict[Hook, Wiring]:
    found = {hook: routes(conf, hook, root) for hook in HOOKS}
    return {
        hook: _wire(conf, hook, root, found[hook], found[other])
        for hook, other in zip(HOOKS, reversed(HOOKS), strict=True)
    }


def _wire(conf: SlurmConf, hook: Hook, root: Path, own: list[Route], others: list[Route]) -> Wiring:
    key, usual, named = hook.title(), usual_path(hook), conf.all(hook)
    direct = [route for route in own if route.place in {setting.place for setting in named}]

    def places(suffixed: bool) -> list[str]:
        """Where a file with our name would run as this hook, and not as the other."""
        found = []
        for route in own:
            directory, pattern = posixpath.split(route.pattern)
            path = posixpath.join(directory, FORWARDER + pattern.rpartition("*")[2] if suffixed else OUR_NAME)
            # One script may serve as both hooks, and choose the directory by its name.
            chosen = route not in direct and directory.endswith(f"/{hook}.d")
            shared = any(other.takes(path) for other in others) and not chosen
            if route.takes(path) and not (shared or WILDCARD.search(path)):
                found.append(path)
        return sorted(found, key=lambda path: (not rooted.exists(root, path), f"/{hook}.d/" not in path))

    for setting in named:
        if theirs := script_behind(setting.value):
            return Wiring(usual, setting.value, theirs)
    for path in places(suffixed=False):
        return Wiring(path)
    for path in places(suffixed=True):
        return Wiring(usual, dispatcher=path)
    if len(named) != 1 or not named[0].value:
        # A glob would wake whatever else lies in the directory.
        pattern = f"{posixpath.dirname(usual)}/*"
        alone = set(rooted.glob(root, pattern)) <= {usual}
        return Wiring(usual, line=f"{key}={pattern if alone else usual}")
    theirs = named[0].value
    if WILDCARD.search(theirs) or not theirs.startswith("/"):
        raise Failure(
            f"{named[0].place}: {key}={theirs} leaves no place for {OUR_NAME}",
            f"give the {hook} a directory of its own, as in {key}={posixpath.dirname(usual)}/*",
        )
    dispatcher = f"/etc/enroot-lifecycle/{hook}{posixpath.normpath(theirs)}"
    return Wiring(usual, dispatcher, theirs, conf_line(key, dispatcher))


def conf_line(key: str, value: str) -> str:
    escaped = re.sub(r"[\\#]", r"\\\g<0>", value)
    return f'{key}="{escaped}"' if re.search(r"\s", value) else f"{key}={escaped}"


def timing_lines(conf: SlurmConf, settings: Settings) -> list[str]:
    """Without these, a job's first step fails while another node's prolog is still unpacking."""
    if not settings.precreate.cold:
        return []
    lines, longest = [], settings.precreate.timeout + GRACE_SECONDS
    flags, timeout = conf.get("PrologFlags"), conf.get("BatchStartTimeout")
    if lacking := [flag for flag in ("Alloc", "DeferBatch") if flag.lower() not in conf.prolog_flags()]:
        lines.append("PrologFlags=" + ",".join([*([flags.value] if flags and flags.value else []), *lacking]))
    if not timeout or (slurm_conf.seconds(timeout) or longest + 1) <= longest:
        lines.append(f"BatchStartTimeout={min(longest + 50, 65533)}")
    return lines
