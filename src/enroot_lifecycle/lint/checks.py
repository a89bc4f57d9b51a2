"""Checks a job script. What depends on a value that the script does not show is left alone."""

import re
from pathlib import Path

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.lint import job_script
from enroot_lifecycle.lint import names as lint_names
from enroot_lifecycle.lint.job_script import Option, Script
from enroot_lifecycle.lint.names import Found
from enroot_lifecycle.site import rooted, shell
from enroot_lifecycle.site.finding import Finding, Problem
from enroot_lifecycle.site.includes import BYTE_ORDER_MARK
from enroot_lifecycle.stack import requests
from enroot_lifecycle.text import shorten

ENCODING = Problem(
    "script-encoding",
    "critical",
    "sbatch refuses the script",
    "save it with Unix line ends, and no byte-order mark",
)
BLANK = Problem(
    "stray-blank",
    "critical",
    "options are lost, or the command is not found",
    "end the line at the backslash, and use plain spaces",
)
UNREAD = Problem(
    "directive-ignored",
    "critical",
    "the job runs without its container",
    "move the line above the first command, to column 1",
)
IMAGE_CUT = Problem(
    "image-cut-off", "critical", "the wrong image is pulled", "put the value in quotes, or write \\#"
)
BARE_FILE = Problem("image-not-a-path", "critical", "401 from Docker Hub", "start a file's path with ./ or /")
DROPPED = Problem(
    "variable-dropped",
    "warning",
    "the setting has no effect on any step",
    "remove it; only the admin can set it, in enroot.conf",
)
MALFORMED = Problem(
    "request-malformed", "critical", "no container is made, and steps that name it fail", requests.SYNTAX
)
REQUEST_CUT = Problem(
    "request-cut-off",
    "critical",
    "the prolog asks for the wrong image",
    "put the value in quotes, or write \\#",
)
UNQUOTED = Problem(
    "request-unquoted", "critical", "sbatch refuses the script", "put the whole value in quotes"
)
LOST = Problem(
    "request-overridden",
    "critical",
    "no container is made, and steps that name it fail",
    "put all requests in one quoted value, with blanks between them",
)
UNEXPANDED = Problem(
    "directive-variable",
    "critical",
    "Pyxis gets the variable's name, not its value",
    "give the option to srun, where the shell expands it",
)
QUOTED = Problem(
    "variable-quoted",
    "critical",
    "Pyxis gets the variable's name, not its value",
    "use double quotes; where a launcher adds the quotes, export PYXIS_CONTAINER_NAME or the like",
)
BINDING = Problem(
    "gpu-binding", "warning", "`No devices found.` in all tasks but one", "turn ENROOT_RESTRICT_DEV off"
)
PROBLEMS = (
    ENCODING,
    BLANK,
    UNREAD,
    IMAGE_CUT,
    BARE_FILE,
    DROPPED,
    MALFORMED,
    REQUEST_CUT,
    UNQUOTED,
    LOST,
    UNEXPANDED,
    QUOTED,
    *lint_names.PROBLEMS,
    BINDING,
)

DROPPED_VARIABLE = re.compile(
    r"(ENROOT_((LIBRARY|SYSCONF|RUNTIME|CACHE|DATA|TEMP)_PATH"
    r"|ZSTD_OPTIONS|TRANSFER_RETRIES|CONNECT_TIMEOUT|MAX_CONNECTIONS|ALLOW_HTTP))(=|$)"
)
RUNS_ENROOT = re.compile(
    r"\benroot(-lifecycle)? (create|digest|ensure|export|import|list|load|once|pull|remove|srun|start)\b"
)
NO_BREAK_SPACE = re.compile(r"(#SBATCH|\bsrun|--container-[a-z-]{1,20})\xa0|\xa0--container-")
VARIABLE = re.compile(r"\$[\w{(]|`")
# sbatch replaces %j and the like only in the names of its own files.
NOT_FOR_SBATCH = re.compile(rf"{VARIABLE.pattern}|^~|%[AaJjNux]")


def check_file(path: str) -> list[Finding]:
    text = rooted.read_text(Path("/"), str(Path(path).absolute()))
    if not text.strip():
        raise BadInput(f"{path}: is empty", "check that this is the right file")
    try:
        script = job_script.read(text.removeprefix(BYTE_ORDER_MARK).replace("\r\n", "\n"))
    except shell.Unreadable as error:
        raise BadInput(f"{path}:{error.line}: {error.message}", error.hint) from None
    except BadInput as error:
        raise BadInput(f"{path}: {error.message}", error.hint) from None
    found = [*_encoding(text), *_blanks(text, script), *(each for check in CHECKS for each in check(script))]
    findings = (problem.at(path, line, shorten(message, 400)) for problem, line, message in found)
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.line or 0)


def _encoding(text: str) -> Found:
    if text.startswith(BYTE_ORDER_MARK):
        yield ENCODING, 1, "the file starts with a byte-order mark"
    elif "\r\n" in text:
        yield ENCODING, text.count("\n", 0, text.index("\r\n")) + 1, "the line ends in CRLF"


