"""One reader for each kind of value in the cluster file."""

import re
from collections.abc import Callable, Collection
from typing import TypeVar

from enroot_lifecycle.config.spelling import normalise, read_path, require_own_directory
from enroot_lifecycle.config.template import is_personal
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.stack import reference
from enroot_lifecycle.text import SECONDS

T = TypeVar("T")


def nearest(word: str, known: Collection[str]) -> str:
    # Each step on a registry's image reads the cluster file.
    import difflib

    return difflib.get_close_matches(word.lower()[:100], known, n=1, cutoff=0)[0]


def text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise BadInput(f"expected text, found {value!r}", "write it in double quotes")
    if not value.isprintable():
        raise BadInput("holds a control character", "write the value on one line, without tabs")
    return value


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise BadInput(f"expected true or false, found {value!r}", "write it without quotes")
    return value


def count(value: object) -> int:
    if type(value) is not int or not 1 <= value <= 4096:
        raise BadInput(f"expected a whole number from 1 to 4096, found {value!r}", "write it without quotes")
    return value


def count_or_zero(value: object) -> int:
    if type(value) is not int or value < 0:
        raise BadInput(f"expected a whole number, found {value!r}", "write it without quotes; 0 allows none")
    return value


def one_of(*choices: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if (word := text(value)) not in choices:
            raise BadInput(
                f"{word!r} is not one of {', '.join(choices)}", f'did you mean "{nearest(word, choices)}"?'
            )
        return word

    return read


def list_of(read_one: Callable[[object], T]) -> Callable[[object], list[T]]:
    def read(value: object) -> list[T]:
        if not isinstance(value, list):
            raise BadInput(f"expected a list, found {value!r}", "put it in square brackets")
        return [read_one(item) for item in value]

    return read


def duration(value: object) -> int:
    spelled = str(value).replace(" ", "")
    if spelled == "0":
        return 0
    if not re.fullmatch(r"([0-9]{1,6}[wdhms]){1,5}", spelled):
        raise BadInput(
            f"{value!r} is not a duration", 'write a number and a unit: "90s", "10m", "1h30m", "7d"'
        )
    return sum(int(number) * SECONDS[unit] for number, unit in re.findall(r"(\d+)(\w)", spelled))


def timeout(value: object) -> int:
    if not 1 <= (seconds := duration(value)) <= 86400:
        raise BadInput(
            f"{value!r} is not between 1s and 1d", "give a time in that range; the limit cannot be turned off"
        )
    return seconds


def interval(value: object) -> int:
    seconds = duration(value)
    unit, cycle = (60, 3600) if seconds <= 3600 else (3600, 86400)
    if not seconds or seconds % unit or cycle % seconds:
        raise BadInput(
            f"cron cannot repeat evenly every {value}",
            'use minutes that divide an hour, or hours that divide a day, such as "15m" or "2h"',
        )
    return seconds


def share(value: object) -> float:
    match = re.fullmatch(r"([0-9]{1,3}(\.[0-9]+)?) ?%", str(value))
    if not match or float(match[1]) > 100:
        raise BadInput(f"{value!r} is not a percentage", 'write it like "85%"')
    return float(match[1]) / 100


def size(value: object) -> int | float:
    if str(value).endswith("%"):
        return share(value)
    if str(value) == "0":
        return 0
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT])(I?B)?", str(value).upper())
    if not match:
        raise BadInput(f"{value!r} is not a size", 'write it like "500M", "200G" or "30%"')
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1))


def memory(value: object) -> int | float:
    if not (amount := size(value)) or (isinstance(amount, int) and amount < 64 << 20):
        raise BadInput(f"{value!r} is too little to unpack an image", 'give at least "64M"')
    return amount


def plain_path(value: object) -> str:
    """A path that only we read, so nothing in it is expanded."""
    if not (path := text(value)).startswith("/"):
        raise BadInput(f"{path!r} is not an absolute path", "start it with /")
    return normalise(path)


def image(value: object) -> str:
    if reference.is_file(name := text(value)):
        return plain_path(name)
    reference.parse(name)
    return name


def word(value: object) -> str:
    if not re.fullmatch(r"[\w.,=+-]+", spelled := text(value), re.ASCII):
        raise BadInput(f"{spelled!r} is not one plain word", 'list each word by itself: ["-comp", "zstd"]')
    return spelled


def outside_brackets(glob: str) -> str:
    """Without its sets of characters, each of which becomes a `?`."""
    return re.sub(r"\[!?.[^]]*\]", "?", glob)


def job_pattern(value: object) -> str:
    # Without the id, it would give one job the containers of every job that runs beside it.
    if not 0 < (pattern := text(value)).count("{job}") == outside_brackets(pattern).count("{job}"):
        raise BadInput(
            f"{pattern!r} does not say where the job's id stands",
            'put {job} there, outside square brackets: "srtctl_*_{job}"',
        )
    return pattern


def account(value: object) -> str:
    if not re.fullmatch(r"\w[^:/*]*", name := text(value)):
        raise BadInput(f"{name!r} is not a user", 'write a name or a uid in quotes, such as "builder"')
    return name


def owner(value: object) -> str:
    if not re.fullmatch(r"\*|@?\w[^:/*]*", name := text(value)):
        raise BadInput(f"{name!r} is not a user or a group", 'write "USER", "@GROUP" or "*"')
    return name


def word_path(value: object) -> str:
    if re.search(r"[\s#{}\"'\\]", path := plain_path(value)):
        raise BadInput(
            "plugstack.conf cannot hold a blank, a quote, a backslash, a brace or # in a path",
            "choose a plainer path",
        )
    return path


def enroot_path(value: object) -> str:
    return read_path(text(value))


def enroot_directory(value: object) -> str:
    return require_own_directory(enroot_path(value))


def owned_directory(value: object) -> str:
    if not (is_personal(path := enroot_directory(value)) or "{gid}" in path):
        raise BadInput(
            "each user or team needs a directory of their own",
            "put $(id -u), $USER, $HOME or $(id -g) in its path",
        )
    return path


def our_directory(value: object) -> str:
    if "{" in (path := enroot_directory(value)):
        raise BadInput("this directory is root's and serves all users", "leave the user out of its path")
    return path
