"""Every kind of finding that `lint` has, by its id."""

from collections.abc import Iterator

from enroot_lifecycle.site.finding import critical, warning
from enroot_lifecycle.stack import requests

# What a check gives: the id, the line and the message.
Found = Iterator[tuple[str, int, str]]

PROBLEMS = {
    "script-encoding": critical(
        "sbatch refuses the script", "save it with Unix line ends, and no byte-order mark"
    ),
    "stray-blank": critical(
        "options are lost, or the command is not found", "end the line at the backslash, and use plain spaces"
    ),
    "directive-ignored": critical(
        "the job runs without its container", "move the line above the first command, to column 1"
    ),
    "image-cut-off": critical("the wrong image is pulled", "put the value in quotes, or write \\#"),
    "image-not-a-path": critical("401 from Docker Hub", "start a file's path with ./ or /"),
    "variable-dropped": warning(
        "the setting has no effect on any step", "remove it; only the admin can set it, in enroot.conf"
    ),
    "request-malformed": critical("no container is made, and steps that name it fail", requests.SYNTAX),
    "request-cut-off": critical(
        "the prolog asks for the wrong image", "put the value in quotes, or write \\#"
    ),
    "request-unquoted": critical("sbatch refuses the script", "put the whole value in quotes"),
    "request-overridden": critical(
        "no container is made, and steps that name it fail",
        "put all requests in one quoted value, with blanks between them",
    ),
    "directive-variable": critical(
        "Pyxis gets the variable's name, not its value", "give the option to srun, where the shell expands it"
    ),
    "variable-quoted": critical(
        "Pyxis gets the variable's name, not its value",
        "use double quotes; where a launcher adds the quotes, export PYXIS_CONTAINER_NAME or the like",
    ),
    "label-as-name": critical(
        "the step finds no such container", "use --container-name=LABEL_$SLURM_JOB_ID:no_exec"
    ),
    "name-unknown": warning(
        "the step finds no such container", "correct the name, or give the step a --container-image"
    ),
    "name-prefix": warning(
        "the step does not get the container that enroot lists under that name",
        "write pyxis_NAME for enroot, and NAME for --container-name",
    ),
    "name-hides-image": warning(
        "once a node has that container, Pyxis ignores the image, and later jobs run the old one",
        "put $SLURM_JOB_ID in the name; to keep the container, give the image only to the job that makes it",
    ),
    "array-fixed-name": warning(
        "tasks on one node join each other's namespaces, and lose their GPUs",
        "put $SLURM_JOB_ID in the name, or add :no_exec to share only the files",
    ),
    "shared-name": warning(
        "a step joins the one that runs, and gets that one's mounts and GPUs in place of its own",
        "add :no_exec to the name, or :exec if joining is meant",
    ),
    "gpu-binding": warning("`No devices found.` in all tasks but one", "turn ENROOT_RESTRICT_DEV off"),
}
