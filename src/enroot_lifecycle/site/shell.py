"""Parses shell text into commands, blocks and words. It runs nothing.

A block may be left open, and a word that closes none is passed over, so that a template still reads.
"""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from enroot_lifecycle.errors import BadInput

MAX_NESTING = 40
LOOPS = ("for", "select", "until", "while")
CLOSERS = {"if": "fi", "case": "esac", "{": "}", "(": ")", "$(": ")", **dict.fromkeys(LOOPS, "done")}
DECLARATIONS = ("declare", "export", "local", "readonly", "typeset")
# Commands that run another, each with its options that take a value.
WRAPPERS = {
    "env": ("-u",),
    "exec": (),
    "ionice": ("-c", "-n"),
    "nice": ("-n",),
    "nohup": (),
    "runuser": ("-u", "-g"),
    "setpriv": ("--reuid", "--regid"),
    "setsid": (),
    "stdbuf": ("-e", "-i", "-o"),
    "sudo": ("-u", "-g"),
    "time": ("-f", "-o"),
    "timeout": ("-k", "-s"),
    "xargs": ("-I", "-n", "-P"),
}
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=", re.ASCII)
GAP = re.compile(r"(?:[ \t]|\\\n)+|#.*")
GAP_OR_NEWLINE = re.compile(rf"{GAP.pattern}|\n")
RESERVED = re.compile(
    r"(?:if|then|elif|else|fi|case|esac|for|select|while|until|do|done|time(?: -p)?|[!{}])(?![^ \t\n;&|()<>])"
    r"|;;&?|;&|[()]"
)
FUNCTION = re.compile(r"function[ \t]+([\w.:-]+)(?:[ \t]*\([ \t]*\))?|([\w.:-]+)[ \t]*\([ \t]*\)")
ENDING = re.compile(r"&&|\|\||\|&?|&|;(?![;&])")
REDIRECTION = re.compile(r"(?:\d{0,4}|&)(<<<|<<-?|>>|[<>]&|>\||<>|[<>])(?!\()")
ARITHMETIC = re.compile(r"\(\([^\n]{0,400}?\)\)")
PLAIN = re.compile(r"""[^ \t\n;&|()<>'"\\$`]+""")
PLAIN_IN_QUOTES = re.compile(r'[^"\\$`]+')
SINGLE_QUOTED = re.compile(r"'([^']*)'")
FLAT_EXPANSION = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!-])|`(?:\\.|[^`\\])*`", re.ASCII | re.DOTALL)
C_STRING = re.compile(r"\$'(?:\\.|[^'\\])*'", re.DOTALL)
TILDE = re.compile(r"~(?=/)")


class Expansion(str):
    """A piece of a word that the shell replaces, as it is written: $X, ${X}, $(...) or `...`."""

    quoted = False
    origin: object = None  # two whose value is unknown have the same value if this is the same

    @property
    def variable(self) -> str | None:
        match = re.fullmatch(r"\$(\w+)|\$\{(\w+)(?::?\?[^}]*)?\}", self)
        return (match[1] or match[2]) if match else None

    @property
    def script(self) -> str | None:
        if self.startswith("`"):
            return self[1:-1]
        return self[2:-1] if self.startswith(("$(", "<(", ">(")) and not self.startswith("$((") else None


@dataclass(frozen=True)
class Word:
    pieces: tuple[str, ...]  # without their quotes
    line: int
    items: tuple["Word", ...] | None = None  # what stands in the brackets of NAME=(...)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def expansions(self) -> list[Expansion]:
        return [piece for piece in self.pieces if isinstance(piece, Expansion)]

    def after(self, count: int) -> "Word":
        """Without the first `count` characters. An expansion is never cut."""
        pieces = []
        for piece in self.pieces:
            if count < len(piece):
                pieces.append(piece if not count or isinstance(piece, Expansion) else piece[count:])
            count = max(0, count - len(piece))
        return Word(tuple(pieces), self.line)

    def split(self, separator: str) -> list["Word"]:
        """At each match of the pattern outside an expansion."""
        fields: list[list[str]] = [[]]
        for piece in self.pieces:
            first, *others = [piece] if isinstance(piece, Expansion) else re.split(separator, piece)
            fields[-1].append(first)
            fields += [[other] for other in others]
        return [Word(tuple(filter(None, pieces)), self.line) for pieces in fields]


