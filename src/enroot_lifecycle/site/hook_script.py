"""What a site's shell hook does, as far as its text tells: its commands, with their arguments filled in."""

import itertools
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.site import rooted, shell

UNKNOWN = "\ufffd"
MAX_VALUES = 16
MAX_VALUE_LENGTH = 4096
MAX_DEPTH = 8
SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
SOURCES = (".", "source")
DECLARATIONS = ("declare", "export", "local", "readonly")
# In the fields of a path template.
JOB_VARIABLES = {
    **dict.fromkeys(["SLURM_JOB_UID", "SLURM_UID", "UID", "EUID"], "{uid}"),
    **dict.fromkeys(["SLURM_JOB_USER", "USER"], "{user}"),
    "SLURM_JOB_GID": "{gid}",
    "HOME": "{home}",
}


@dataclass(frozen=True)
class Action:
    """A word that may have several values, as in a loop, gives an argument for each."""

    program: str
    arguments: list[str]
    line: int
    piped: bool = False
    alone: bool = False  # nothing reads its status or output, though `set -e` may act on it

    @property
    def name(self) -> str:
        return posixpath.basename(self.program)

    @property
    def operands(self) -> list[str]:
        return [argument for argument in self.arguments if not argument.startswith("-")]


def read_actions(root: Path, path: str) -> list[Action]:
    """Empty for what is not a shell script that we can read."""
    try:
        text = rooted.read_text(root, path)
        if text.startswith("#!") and not re.match(rf"#!.*\b({'|'.join(SHELLS)})\b", text):
            return []
        script = _Script(path)
        script.run(text, 0, 0)
    except BadInput:
        return []
    return script.actions


class _Script:
    def __init__(self, path: str) -> None:
        self.actions: list[Action] = []
        self.variables = {name: [value] for name, value in {**JOB_VARIABLES, "0": path}.items()}
        self.variables["BASH_SOURCE"] = [path]

    def run(self, text: str, line: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise BadInput("the script nests too deeply")
        in_condition = in_brackets = False
        for command in shell.commands(text):
            for keyword in command.words[: len(command.words) - len(command.plain_words)]:
                if keyword.text in ("if", "elif", "while", "until", "then", "do"):
                    in_condition = keyword.text not in ("then", "do")
            alone = not (depth or in_condition or command.ending in ("|", "||", "&&"))
            at = line or (command.words or command.outputs)[0].line
            words = [self.values(word, at, depth) for word in command.plain_words]
            # An && or || between [[ and ]] starts no command.
            if not in_brackets:
                self.perform(words, at, command.ending == "|", alone, depth)
            in_brackets = (in_brackets or words[:1] == [["[["]]) and ["]]"] not in words
            for output in command.outputs:
                self.actions.append(Action(">", self.values(output, at, depth), at))

    def perform(self, words: list[list[str]], line: int, piped: bool, alone: bool, depth: int) -> None:
        while words:
            first = words[0][0]
            name = posixpath.basename(first)
            runs_file = name in SHELLS and ["-c"] not in words and any(w[0][:1] != "-" for w in words[1:])
            if assignment := shell.ASSIGNMENT.match(first):
                self.variables[assignment[1]] = [value[assignment.end() :] for value in words.pop(0)]
            elif name in DECLARATIONS or name in shell.WRAPPERS or runs_file:
                del words[0]
                while words and re.match(r"-|\d", option := words[0][0]):
                    del words[: 2 if option in shell.WRAPPERS.get(name, ("-o",) if runs_file else ()) else 1]
            else:
                break
        if not words:
            return
        arguments = list(itertools.chain(*words[1:]))
        if name == "for" and arguments[1:2] == ["in"]:
            self.variables[arguments[0]] = arguments[2 : 2 + MAX_VALUES] or [UNKNOWN]
        elif name in (*SHELLS, "su") and "-c" in arguments[:-1]:
            self.run(arguments[arguments.index("-c") + 1], line, depth + 1)
        elif name in SOURCES and words[1:]:
            self.actions += [Action(name, [file], line) for file in words[1]]
        else:
            self.actions += [Action(program, arguments, line, piped, alone) for program in words[0]]

    def values(self, word: shell.Word, line: int, depth: int) -> list[str]:
        choices = [
            self.expand(piece, line, depth) if isinstance(piece, shell.Expansion) else [piece]
            for piece in word.pieces
        ]
        values = map("".join, itertools.islice(itertools.product(*choices), MAX_VALUES))
        return [value if len(value) <= MAX_VALUE_LENGTH else UNKNOWN for value in values]

    def expand(self, expansion: shell.Expansion, line: int, depth: int) -> list[str]:
        if expansion.script is None:
            name = "BASH_SOURCE" if expansion == "${BASH_SOURCE[0]}" else expansion.variable or ""
            # An unknown value keeps its variable's name, which often tells what it holds.
            return self.variables.get(name, [UNKNOWN + name])
        before = len(self.actions)
        self.run(expansion.script, line, depth + 1)
        if len(self.actions) == before:
            return [UNKNOWN]
        last = self.actions[-1]
        if last.name in ("echo", "readlink", "realpath") and last.operands:
            return last.operands[:MAX_VALUES]
        if last.name == "dirname" and last.operands:
            return [posixpath.dirname(operand) for operand in last.operands[:MAX_VALUES]]
        if last.name in ("id", "whoami"):
            options = "".join(argument for argument in last.arguments if argument.startswith("-"))
            fields = {"": "{user}", "u": "{uid}", "g": "{gid}", "nu": "{user}"}
            return [fields.get("".join(sorted(options.replace("-", ""))), UNKNOWN)]
        return [UNKNOWN]
