"""Checks a job script. What depends on a value that the script does not show is left alone."""

import re
from pathlib import Path

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.lint import job_script, names
from enroot_lifecycle.lint.job_script import Option, Script
from enroot_lifecycle.lint.problems import PROBLEMS, Found
from enroot_lifecycle.site import rooted, shell
from enroot_lifecycle.site.finding import Finding
from enroot_lifecycle.site.includes import BYTE_ORDER_MARK
from enroot_lifecycle.stack import requests
from enroot_lifecycle.text import shorten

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
    findings = []
    for id, line, message in sorted(dict.fromkeys(found), key=lambda each: each[1]):
        severity, symptom, fix = PROBLEMS[id]
        findings.append(Finding(id, severity, path, line, shorten(message, 400), symptom, fix))
    return findings


def _encoding(text: str) -> Found:
    if text.startswith(BYTE_ORDER_MARK):
        yield "script-encoding", 1, "the file starts with a byte-order mark"
    elif "\r\n" in text:
        yield "script-encoding", text.count("\n", 0, text.index("\r\n")) + 1, "the line ends in CRLF"


def _blanks(text: str, script: Script) -> Found:
    """What an editor does not show, and text from a web page often has."""
    launches = [words for words in script.commands if any(w.text in job_script.LAUNCHERS for w in words)]
    cut_short = {word.line for words in launches for word in words if {" ", "\t"} & set(word.pieces)}
    for number, line in enumerate(text.split("\n"), 1):
        if number in cut_short and re.search(r"\\[ \t]+(#|\r?$)", line):
            yield "stray-blank", number, "a blank follows the backslash, so the command ends on this line"
        elif NO_BREAK_SPACE.search(line if line.startswith("#SBATCH") else line.partition("#")[0]):
            yield "stray-blank", number, "a no-break space stands between options"


def _unread(script: Script) -> Found:
    for line, why in script.unread:
        yield "directive-ignored", line, f"sbatch passes over this line, since it {why}"


def _bare_file(image: str, line: int) -> Found:
    if re.fullmatch(r"[^/.$`][^#:]*\.(sqsh|sqfs|squashfs)", image):
        path = f"$HOME{image[1:]}" if image.startswith("~/") else f"./{image}"
        yield "image-not-a-path", line, f"{image} is taken for an image in a registry; write {path}"


def _images(script: Script) -> Found:
    for option in script.options("container-image"):
        if option.cut_off:
            yield "image-cut-off", option.line, f"sbatch drops {option.cut_off}, and keeps {option.literal}"
        elif not (option.directive and NOT_FOR_SBATCH.search(option.value.text)):
            yield from _bare_file(option.value.text, option.line)


def _requests(script: Script) -> Found:
    for option in script.options("comment", "extra"):
        text, line = option.literal or "", option.line
        if option.cut_off and (option.requests or requests.MARK in option.cut_off):
            yield "request-cut-off", line, f"sbatch drops {option.cut_off}, and keeps {text}"
            continue
        made, refusals = requests.read_requests({f"SLURM_JOB_{option.name.upper()}": text}, 0, [])
        for refusal in refusals:
            yield "request-malformed", line, refusal.with_hint
        for request in made:
            if request.image.startswith("~") or "$" in request.image:
                yield "request-malformed", line, f"nothing expands a variable or ~ in {request.image}"
            elif ",enroot:" in request.image or ";enroot:" in request.image:
                yield "request-malformed", line, f"only a blank separates requests: {request.image}"
            else:
                yield from _bare_file(request.image, line)


def _lost_requests(script: Script) -> Found:
    for stray in script.stray:
        yield "request-unquoted", stray.line, f"sbatch takes {stray.text} for an argument of its own"
    for earlier, later in script.overridden:
        for word in earlier.requests:
            if word not in later.requests:
                message = f"--{later.name} on line {later.line} replaces {word}"
                yield "request-overridden", earlier.line, message


def _unexpanded(script: Script) -> Found:
    given = [option for launch in script.launches for option in launch.options.values()]
    for option in given + [earlier for earlier, _ in script.overridden]:
        if option.directive and option.name.startswith("container-"):
            for text in filter(NOT_FOR_SBATCH.search, _taken_literally(option)):
                yield "directive-variable", option.line, f"sbatch expands nothing in {text}"


def _quoted(script: Script) -> Found:
    kinds = ("image", "mounts", "name", "save", "workdir")
    for option in script.options(*(f"container-{kind}" for kind in kinds)):
        if not option.directive:
            for text in filter(VARIABLE.search, _taken_literally(option)):
                yield "variable-quoted", option.line, f"quotes keep the shell from expanding {text}"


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
                yield "variable-dropped", word.line, f"Pyxis drops {match[1]} from a job's environment"
    for option in script.options("export"):
        for match in filter(None, map(DROPPED_VARIABLE.match, option.value.text.split(","))):
            yield "variable-dropped", option.line, f"Pyxis drops {match[1]} from a job's environment"


def _binding(script: Script) -> Found:
    exports = [words for words in script.commands if words and words[0].text == "export"]
    if any(re.fullmatch(r"ENROOT_RESTRICT_DEV=(y|yes|true|1)", w.text) for words in exports for w in words):
        for option in script.options("gpus-per-task", "gpu-bind"):
            if option.literal != "none":
                yield "gpu-binding", option.line, f"--{option.name} is used with ENROOT_RESTRICT_DEV on"


CHECKS = (
    _unread,
    _images,
    _requests,
    _lost_requests,
    _unexpanded,
    _quoted,
    _dropped_variables,
    *names.CHECKS,
    _binding,
)
