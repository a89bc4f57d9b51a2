"""Tells the options of srun that choose a step's nodes from the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from enroot_lifecycle.errors import BadInput

SHORT = {
    "w": "nodelist",
    "F": "nodefile",
    "x": "exclude",
    "N": "nodes",
    "n": "ntasks",
    "r": "relative",
    "m": "distribution",
    "c": "cpus-per-task",
    "G": "gpus",
    "C": "constraint",
}
PLACING = {*SHORT.values(), "jobid", "het-group", "gres", "gpus-per-node", "gpus-per-task"}
PLACING |= {f"ntasks-per-{unit}" for unit in ("node", "gpu", "socket", "core")}
# Short options with no value, which may stand before another in one word.
FLAGS = "EHlOQsuvXZ"


@dataclass(frozen=True)
class Options:
    placement: dict[str, str]
    others: list[str]

    @property
    def placement_args(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self.placement.items()]


def split_options(options: Sequence[str], also: Mapping[str, str] | None = None) -> Options:
    """`also` has more options to count as placement, by their letters."""
    short = {**SHORT, **(also or {})}
    placing = PLACING | set(short.values())
    placement, others, words = {}, [], iter(options)
    for word in words:
        if word == ":":
            raise BadInput("one call cannot describe several components with ':'", "use --het-group")
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            # srun takes any unambiguous start of a name.
            starting_so = [full for full in placing if len(name) > 3 and full.startswith(name)]
            meant = [name] if name in placing else starting_so
            name, flags = meant[0] if len(meant) == 1 else "", ""
        else:
            rest = word[1:].lstrip(FLAGS) if word.startswith("-") else ""
            name, value, flags = short.get(rest[:1], ""), rest[1:], word[: -len(rest)]
        if not name:
            others.append(word)
            continue
        if len(flags) > 1:
            others.append(flags)
        placement[name] = value or next(words, "")
        if not placement[name]:
            raise BadInput(f"{word} needs a value", "see srun --help")
    return Options(placement, others)
