"""Works out what `enroot-lifecycle srun` runs, and makes its containers first where no service does."""

import json
from collections.abc import Sequence
from itertools import pairwise

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.job import commands, placement, steps
from enroot_lifecycle.job.placement import Component
from enroot_lifecycle.provision import client
from enroot_lifecycle.stack.reference import absolute
from enroot_lifecycle.stack.srun import split_options

IMAGE_OPTION = "--container-image"
# Has the wrapper run `ensure` for a step, on whichever nodes Slurm gives it.
ENSURE_VARIABLE = "ENROOT_LIFECYCLE_ENSURE"
# How sbatch hands a plugin's option to a node. Pyxis before 0.21 ignores PYXIS_CONTAINER_NAME, and would run
# the command outside any container.
OPTION_VARIABLE = "_SLURM_SPANK_OPTION_pyxis_container_"


class Launch:
    """One container and the options of the step that runs in it. A heterogeneous step has several."""

    def __init__(
        self, image: str, label: str | None, options: Sequence[str], cluster_args: Sequence[str] = ()
    ) -> None:
        self.image, self.options, self.cluster_args = absolute(image), options, cluster_args
        self.label = commands.default_label(self.image) if label is None else label
        self.components, self.name_id = placement.components_of(options)
        self.name = commands.container_name(self.image, self.name_id, self.label)

    def ensure_args(self, component: Component) -> list[str]:
        args = [*commands.ensure_args(self.image, component.job, self.label), *self.cluster_args]
        return args if self.name_id == component.job else [*args, f"--name-id={self.name_id}"]

    def ensure(self) -> list[str]:
        """Make the container by a step that is laid out like the real one. Returns that one's options."""
        outcome = steps.run((c.options, [*steps.SELF, *self.ensure_args(c)]) for c in self.components)
        if outcome.status or not outcome.replies:
            raise outcome.failure(f"cannot make {self.name} on every node")
        return placement.pinned(self.options, {node for node, _ in outcome.replies})


def parse(
    options: Sequence[str], image: str | None, label: str | None, cluster_args: Sequence[str]
) -> list[Launch]:
    """One for each group of options between colons. One with no image has that of the one before."""
    groups: list[list[str]] = [[]]
    for word in options:
        if word == ":":
            groups.append([])
        else:
            groups[-1] += word.split("=", 1) if word.startswith(f"{IMAGE_OPTION}=") else [word]
    found = []
    for number, words in enumerate(groups):
        while IMAGE_OPTION in words[:-1]:
            at = words.index(IMAGE_OPTION)
            image = words[at + 1]
            del words[at : at + 2]
        if not image:
            raise BadInput("there is no image", f"give --image or {IMAGE_OPTION}")
        if len(groups) > 1 and "het-group" not in split_options(words).placement:
            words.append(f"--het-group={number}")
        found.append(Launch(image, label or None, words, cluster_args))
    return found


def has_service() -> bool:
    """Whether this node has the wrapper and the service. The job's other nodes are taken to be alike."""
    try:
        return bool(client.ask("ping")[1])
    except client.Unserved:
        return False


def for_the_wrapper(launches: Sequence[Launch]) -> str:
    """The value of ENSURE_VARIABLE."""
    return json.dumps([[c.job, on.image, on.label, on.name_id] for on in launches for c in on.components])


def srun_line(
    launches: Sequence[Launch],
    options: Sequence[Sequence[str]],
    command: Sequence[str],
    with_image: bool = False,
) -> list[str]:
    """With the image, Pyxis can make the container on a node that lacks the wrapper after all."""
    line, are_alike = ["srun"], len({(each.image, each.name) for each in launches}) == 1
    for each, own in zip(launches, options, strict=True):
        if are_alike:
            image = [f"{IMAGE_OPTION}={each.image}"] if with_image else []
            line += [*own, *image, *commands.container_args(each.name)]
        else:
            line += [*own, _export_option(each, own, with_image and "," not in each.image)]
        line += [*command, ":"]
    return line[:-1]


def _export_option(launch: Launch, options: Sequence[str], with_image: bool) -> str:
    """Pyxis's options can have only one value in a whole srun, but each component has its own variables."""
    words = [
        part for word in options for part in (word.split("=", 1) if word.startswith("--export=") else [word])
    ]
    *_, exported = ["ALL", *(value for option, value in pairwise(words) if option == "--export")]
    variables = [] if exported == "NONE" else [exported]
    variables.append(f"{OPTION_VARIABLE}name={launch.name}:no_exec")
    if with_image:
        variables.append(f"{OPTION_VARIABLE}image={launch.image}")
    return f"--export={','.join(variables)}"
