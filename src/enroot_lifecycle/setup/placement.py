"""How Slurm reaches the hooks at this site: where ours must lie, and what slurm.conf must say."""

import posixpath
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.site import rooted, slurm_conf
from enroot_lifecycle.site.hook_script import SOURCES, UNKNOWN, read_actions
from enroot_lifecycle.site.site_hooks import HOOKS, OUR_NAME, Conflict, Hook, scripts_run
from enroot_lifecycle.site.slurm_conf import SlurmConf
from enroot_lifecycle.site.software import read_slurm

# For a glob such as *.sh, which the hook's own name does not match.
FORWARDER = "50-run-enroot-lifecycle"
WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Route:
    """A pattern whose matches run as a hook."""

    root: Path
    pattern: str
    place: str  # the file and line that hold it
    may_be_empty: bool
    sourced: bool = False  # a hook's `exit` would end the site's script

    def takes(self, path: str) -> bool:
        (directory, name), (theirs, pattern) = posixpath.split(path), posixpath.split(self.pattern)
        if not fnmatchcase(name, pattern.replace("[^", "[!")):
            return False
        return fnmatchcase(directory, theirs) or any(
            rooted.same_file(self.root, each, directory) for each in [theirs, *rooted.glob(self.root, theirs)]
        )

    def links_to(self, path: str) -> bool:
        """Whether one of its matches would dangle without the file."""
        file = rooted.locate(self.root, path)
        return any(
            rooted.locate(self.root, each) != file == rooted.under(self.root, each)
            for each in rooted.glob(self.root, self.pattern)
        )


@dataclass(frozen=True)
class Placement:
    path: str  # of our hook
    dispatcher: str | None = None  # a script of ours that Slurm runs, and that runs the hook
    theirs: str | None = None  # the site's single script, which the dispatcher runs too
    line: str | None = None  # what slurm.conf lacks
    advice: tuple[str, ...] = ()  # what else the admin must know or do


def read_conf(root: Path, settings: Settings) -> SlurmConf | None:
    try:
        path = slurm_conf.locate(root, settings.slurm.conf)
    except BadInput:
        if settings.slurm.conf != slurm_conf.DEFAULT:
            raise
        return None
    return read_slurm(root, path, settings.slurm.bin_dir).in_force()


def usual_path(hook: Hook) -> str:
    return f"/etc/slurm/{hook}.d/{OUR_NAME}"


def private_path(hook: Hook) -> str:
    """For a site whose own scripts reach into the usual directory."""
    return f"/etc/enroot-lifecycle/{hook}.d/{OUR_NAME}"


def script_behind(path: str) -> str | None:
    """A dispatcher's path ends in that of the site's script, so a new node learns both from slurm.conf."""
    match = re.fullmatch(r"/etc/enroot-lifecycle/(?:pro|epi)log(/.+)", path)
    return match[1] if match else None


def is_our_script(path: str) -> bool:
    return posixpath.basename(path).startswith((OUR_NAME, FORWARDER)) or bool(script_behind(path))


def routes(conf: SlurmConf, hook: Hook, root: Path) -> list[Route]:
    def route(pattern: str, place: str, may_be_empty: bool = False, sourced: bool = False) -> Route:
        return Route(root, rooted.tidy(root, pattern), place, may_be_empty, sourced)

    found = [route(each.value, each.place) for each in conf.all(hook) if each.value]
    # A new node has no dispatcher yet that would lead to the site's script.
    sites = [replace(each, value=script_behind(each.value) or each.value) for each in conf.all(hook)]
    for script in scripts_run(replace(conf, settings=sites), hook, root):
        if is_our_script(script):
            continue
        for action in read_actions(root, script):
            place = f"{script}:{action.line}"
            if action.name in SOURCES:
                found += [route(each, place, sourced=True) for each in action.operands]
            elif not action.name.startswith("run-parts"):
                found.append(route(action.program, place))
            elif not any(argument.startswith("--regex") for argument in action.arguments):
                found += [route(f"{each}/*", place, may_be_empty=True) for each in action.operands]
    return [each for each in found if each.pattern.startswith("/") and UNKNOWN not in each.pattern]


def place_hooks(conf: SlurmConf, root: Path) -> dict[Hook, Placement]:
    found = {hook: routes(conf, hook, root) for hook in HOOKS}
    return {
        hook: _place_hook(conf, hook, root, found[hook], found[other])
        for hook, other in zip(HOOKS, reversed(HOOKS), strict=True)
    }