def _blanks(text: str, script: Script) -> Found:
    """What an editor does not show, and text from a web page often has."""
    launches = [words for words in script.commands if any(w.text in job_script.LAUNCHERS for w in words)]
    cut_short = {word.line for words in launches for word in words if {" ", "\t"} & set(word.pieces)}
    for number, line in enumerate(text.split("\n"), 1):
        if number in cut_short and re.search(r"\\[ \t]+(#|\r?$)", line):
            yield BLANK, number, "a blank follows the backslash, so the command ends on this line"
        elif NO_BREAK_SPACE.search(line if line.startswith("#SBATCH") else line.partition("#")[0]):
            yield BLANK, number, "a no-break space stands between options"


def _unread(script: Script) -> Found:
    for line, why in script.unread:
        yield UNREAD, line, f"sbatch passes over this line, since it {why}"


def _bare_file(image: str, line: int) -> Found:
    if re.fullmatch(r"[^/.$`][^#:]*\.(sqsh|sqfs|squashfs)", image):
        path = f"$HOME{image[1:]}" if image.startswith("~/") else f"./{image}"
        yield BARE_FILE, line, f"{image} is taken for an image in a registry; write {path}"


def _images(script: Script) -> Found:
    for option in script.options("container-image"):
        if option.cut_off:
            yield IMAGE_CUT, option.line, f"sbatch drops {option.cut_off}, and keeps {option.literal}"
        elif not (option.directive and NOT_FOR_SBATCH.search(option.value.text)):
            yield from _bare_file(option.value.text, option.line)


def _requests(script: Script) -> Found:
    for option in script.options("comment", "extra"):
        text, line = option.literal or "", option.line
        if option.cut_off and (option.requests or requests.MARK in option.cut_off):
            yield REQUEST_CUT, line, f"sbatch drops {option.cut_off}, and keeps {text}"
            continue
        made, refusals = requests.read_requests({f"SLURM_JOB_{option.name.upper()}": text}, 0, [])
        for refusal in refusals:
            yield MALFORMED, line, f"{refusal.message}; {refusal.hint}"
        for request in made:
            if request.image.startswith("~") or "$" in request.image:
                yield MALFORMED, line, f"nothing expands a variable or ~ in {request.image}"
            elif ",enroot:" in request.image or ";enroot:" in request.image:
                yield MALFORMED, line, f"only a blank separates requests: {request.image}"
            else:
                yield from _bare_file(request.image, line)


def _lost_requests(script: Script) -> Found:
    for stray in script.stray:
        yield UNQUOTED, stray.line, f"sbatch takes {stray.text} for an argument of its own"
    for earlier, later in script.overridden:
        for word in earlier.requests:
            if word not in later.requests:
                yield LOST, earlier.line, f"--{later.name} on line {later.line} replaces {word}"


def _unexpanded(script: Script) -> Found:
    given = [option for launch in script.launches for option in launch.options.values()]
    for option in given + [earlier for earlier, _ in script.overridden]:
        if option.directive and option.name.startswith("container-"):
            for text in filter(NOT_FOR_SBATCH.search, _taken_literally(option)):
                yield UNEXPANDED, option.line, f"sbatch expands nothing in {text}"


def _quoted(script: Script) -> Found:
    for option in script.options(
        *(f"container-{name}" for name in ("image", "mounts", "name", "save", "workdir"))
    ):
        if not option.directive:
            for text in filter(VARIABLE.search, _taken_literally(option)):
                yield QUOTED, option.line, f"quotes keep the shell from expanding {text}"


def _taken_literally(option: Option) -> list[str]:
    text = "".join("…" if isinstance(piece, shell.Expansion) else piece for piece in option.value.pieces)
    if option.name != "container-mounts":
        return [text]
    # enroot passes a mount through a shell, so a variable works in a target that Pyxis takes for a path.
    mounts = [mount.split(":") for mount in text.split(",")]
    return [
        path for source, *rest in mounts for path in [source, *(p for p in rest[:1] if p[:1] not in "./")]
    ]


def _dropped_variables(script: Script) -> Found:
    # A script that runs enroot itself has a use for them.
    if any(RUNS_ENROOT.search(" ".join(word.text for word in words)) for words in script.commands):
        return
    for words in script.commands:
        texts = [word.text for word in words]
        launch = next((at for at, text in enumerate(texts) if text in job_script.LAUNCHERS), 0)
        for word in words[: None if texts[:1] == ["export"] else launch]:
            if match := DROPPED_VARIABLE.match(word.text):
                yield DROPPED, word.line, f"Pyxis drops {match[1]} from a job's environment"
    for option in script.options("export"):
        for match in filter(None, map(DROPPED_VARIABLE.match, option.value.text.split(","))):
            yield DROPPED, option.line, f"Pyxis drops {match[1]} from a job's environment"


def _binding(script: Script) -> Found:
    exports = [words for words in script.commands if words and words[0].text == "export"]
    if any(re.fullmatch(r"ENROOT_RESTRICT_DEV=(y|yes|true|1)", w.text) for words in exports for w in words):
        for option in script.options("gpus-per-task", "gpu-bind"):
            if option.literal != "none":
                yield BINDING, option.line, f"--{option.name} is used with ENROOT_RESTRICT_DEV on"


CHECKS = (
    _unread,
    _images,
    _requests,
    _lost_requests,
    _unexpanded,
    _quoted,
    _dropped_variables,
    *lint_names.CHECKS,
    _binding,
)
