"""A job script's #SBATCH lines, read as sbatch reads them, and the Slurm commands in its body."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from enroot_lifecycle.lint import flow
from enroot_lifecycle.site import shell
from enroot_lifecycle.stack.requests import MARK

DIRECTIVE = re.compile(r"[ \t]*#SBATCH\b(.*)")
# sbatch drops a backslash everywhere, and ends the line at an unquoted #, in the middle of a word too.
ARGUMENT = re.compile(r"""\s*((?:\\.|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\s"'#\\])+)""")
QUOTING = re.compile(r"""\\(.)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'""")
LAUNCHERS = ("srun", "sbatch", "salloc")
# The options that stand alone. Any other takes the next word, unless its value is joined to it.
FLAGS = re.compile(
    r"-[EHIkKlOQsuvWXZ]+|--(no-[\w-]*|bcast|compress|contiguous|disable-status|exact|exclusive|get-user-env"
    r"|hold|immediate|kill-on-bad-exit|label|multi-prog|nice|overcommit|overlap|oversubscribe|parsable"
    r"|preserve-env|propagate|pty|quiet|quit-on-interrupt|reboot|requeue|resv-ports|send-libs|spread-job"
    r"|test-only|unbuffered|use-min-nodes|verbose|whole|x11"
    r"|container-(entrypoint|entrypoint-log|mount-home|readonly|remap-root|writable))"
)
SHORT_NAMES = {"-a": "array", "-N": "nodes", "-w": "nodelist", "-r": "relative", "-x": "exclude"}
UNKNOWN = "?"  # the name of a word among the options whose value cannot be known


@dataclass(frozen=True)
class Option:
    name: str
    value: shell.Word
    directive: bool = False
    cut_off: str = ""  # what an unquoted # took from the value

    @property
    def literal(self) -> str | None:
        return None if self.value.expansions else self.value.text

    @property
    def line(self) -> int:
        return self.value.line

    @property
    def requests(self) -> list[str]:
        words = self.value.text.split() if self.name in ("comment", "extra") else []
        return [word for word in words if word.startswith(MARK)]


@dataclass(frozen=True, eq=False)
class Launch:
    """The header, or one command; each component of a heterogeneous job or step is one."""

    program: str
    options: dict[str, Option]
    background: bool = False
    beside: tuple["Launch", ...] = ()  # the steps that still run in the background when it starts


@dataclass
class Script:
    launches: list[Launch] = field(default_factory=list)
    commands: list[list[shell.Word]] = field(default_factory=list)  # with known variables replaced
    unread: list[tuple[int, str]] = field(default_factory=list)  # directives that sbatch passes over
    overridden: list[tuple[Option, Option]] = field(default_factory=list)  # each with the one that holds
    stray: list[shell.Word] = field(default_factory=list)  # beside a request, and part of no option

    @property
    def header(self) -> dict[str, Option]:
        return self.launches[0].options

    def options(self, *names: str) -> list[Option]:
        return [launch.options[name] for launch in self.launches for name in names if name in launch.options]


def read(text: str) -> Script:
    script = Script()
    _read_header(text, script)
    if not text.startswith("#!") or re.match(r"#!.*\b(ba|da|k|z)?sh\b", text):
        parsed = shell.Parser(text)
        if parsed.runaway:
            raise parsed.runaway
        runs = flow.follow(parsed.commands)
        script.commands = [run.words for run in runs]
        script.launches += _read_body(runs)
        # In a here-document or in quotes, a directive belongs to another script.
        script.unread = [(line, why) for line, why in script.unread if line in parsed.comment_lines]
    return script


def _read_header(text: str, script: Script) -> None:
    script.launches.append(Launch("#SBATCH", {}))
    first_command = 0
    for number, line in enumerate(text.split("\n"), 1):
        if not (directive := DIRECTIVE.match(line)):
            if not first_command and line.strip()[:1] not in ("", "#"):
                first_command = number
        elif first_command or not line.startswith("#"):
            why = f"follows the command on line {first_command}" if first_command else "is indented"
            if re.search(r"--container-|enroot:", line):
                script.unread.append((number, why))
        else:
            words, rest = _arguments(directive[1], number)
            if words and words[0].text.lower() in ("hetjob", "packjob"):
                script.launches.append(Launch("#SBATCH", {}))
                del words[0]
            requesting = any("enroot:" in word.text for word in words)
            for name, value in _pairs(words):
                options = script.launches[-1].options
                option = Option(name, value, True, "" if words else rest)
                if name in options:
                    script.overridden.append((options[name], option))
                options[name] = option
            script.stray += words[:1] if requesting else []


def _arguments(text: str, line: int) -> tuple[list[shell.Word], str]:
    words, end = [], 0
    while argument := ARGUMENT.match(text, end):
        plain = QUOTING.sub(lambda m: m[1] or re.sub(r"\\(.)", r"\1", m[2] or m[3] or ""), argument[1])
        words.append(shell.Word((plain,), line))
        end = argument.end()
    if text[end:].lstrip()[:1] in ("'", '"'):
        raise shell.Unreadable(line, "a quote is never closed")
    cut_off = re.match(r"#\S+", text[end:])
    return words, cut_off[0] if cut_off else ""


def _pairs(words: list[shell.Word]) -> Iterator[tuple[str, shell.Word]]:
    """Takes the options off the front of `words`. A flag's value is empty."""
    while words and words[0].text != "--" and (words[0].text.startswith("-") or _is_opaque(words[0])):
        word = words.pop(0)
        text = word.text
        name, joined = (
            (text.partition("=")[0], "=" in text) if text[:2] == "--" else (text[:2], len(text) > 2)
        )
        if _is_opaque(word):
            # The last word holds the command.
            yield from [(UNKNOWN, word)] if words else []
        elif FLAGS.fullmatch(text):
            yield name[2:], word.after(len(text))
        elif joined:
            yield SHORT_NAMES.get(name, name[2:]), word.after(len(name) + (text[:2] == "--"))
        elif words and not words[0].text.startswith("--"):
            yield SHORT_NAMES.get(name, name[2:]), words.pop(0)


def _is_opaque(word: shell.Word) -> bool:
    """It may be more options, or the command."""
    return bool(word.pieces) and len(word.expansions) == len(word.pieces)


def _read_body(runs: Sequence[flow.Run]) -> Iterator[Launch]:
    steps: dict[flow.Run, list[Launch]] = {}
    for run in runs:
        start = shell.command_start([word.text for word in run.words])
        words = run.words[start:]
        program = posixpath.basename(words.pop(0).text) if words else ""
        if program not in LAUNCHERS:
            continue
        inherited = _from_environment(run.environment, run.words[:start])
        beside = tuple(step for other in run.beside for step in steps.get(other, ()))
        while True:
            options = inherited | {name: Option(name, value) for name, value in _pairs(words)}
            launch = Launch(program, options, run.background, beside)
            if program == "srun":
                steps.setdefault(run, []).append(launch)
            yield launch
            texts = [word.text for word in words]
            if ":" not in texts:
                break
            del words[: texts.index(":") + 1]


def _from_environment(exported: dict[str, shell.Word], prefix: list[shell.Word]) -> dict[str, Option]:
    given = {m[1]: word.after(m.end()) for word in prefix if (m := shell.ASSIGNMENT.match(word.text))}
    return {
        name: Option(name, value)
        for variable, value in (exported | given).items()
        if (name := flow.PYXIS_VARIABLES.get(variable)) and value.text
    }
