"""How far an `rm` or a `find` in a site's script reaches, among paths that are templates."""

import fnmatch
import itertools
import re
from collections.abc import Sequence

from enroot_lifecycle.config.template import fixed_part
from enroot_lifecycle.site.hook_script import Action

# Among find's arguments, joined by NUL: tests of the name alone, and then `-prune -o`.
PRUNING = re.compile(r"((?:(?:[()]|-o|-type\0d|-(?:path|wholename|name)\0[^\0]*)\0)+)-prune\0-o\0")
EXCEPTED_NAME = re.compile(r"(?:!|-not)\0-name\0[^\0]*\0?")


def to_hide(action: Action, start: str, template: str) -> str | None:
    """The directory to cover with an empty one of root's, which a `find` for one user's files passes by."""
    tests = _read_find(action)[2] if action.name == "find" else []
    value = dict(itertools.pairwise(tests))
    if value.get("-user", value.get("-uid")) not in ("{user}", "{uid}") or {"-o", "!", "-not"} & set(tests):
        return None
    parts, top = parts_of(template), len(parts_of(start))
    if top == len(parts) or not template.startswith("/"):
        return None
    return "/" + "/".join(parts[: max(top + 1, len(parts_of(fixed_part(template))))])


def removed(action: Action, following: Sequence[Action]) -> list[str]:
    if action.name == "rm" and any(re.fullmatch(r"-\w*[rR]\w*|--recursive", a) for a in action.arguments):
        return action.operands
    if action.name != "find":
        return []
    piped_to_rm = action.piped and any(other.name == "rm" and not other.operands for other in following)
    if not (piped_to_rm or {"-delete", "rm", "/bin/rm", "/usr/bin/rm"} & set(action.arguments)):
        return []
    starts, _, tests = _read_find(action)
    if "-name" in tests[:-1]:
        return [f"{start}/{tests[tests.index('-name') + 1]}" for start in starts]
    return starts


def _read_find(action: Action) -> tuple[list[str], list[str], list[str]]:
    """Where it starts, the patterns of the paths that it does not enter, and its other arguments."""
    arguments = list(itertools.dropwhile(("-H", "-L", "-P").__contains__, action.arguments))
    starts = list(itertools.takewhile(lambda word: not word.startswith(("-", "(", "!")), arguments))
    rest, pruned = "\0".join(arguments[len(starts) :]), []
    # To leave out one name is to take all others. With more such logic, what is left cannot be told.
    if sum(word in ("!", "-not", "-o", "-prune") for word in arguments) == 1:
        rest = EXCEPTED_NAME.sub("", rest)
    options = re.match(r"(?:-(?:xdev|mount|m(?:in|ax)depth\0\d+)\0)*", rest)
    head, rest = (options[0], rest[options.end() :]) if options else ("", rest)
    # Both of these turn -prune off.
    while not {"-delete", "-depth"} & set(arguments) and (clause := PRUNING.match(rest)):
        pairs = re.findall(r"-(path|wholename|name)\0([^\0]*)", clause[1])
        pruned += [f"*/{pattern}" if test == "name" else pattern for test, pattern in pairs]
        rest = rest[clause.end() :]
    return starts, pruned, (head + rest).split("\0")


def find_spares(action: Action, template: str) -> bool:
    if action.name != "find":
        return False
    (starts, pruned, tests), parts = _read_find(action), parts_of(template)
    top = max((len(parts_of(start)) for start in starts if holds(start, template)), default=0)
    way = [template.rsplit("/", up)[0] for up in range(len(parts) - top + 1)]
    if any(fnmatch.fnmatchcase(directory, pattern) for directory in way for pattern in pruned):
        return True
    value = dict(itertools.pairwise(tests))
    if not re.fullmatch(r"[0-9]{1,4}", value.get("-maxdepth", "")) or {"-o", "!", "-not"} & set(tests):
        return False
    bottom = top + int(value["-maxdepth"])
    if value.get("-type") in ("f", "l", "p", "s"):
        return bottom <= len(parts)
    # `rm -r` takes our path along with a directory above it; but the shared ones are not the user's.
    users_only = value.get("-user", value.get("-uid")) in ("{user}", "{uid}")
    return bottom < len(parts) and ("-delete" in tests or (users_only and "{" not in "".join(parts[:bottom])))


def parts_of(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def holds(target: str, template: str) -> bool:
    """Whether the target, which may be a glob, is the path or a directory above it."""
    above, below = parts_of(target), parts_of(template)
    return (
        target.startswith(("/", "{home}"))
        and len(above) <= len(below)
        and all(map(fnmatch.fnmatchcase, below, above))
    )