def _place_hook(conf: SlurmConf, hook: Hook, root: Path, own: list[Route], others: list[Route]) -> Placement:
    key, named = hook.title(), conf.all(hook)
    direct = [route for route in own if route.place in {setting.place for setting in named}]

    def places(suffixed: bool) -> list[str]:
        """Where a file with our name would run as this hook, and not as the other."""
        found = []
        for route in own:
            directory, pattern = posixpath.split(route.pattern)
            path = posixpath.join(directory, FORWARDER + pattern.rpartition("*")[2] if suffixed else OUR_NAME)
            # One script may serve as both hooks, and choose the directory by its name.
            chosen = route not in direct and directory.endswith(f"/{hook}.d")
            # A runner's other directories may be for one partition, or for some nodes only.
            if route not in direct and WILDCARD.search(pattern) and not chosen:
                continue
            sourced = any(other.sourced and other.takes(path) for other in own + others)
            shared = any(other.takes(path) for other in others) and not chosen
            if route.takes(path) and not (sourced or shared or WILDCARD.search(path)):
                found.append(path)
        return sorted(found, key=lambda path: (not rooted.exists(root, path), f"/{hook}.d/" not in path))

    # Where something of ours calls the hook, nothing of the site's may. Its script may also go through
    # the directory in a way that we cannot follow.
    usual = usual_path(hook)
    actions = [
        each
        for setting in named
        for each in read_actions(root, script_behind(setting.value) or setting.value)
    ]
    directory = str(rooted.under(root, posixpath.dirname(usual)))
    words = (word for each in actions for word in each.arguments if word.startswith("/"))
    mentioned = any(str(rooted.under(root, word)).startswith(directory) for word in words)
    if mentioned or any(route.takes(usual) for route in own + others):
        usual = private_path(hook)

    for setting in named:
        if theirs := script_behind(setting.value):
            return Placement(usual, setting.value, theirs)
    for path in places(suffixed=False):
        return Placement(path)
    for path in places(suffixed=True):
        return Placement(usual, dispatcher=path)
    # A glob would wake whatever else lies in the directory.
    pattern = f"{posixpath.dirname(usual)}/*"
    own_line = f"{key}={pattern if set(rooted.glob(root, pattern)) <= {usual} else usual}"
    if not named or not named[-1].value:
        return Placement(usual, line=own_line)
    last, theirs = named[-1], named[-1].value
    # The controller sends such a script to the nodes only for as long as slurm.conf names it.
    sent = "relative" in last.options and conf.is_configless()
    if (len(named) > 1 or sent or WILDCARD.search(theirs)) and conf.release and conf.release >= (24, 5):
        return Placement(
            usual, line=own_line, advice=(f"Keep the {key}= line at {last.place}, and add ours.",)
        )
    if sent:
        call = f"[ ! -x {usual} ] || {usual}"
        where = "ahead of any exit" if hook == "prolog" else "first, after the #! line"
        step = f"Put this line in the controller's {last.options['relative']}, {where}, and reconfigure:"
        return Placement(usual, advice=(step, f"    {call}"))
    if WILDCARD.search(theirs):
        raise Failure(
            f"{last.place}: {key}={theirs} leaves no place for {OUR_NAME}",
            f"give the {hook} a directory of its own, as in {key}={posixpath.dirname(usual)}/*",
        )
    dispatcher = f"/etc/enroot-lifecycle/{hook}{rooted.tidy(root, theirs)}"
    advice = f"Our {key}= line takes the place of the one at {last.place}, and still runs {theirs}."
    return Placement(usual, dispatcher, theirs, conf_line(key, dispatcher), (advice,))


def movable(conflict: Conflict, conf: SlurmConf, root: Path) -> bool:
    """A script can go only where ours takes its place: one that is called by name must stay."""
    try:
        ours = place_hooks(conf, root)[conflict.hook].path
    except Failure:
        return False
    calls = [route for hook in HOOKS for route in routes(conf, hook, root) if route.takes(conflict.path)]
    return conflict.replaceable and bool(calls) and all(route.takes(ours) for route in calls)


def conf_line(key: str, value: str) -> str:
    escaped = re.sub(r"[\\#]", r"\\\g<0>", value)
    return f'{key}="{escaped}"' if re.search(r"\s", value) else f"{key}={escaped}"