@dataclass
class Command:
    """A simple command, or with `opener` a block. The words of a `for` or a `case` are its head."""

    line: int
    opener: str = ""
    function: str = ""  # the name, if the block is a function's body
    tested: bool = False  # it is the condition of an `if` or a loop
    words: list[Word] = field(default_factory=list)
    branches: list[list["Command"]] = field(default_factory=list)
    outputs: list[Word] = field(default_factory=list)  # the files that it writes by redirection
    ending: str = ""  # the operator after it, or else the next character


class Unreadable(BadInput):
    def __init__(
        self, line: int, cause: str, hint: str = "check the quotes and brackets from this line on"
    ) -> None:
        super().__init__(cause, hint)
        self.line = line


def command_start(words: Sequence[str]) -> int:
    """The index of the program that assignments and the likes of `timeout 5` lead up to."""
    wrapper, at = "", 0
    while at < len(words):
        if (name := posixpath.basename(words[at])) in WRAPPERS:
            wrapper = name
        elif words[at] in WRAPPERS.get(wrapper, ()):
            at += 1
        elif not ASSIGNMENT.match(words[at]) and not (
            wrapper and re.match(r"[-\d$]" if wrapper == "timeout" else r"[-\d]", words[at])
        ):
            break
        at += 1
    return at


class Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = self.depth = self._counted = 0
        self._line = 1
        self._markers: list[str] = []  # of the here-documents that start after this line
        self.comment_lines: set[int] = set()
        self.runaway: Unreadable | None = None  # a here-document that was meant to end, and does not
        self.commands = self.block("", 1)[0]

    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def skip(self, gap: re.Pattern[str] = GAP_OR_NEWLINE) -> str:
        """Gives the next character."""
        while skipped := self.take(gap):
            if skipped[0].startswith("#"):
                self.comment_lines.add(self.line())
            while skipped[0] == "\n" and self._markers:
                self.skip_here_document(re.escape(self._markers.pop(0)))
        return self.peek()

    def skip_here_document(self, marker: str) -> None:
        end = re.compile(rf"(?m)^\t*{marker}$").search(self.text, self.at)
        meant = None if end else re.compile(rf"(?m)^[ \t]*({marker})[ \t]*$").search(self.text, self.at)
        if marker and meant:
            self.at = meant.start()
            cause = f"blanks stand beside {meant[1]}, so the here-document takes the rest of the script"
            self.runaway = Unreadable(self.line(), cause, "remove them")
        self.at = end.end() if end else len(self.text)

    def block(self, opener: str, line: int) -> list[list[Command]]:
        """Its branches, up to the word that closes it."""
        if self.depth > MAX_NESTING:
            raise Unreadable(line, f"blocks nest more than {MAX_NESTING} deep")
        self.depth += 1
        branches: list[list[Command]] = [[]]
        tested, pattern_next, function = opener in ("if", "until", "while"), opener == "case", ""
        while self.skip():
            if definition := self.take(FUNCTION):
                function = definition[1] or definition[2]
                continue
            reserved = None if ARITHMETIC.match(self.text, self.at) else self.take(RESERVED)
            token = reserved[0] if reserved else ""
            if pattern_next and token not in ("esac", ")"):
                self.words_until(")")
                pattern_next = False
            elif token == CLOSERS.get(opener):
                break
            elif not token or token in CLOSERS:
                branches[-1].append(self.command(Command(self.line(), token, token and function, tested)))
                function = ""
            elif (opener == "if" and token in ("elif", "else")) or (opener == "case" and token[0] == ";"):
                branches.append([])
                tested, pattern_next = token == "elif", opener == "case"
            else:
                tested, pattern_next = tested and token not in ("then", "do"), False
        else:
            if opener == "$(":
                raise Unreadable(line, "a bracket is never closed")
        self.depth -= 1
        return branches

    def command(self, command: Command) -> Command:
        """From after its opener, if it has one."""
        if command.opener == "case":
            command.words = self.words_until("in")
        elif command.opener in ("for", "select"):
            command.words = self.command(Command(command.line)).words
        if command.opener:
            command.branches = self.block(command.opener, command.line)
        while char := self.skip(GAP):
            if redirection := self.take(REDIRECTION):
                self.skip(GAP)
                target = self.word()
                if redirection[1] in ("<<", "<<-"):
                    self._markers.append(target.text)
                elif redirection[1] in (">", ">>", ">|"):
                    command.outputs.append(target)
            elif not command.opener and (arithmetic := self.take(ARITHMETIC)):
                command.words.append(Word((Expansion(f"${arithmetic[0]}"),), self.line()))
            elif command.opener or char in "\n;&|()":
                break
            else:
                command.words.append(word := self.word())
                if self.peek() == "(" and ASSIGNMENT.fullmatch(word.text):
                    self.at += 1
                    command.words[-1] = replace(word, items=tuple(self.words_until(")")))
                elif word.text == "[[" and len(command.words) == 1:
                    command.words += self.words_until("]]")
        ending = self.take(ENDING)
        command.ending = ending[0].replace("|&", "|") if ending else self.peek()
        return command

    def words_until(self, end: str) -> list[Word]:
        """Of an array, a pattern or a test, in which an operator starts no command."""
        words: list[Word] = []
        line, level = self.line(), 0
        while char := self.skip():
            if char in ";&|()<>":
                self.at += 1
                level += {"(": 1, ")": -1}.get(char, 0)
                if level < 0 and end == ")":
                    return words
            elif (word := self.word()).text == end != ")":
                return words
            else:
                words.append(word)
        raise Unreadable(line, "a bracket is never closed")

    def word(self) -> Word:
        line = self.line()
        pieces: list[str] = [Expansion("${HOME}")] if self.take(TILDE) else []
        quoted = False
        while True:
            char = self.peek()
            if plain := self.take(PLAIN_IN_QUOTES if quoted else PLAIN):
                pieces.append(plain[0])
            elif char == '"':
                quoted = not quoted
                self.at += 1
            elif char == "\\":
                escaped = self.text[self.at + 1 : self.at + 2]
                self.at += 1 + len(escaped)
                if escaped != "\n":
                    pieces.append("\\" + escaped if quoted and escaped not in '$`"\\' else escaped)
            elif single := self.take(SINGLE_QUOTED):
                pieces.append(single[1])
            elif expansion := self.expansion(quoted):
                expansion.quoted = quoted
                pieces.append(expansion)
            elif char == "$":
                pieces.append(char)
                self.at += 1
            elif quoted or char in ("'", "`"):
                raise Unreadable(line, "a quote is never closed")
            else:
                return Word(tuple(pieces), line)

    def expansion(self, quoted: bool) -> Expansion | None:
        start, line = self.at, self.line()
        if self.text.startswith("$((", start) and ARITHMETIC.match(self.text, start + 1):
            self.skip_brackets("(", ")", line)
        elif self.text.startswith(("$(", "<(", ">("), start):
            self.at += 2
            self.block("$(", line)
        elif self.text.startswith("${", start):
            self.skip_brackets("{", "}", line)
        elif not self.take(FLAT_EXPANSION) and (quoted or not self.take(C_STRING)):
            return None
        return Expansion(self.text[start : self.at])

    def skip_brackets(self, opening: str, closing: str, line: int) -> None:
        level = 0
        for match in re.compile(rf"\\.|[{opening}{closing}]").finditer(self.text, self.at):
            level += {opening: 1, closing: -1}.get(match[0], 0)
            if not level:
                self.at = match.end()
                return
        raise Unreadable(line, "a bracket is never closed")
