"""A job's id as squeue and sacct show it."""

import re
from typing import NamedTuple

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.text import shorten

NUMBER = "(0|[1-9][0-9]{0,9})"
SHOWN = re.compile(
    rf"(?!0){NUMBER}(?:_{NUMBER}|\+{NUMBER})?(?:\.(?:[0-9]+(?:\+[0-9]+)?|batch|extern|interactive))?"
)


class ShownId(NamedTuple):
    """Hooks know a task of an array, and a component of a heterogeneous job, by an id of its own."""

    number: int
    task: int | None = None
    component: int | None = None

    def __str__(self) -> str:
        if self.task is not None:
            return f"{self.number}_{self.task}"
        return str(self.number) if self.component is None else f"{self.number}+{self.component}"


def parse(text: str) -> ShownId:
    """A step stands for its job."""
    if not (match := SHOWN.fullmatch(text.strip())):
        raise BadInput(
            f"{shorten(text, 80)!r} is not the id of one job",
            "write it as Slurm does: 123, 123_4, 123+1 or 123.0",
        )
    task, component = (None if each is None else int(each) for each in match.groups()[1:])
    return ShownId(int(match[1]), task, component)
