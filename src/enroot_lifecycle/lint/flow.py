"""Follows a shell script from top to bottom, through its branches, loops and functions. It runs nothing."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from enroot_lifecycle.lint.variables import ARGUMENTS, Value, Variables
from enroot_lifecycle.site.shell import ASSIGNMENT, DECLARATIONS, LOOPS, MAX_NESTING, Command, Word

# Loops in loops, and functions that call functions, multiply the work. Past this many words, a
# loop is read once and no call is followed.
MAX_REPEATED_WORDS = 50_000
MAX_ROUNDS = 8
MAX_RUNNING = 20
# Pyxis takes an option that is not given from its variable, since 0.21.
PYXIS_VARIABLES = {
    f"PYXIS_CONTAINER_{name.upper()}": f"container-{name}" for name in ("image", "mounts", "name")
}
# These set the variables that they name, to values that the script does not show.
SETTERS = ("getopts", "let", "mapfile", "read", "readarray")


@dataclass(frozen=True, eq=False)
class Run:
    """One run of a command. A command in a loop or a function has several."""

    words: list[Word]
    environment: dict[str, Word]  # those of Pyxis's variables that are exported
    background: bool
    beside: tuple["Run", ...]  # earlier runs of srun that nothing has waited for


def follow(commands: Sequence[Command]) -> list[Run]:
    walker = _Walker()
    walker.walk(commands)
    # A trap may call them, at any time.
    for name in list(walker.functions):
        if name not in walker.called:
            walker.variables.forget_all()
            walker.running = []
            walker.call(name, None)
    return walker.runs


class _Walker:
    def __init__(self) -> None:
        self.variables = Variables()
        self.exported: set[str] = set()
        self.functions: dict[str, Command] = {}
        self.called: set[str] = set()
        self.calls: list[dict[str, Value | None]] = []  # what each call's locals hide
        self.runs: list[Run] = []
        self.steps: list[Run] = []
        self.running: list[Run] = []
        self.background = False
        self.words = self.depth = 0

    def walk(self, commands: Sequence[Command]) -> None:
        self.depth += 1
        pipeline: list[Command] = []
        optional = False
        for command in commands:
            pipeline.append(command)
            if command.ending == "|" and command is not commands[-1]:
                continue
            if command.ending == "&":
                self.in_background(pipeline)
            elif len(pipeline) > 1:
                self.in_subshell(pipeline)
            elif optional:
                self.branch([[replace(command, ending="")]])
            else:
                self.visit(command)
            pipeline, optional = [], command.ending in ("&&", "||")
        self.depth -= 1

    def in_subshell(self, commands: Iterable[Command]) -> None:
        with self.variables.apart():
            for command in commands:
                self.visit(command)

    def in_background(self, commands: Iterable[Command]) -> None:
        running, background, first = self.running, self.background, len(self.steps)
        self.background = True
        self.in_subshell(commands)
        self.running, self.background = (running + self.steps[first:])[-MAX_RUNNING:], background

    def visit(self, command: Command) -> None:
        if command.function:
            self.functions[command.function] = replace(command, function="")
        elif not command.opener:
            self.execute(command.words)
        elif command.opener in LOOPS:
            self.loop(command)
        elif command.opener == "(":
            with self.variables.apart():
                self.walk(command.branches[0])
        elif command.opener == "{":
            self.walk(command.branches[0])
        else:
            self.branch(command.branches, _compared(command))

    def branch(self, branches: Sequence[Sequence[Command]], compared: Iterable[str] = ()) -> None:
        before, layers, outcomes = self.running, [], []
        with self.variables.apart():
            # The value that the script gave them may be one with which a branch is never taken.
            self.variables.forget(compared)
            for commands in branches:
                self.running = before
                with self.variables.apart() as layer:
                    self.walk(commands)
                layers.append(layer)
                outcomes.append(self.running)
        self.variables.merge(layers)
        kept = [run for run in before if all(run in outcome for outcome in outcomes)]
        started = [run for outcome in outcomes for run in outcome if run not in before]
        self.running = (kept + started)[-MAX_RUNNING:]

    def loop(self, command: Command) -> None:
        """Once for each word of a short list. Otherwise twice, to see what one round leaves the next."""
        head = self.variables.expand(command.words)
        name, items = (command.words[0].text if command.words else ""), head[2:]
        listed = 0 < len(items) <= MAX_ROUNDS and not any(
            re.search(r"[$`*?{\[]", item.text) for item in items
        )
        layers = []
        with self.variables.apart() as layer:
            for item in items if listed else [None, None]:
                self.words += 1
                self.variables.expand(command.words[:1])  # for the i++ of ((...))
                if item:
                    self.variables.set(name, [item])
                else:
                    self.variables.forget([name])
                self.walk(command.branches[0])
                layers.append(dict(layer))
                if self.words > MAX_REPEATED_WORDS:
                    break
        self.variables.merge(layers)

    def call(self, name: str, arguments: Sequence[Word] | None) -> None:
        self.called.add(name)
        self.calls.append({ARGUMENTS: self.variables.values.get(ARGUMENTS)})
        if arguments is None:
            self.variables.forget([ARGUMENTS])
        else:
            self.variables.set(ARGUMENTS, arguments)
        self.visit(self.functions[name])
        for local, hidden in self.calls.pop().items():
            if hidden:
                self.variables.values[local] = hidden
            else:
                self.variables.forget([local])

    def execute(self, words: list[Word]) -> None:
        start = next((at for at, word in enumerate(words) if not ASSIGNMENT.match(word.text)), len(words))
        if start == len(words):
            self.record([self.variables.assign(word) for word in words])
        elif words[start].text in DECLARATIONS:
            self.declare(words[start], words[start + 1 :])
        else:
            called = self.variables.expand(words[start:])
            with self.variables.apart():
                assignments = [self.variables.assign(word) for word in words[:start]]
            self.record(assignments + called)
            if called:
                self.take_effect(called[0].text, called[1:])

    def record(self, words: list[Word]) -> None:
        self.words += len(words) + 1
        values = {name: self.variables.get(name) for name in PYXIS_VARIABLES if name in self.exported}
        environment = {name: value[0] for name, value in values.items() if value}
        self.runs.append(Run(words, environment, self.background, tuple(self.running)))
        if any(posixpath.basename(word.text) == "srun" for word in words):
            self.steps.append(self.runs[-1])

    def declare(self, program: Word, words: list[Word]) -> None:
        flags = "".join(word.text for word in words if word.text.startswith("-"))
        shown = [program]
        for word in words:
            assignment = ASSIGNMENT.match(word.text)
            name = assignment[1] if assignment else word.text
            if self.calls and program.text not in ("export", "readonly") and "g" not in flags:
                self.calls[-1].setdefault(name, self.variables.values.get(name))
                if not assignment:
                    self.variables.set(name, [])
            shown.append(self.variables.assign(word) if assignment else word)
            # These make the shell compute or change the value.
            if set(flags) & set("Ailnu"):
                self.variables.forget([name])
            if program.text == "export" or "x" in flags:
                self.exported.add(name)
            if program.text == "readonly" or "r" in flags:
                self.variables.readonly.add(name)
        self.record(shown)

    def take_effect(self, program: str, arguments: list[Word]) -> None:
        texts = [word.text for word in arguments]
        if program in self.functions:
            if self.depth < MAX_NESTING and len(self.calls) < 8 and self.words < MAX_REPEATED_WORDS:
                self.call(program, arguments)
            else:
                self.variables.forget_all()
                self.running = []
        elif program in (".", "eval", "source"):
            self.variables.forget_all()
        elif program in ("kill", "scancel", "wait"):
            self.running = []
        elif program in SETTERS or (program == "printf" and texts[:1] == ["-v"]):
            self.variables.forget(re.findall(r"[A-Za-z_]\w*", " ".join(texts)))
        elif program == "unset":
            self.variables.forget(text.partition("[")[0] for text in texts)
            self.exported -= set(texts)
        elif program == "shift" and re.fullmatch(r"\d?", count := "".join(texts)):
            known = self.variables.get(ARGUMENTS) or ()
            if known and not any("@" in piece for word in known for piece in word.expansions):
                self.variables.set(ARGUMENTS, known[int(count or 1) :])
            else:
                self.variables.forget([ARGUMENTS])
        elif program in ("set", "shift"):
            self.variables.forget([ARGUMENTS])


def _compared(block: Command) -> list[str]:
    """The variables by whose value an `if` or a `case` chooses."""
    tests = [block.words] + [
        command.words
        for commands in block.branches
        for command in commands
        if command.words and command.words[0].text in ("[", "[[", "test")
        if any(word.text in ("=", "==", "!=", "=~") for word in command.words)
    ]
    pieces = (piece for words in tests for word in words for piece in word.expansions)
    return [name for piece in pieces for name in re.findall(r"\$\{?([A-Za-z_]\w*)", piece)]
