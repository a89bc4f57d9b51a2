"""The checks of `lint` on --container-name: whether the container will be there, and who else runs in it."""

import difflib
import itertools
import re
from dataclasses import dataclass

from enroot_lifecycle.lint import variables
from enroot_lifecycle.lint.job_script import UNKNOWN, Launch, Script
from enroot_lifecycle.lint.problems import Found
from enroot_lifecycle.site.shell import Expansion, Word
from enroot_lifecycle.stack.pyxis import PREFIX
from enroot_lifecycle.stack.requests import MARK

JOB_ID = "$SLURM_JOB_ID"
# The same each time that a user submits the script, and in every task of an array.
SAME_IN_EVERY_JOB = ("SLURM_JOB_NAME", "USER")
ARRAY_WIDE = ("SLURM_ARRAY_JOB_ID", *SAME_IN_EVERY_JOB)
# With these flags, Pyxis puts a step in the namespaces of one that runs under the name, unasked.
JOINING = ("", "auto")
# Enough for any script that a person wrote; comparing every pair of more would take long.
MAX_COMPARED = 50


@dataclass(frozen=True)
class Use:
    launch: Launch
    name: Word
    flag: str
    has_image: bool


def _uses(script: Script) -> list[Use]:
    uses = []
    for launch in script.launches:
        if option := launch.options.get("container-name"):
            name, *flag = option.value.split(":")
            uses.append(Use(launch, name, flag[0].text if flag else "", "container-image" in launch.options))
    return uses


def _spelling(name: Word) -> str | None:
    """With one spelling for the job's id; None if any other part is not known."""
    text = ""
    for piece in name.pieces:
        variable = piece.variable or "?" if isinstance(piece, Expansion) else ""
        if re.fullmatch(r"SLURM_JOB_?ID(_HET_GROUP_\d+)?", variable):
            text += JOB_ID
        elif variable in ("", "SLURM_ARRAY_JOB_ID"):
            text += f"${variable}" if variable else piece
        else:
            return None
    return text


def _labels(script: Script) -> set[str]:
    words = [word for option in script.options("comment", "extra") for word in option.requests]
    return {word.removeprefix(MARK).partition("=")[0] for word in words}


def _arguments(script: Script, program: str, *names: str) -> list[Word]:
    """The values of an option, wherever the script runs that program."""
    found = []
    for words in script.commands:
        rest = list(itertools.dropwhile(lambda word: word.text.rpartition("/")[2] != program, words))
        for word, following in zip(rest, [*rest[1:], None], strict=False):
            name, equals, _ = word.text.partition("=")
            if name in names and (value := word.after(len(name) + 1) if equals else following):
                found.append(value)
    return found


def _bare_labels(script: Script) -> Found:
    labels = _labels(script)
    for use in _uses(script):
        name = use.name.text
        # Given an image, Pyxis makes a container of that name, for later steps too.
        if use.has_image:
            labels.discard(name)
        elif name in labels and "$" not in name and "container-image" not in script.header:
            yield "label-as-name", use.name.line, f"the request makes {name}_{JOB_ID}, not {name}"


def _unknown_names(script: Script) -> Found:
    """Only a name with the job's id is judged, since any other may be left from an earlier job."""
    uses, labels = _uses(script), _labels(script)
    ensured = map(_spelling, _arguments(script, "enroot-lifecycle", "--label"))
    created = map(_spelling, _arguments(script, "enroot", "-n", "--name"))
    literal = [None if "$" in label else label for label in labels]
    made = {
        *(label and f"{label}_{JOB_ID}" for label in (*literal, *ensured)),
        *(name and name.removeprefix(PREFIX) for name in created),
        *(_spelling(use.name) for use in uses if use.has_image or UNKNOWN in use.launch.options),
    }
    hidden_request = any(option.literal is None for option in script.options("comment", "extra"))
    if None in made or hidden_request or "container-image" in script.header:
        return
    known = sorted(filter(None, made))
    stems = {name.replace(JOB_ID, ""): name for name in known[:MAX_COMPARED]}
    for use in uses:
        name = _spelling(use.name)
        if name and use.name.expansions and name not in made and not name.startswith(PREFIX):
            near = difflib.get_close_matches(name.replace(JOB_ID, "")[:200], stems, 1, 0.75)
            # With no request of its own, the script may count on one from the command line or the partition.
            if near or labels:
                others = stems[near[0]] if near else ", ".join(known[:MAX_COMPARED])
                yield "name-unknown", use.name.line, f"nothing in the script makes {name}; it makes {others}"


