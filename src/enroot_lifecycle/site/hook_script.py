"""What a site's shell hook does, as far as its text tells: its commands, with their arguments filled in."""

import itertools
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.site import rooted, shell

UNKNOWN = "\ufffd"
MAX_VALUES = 16
MAX_VALUE_LENGTH = 4096
MAX_DEPTH = 8
SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
SOURCES = (".", "source")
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


def _joined(choices: Iterable[list[str]]) -> list[str]:
    values = map("".join, itertools.islice(itertools.product(*choices), MAX_VALUES))
    return [value if len(value) <= MAX_VALUE_LENGTH else UNKNOWN for value in values]


class _Script:
    def __init__(self, path: str) -> None:
        self.actions: list[Action] = []
        self.variables = {name: [value] for name, value in {**JOB_VARIABLES, "0": path}.items()}
        self.variables["BASH_SOURCE"] = [path]

    def run(self, text: str, line: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise BadInput("the script nests too deeply")
        self.walk(shell.Parser(text).commands, line, depth, tested=bool(depth))

    def walk(self, commands: list[shell.Command], line: int, depth: int, tested: bool) -> None:
        """Every branch and every function's body once, in the order of the text."""
        for command in commands:
            at, words = line or command.line, command.words
            values = [self.values(word, at, depth) for word in words]
            if command.opener == "for" and values[1:2] == [["in"]]:
                self.variables[words[0].text] = [*itertools.chain(*values[2:])][:MAX_VALUES] or [UNKNOWN]
            elif command.function or command.opener in ("case", "for", "select"):
                # What these do is not followed, so the script does more than we can tell.
                self.actions.append(Action(command.function or command.opener, [], at))
            elif words and not words[0].text.startswith("$(("):
                alone = not (tested or command.tested or command.ending in ("|", "||", "&&"))
                self.perform(words, values, Action("", [], at, command.ending == "|", alone), depth)
            for branch in command.branches:
                self.walk(branch, line, depth, tested or command.tested)
            self.actions += [Action(">", self.values(output, at, depth), at) for output in command.outputs]

    def perform(self, words: list[shell.Word], values: list[list[str]], action: Action, depth: int) -> None:
        """`action` lacks the program and its arguments."""
        texts = [each[0] for each in values]
        start = len(words) if texts[0] in shell.DECLARATIONS else shell.command_start(texts)
        for word, choices in zip(words[:start], values, strict=False):
            self.assign(word, choices, action.line, depth)
        if start >= len(words):
            return
        name, arguments = posixpath.basename(texts[start]), list(itertools.chain(*values[start + 1 :]))
        operands = [
            at for at in range(start + 1, len(words)) if texts[at][:1] != "-" and texts[at - 1] != "-o"
        ]
        if name in (*SHELLS, "su") and "-c" in arguments[:-1]:
            self.run(arguments[arguments.index("-c") + 1], action.line, depth + 1)
        elif name in SOURCES and arguments:
            self.actions += [Action(name, [file], action.line) for file in values[start + 1]]
        else:
            start = operands[0] if name in SHELLS and operands else start
            arguments = list(itertools.chain(*values[start + 1 :]))
            self.actions += [replace(action, program=each, arguments=arguments) for each in values[start]]

    def assign(self, word: shell.Word, choices: list[str], line: int, depth: int) -> None:
        """An array is a variable that may have any of its items' values."""
        if not (match := shell.ASSIGNMENT.match(choices[0])):
            return
        name, index, appending = match.groups()
        before = self.variables.get(name, [UNKNOWN + name]) if appending or index else []
        values = [choice[match.end() :] for choice in choices]
        if word.items is not None:
            values = before + [value for item in word.items for value in self.values(item, line, depth)]
        else:
            values = _joined([before, values]) if appending else before + values
        self.variables[name] = values[:MAX_VALUES]

    def values(self, word: shell.Word, line: int, depth: int) -> list[str]:
        return _joined(
            self.expand(piece, line, depth) if isinstance(piece, shell.Expansion) else [piece]
            for piece in word.pieces
        )

    def expand(self, expansion: shell.Expansion, line: int, depth: int) -> list[str]:
        if expansion.script is None:
            item = re.fullmatch(r"\$\{(\w+)\[[^]]*\]\}", expansion)
            name = item[1] if item else expansion.variable or ""
            # An unknown value keeps its variable's name, which often tells what it holds.
            return self.variables.get(name) or [UNKNOWN + name]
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