def _prefixes(script: Script) -> Found:
    uses = _uses(script)
    created = {_spelling(name) for name in _arguments(script, "enroot", "-n", "--name")} - {None}
    given_images = {_spelling(use.name) for use in uses if use.has_image}
    requested = {f"{label}_{JOB_ID}" for label in _labels(script)}
    for use in uses:
        name, text = _spelling(use.name), use.name.text
        if name in requested or f"{PREFIX}{name}" in created:
            continue
        if text.startswith(PREFIX):
            yield "name-prefix", use.name.line, f"Pyxis adds {PREFIX} itself, so it looks for {PREFIX}{text}"
        elif name in created and name not in given_images:
            yield "name-prefix", use.name.line, f"enroot makes {text}, but Pyxis looks for {PREFIX}{text}"


def _hidden_images(script: Script) -> Found:
    if any(re.search(r"\benroot remove\b", " ".join(w.text for w in words)) for words in script.commands):
        return
    lines: dict[str, int] = {}
    for use in _uses(script):
        fixed = all(expansion.variable in SAME_IN_EVERY_JOB for expansion in use.name.expansions)
        # A name with a variable that nothing expands has a finding of its own.
        if use.has_image and fixed and (use.name.expansions or re.fullmatch(r"[^$`%]+", use.name.text)):
            lines.setdefault(use.name.text, use.name.line)
    for name, line in lines.items():
        yield "name-hides-image", line, f"--container-image counts only until the container {name} exists"


def _array_names(script: Script) -> Found:
    array, exclusive = script.header.get("array"), script.header.get("exclusive")
    if not array or re.fullmatch(r"\d+|.*%1", array.value.text) or (exclusive and not exclusive.literal):
        return
    for use in _uses(script):
        if use.flag not in ("exec", "no_exec") and all(e.variable in ARRAY_WIDE for e in use.name.expansions):
            yield "array-fixed-name", use.name.line, f"every task of the array uses the name {use.name.text}"


def _shared_names(script: Script) -> Found:
    uses = {use.launch: use for use in _uses(script)}
    reported = set()
    for use in uses.values():
        if use.launch.program != "srun" or use.flag not in JOINING or _may_be_spread(use.launch, script):
            continue
        for other in filter(None, map(uses.get, use.launch.beside)):
            same = variables.identity(use.name) == variables.identity(other.name)
            loss = same and _same_nodes(use.launch, other.launch) and _loss(use.launch, other.launch)
            if loss and use.name.line not in reported:
                reported.add(use.name.line)
                shared = f"steps that run together share {use.name.text} without :no_exec"
                yield "shared-name", use.name.line, shared + loss


def _may_be_spread(step: Launch, script: Script) -> bool:
    """A step that takes some of the job's nodes, and overlaps no other, is given idle ones."""
    count, allocated = step.options.get("nodes"), script.header.get("nodes")
    if not count or "overlap" in step.options or "nodelist" in step.options:
        return False
    return count.literal != (allocated.literal if allocated else "1")


def _loss(later: Launch, earlier: Launch) -> str:
    """What joining costs. A step that only looks in, as `ray status` does, loses nothing."""
    theirs = _mounts(earlier)
    if lost := [mount.text for key, mount in _mounts(later).items() if key not in theirs]:
        return f", so the mount {lost[0]} is dropped"
    for ours, opposite in itertools.permutations(("container-remap-root", "no-container-remap-root")):
        if ours in later.options and opposite in earlier.options:
            return f", so --{ours} is dropped"
    if later.background and "overlap" not in later.options:
        return ", though each has resources of its own"
    return ""


def _mounts(launch: Launch) -> dict[object, Word]:
    option = launch.options.get("container-mounts")
    mounts = option.value.split(",") if option else []
    # $(pwd) or ${DIR:-/data}, written twice, most likely means one thing.
    return {
        variables.identity(mount) if all(e.variable for e in mount.expansions) else mount.text: mount
        for mount in mounts
    }


def _same_nodes(one: Launch, other: Launch) -> bool:
    if any(name in launch.options for name in (UNKNOWN, "exclude") for launch in (one, other)):
        return False
    for name in ("nodelist", "relative", "het-group"):
        ours, theirs = one.options.get(name), other.options.get(name)
        if ours and theirs and variables.identity(ours.value) != variables.identity(theirs.value):
            return False
    return True


CHECKS = (_bare_labels, _unknown_names, _prefixes, _hidden_images, _array_names, _shared_names)
