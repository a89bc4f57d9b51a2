"""Splits shell text into simple commands and their words. It runs nothing, and follows no control flow."""

import re
from dataclasses import dataclass, replace

from enroot_lifecycle.errors import BadInput

MAX_NESTING = 40
KEYWORDS = frozenset(
    ["!", "{", "}", "do", "done", "elif", "else", "fi", "if", "then", "time", "until", "while"]
)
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
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=", re.ASCII)
GAP = re.compile(r"(?:[ \t]|\\\n)+|#.*")
REDIRECTION = re.compile(r"(?:\d{0,4}|&)(<<<|<<-?|>>|[<>]&|>\||<>|[<>])(?!\()")
ARITHMETIC = re.compile(r"\(\([^\n]{0,400}?\)\)")
PLAIN = re.compile(r"""[^ \t\n;&|()<>'"\\$`]+""")
PLAIN_IN_QUOTES = re.compile(r'[^"\\$`]+')
SINGLE_QUOTED = re.compile(r"'([^']*)'")
FLAT_EXPANSION = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!-])|`(?:\\.|[^`\\])*`", re.ASCII | re.DOTALL)
C_STRING = re.compile(r"\$'(?:\\.|[^'\\])*'", re.DOTALL)
TILDE = re.compile(r"~(?=/)")
ARRAY_START = re.compile(r"[A-Za-z_]\w*\+?=", re.ASCII)
LONG_ENDING = re.compile(r";;&?|;&|\|&")


class Expansion(str):
    """A piece of a word that the shell replaces, as it is written: $X, ${X}, $(...) or `...`."""

    quoted = False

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


@dataclass(frozen=True)
class Command:
    words: list[Word]
    ending: str  # the operator or newline after it
    outputs: list[Word]  # the files that it writes by redirection

    @property
    def plain_words(self) -> list[Word]:
        """Without the `if`, `do` and the like that may stand before a command."""
        start = next((at for at, word in enumerate(self.words) if word.text not in KEYWORDS), len(self.words))
        return self.words[start:]


class Unreadable(BadInput):
    def __init__(
        self, line: int, cause: str, hint: str = "check the quotes and brackets from this line on"
    ) -> None:
        super().__init__(cause, hint)
        self.line = line


def commands(text: str) -> list[Command]:
    return _Reader(text).commands(0)


def statements(text: str) -> list[Command]:
    """As `commands`, for a reader that follows the script's structure.

    An array is one word, so is ((...)), and an operator with no words before it is a command of its own.
    """
    return _Reader(text, structured=True).commands(0)


def comment_lines(text: str) -> set[int]:
    """A # in a here-document or in quotes starts no comment."""
    reader = _Reader(text)
    reader.commands(0)
    return reader.comments


class _Reader:
    def __init__(self, text: str, structured: bool = False) -> None:
        self.text = text
        self.structured = structured
        self.at = 0
        self.comments: set[int] = set()
        self._counted, self._line = 0, 1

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

    def commands(self, depth: int) -> list[Command]:
        """At a depth, up to the bracket that closes the substitution."""
        found: list[Command] = []
        words: list[Word] = []
        outputs: list[Word] = []
        here_documents: list[str] = []
        first_line, brackets, cases = self.line(), 0, 0
        while True:
            if self.peek() == "#":
                self.comments.add(self.line())
            if self.take(GAP):
                continue
            if arithmetic := self.take(ARITHMETIC):
                words += [Word((Expansion(f"${arithmetic[0]}"),), self.line())] if self.structured else []
                continue
            if redirection := self.take(REDIRECTION):
                self.take(GAP)
                target = self.word(depth)
                if redirection[1] in ("<<", "<<-"):
                    here_documents.append(target.text)
                elif redirection[1] in (">", ">>", ">|"):
                    outputs.append(target)
                continue
            char = self.peek()
            if char not in "\n;&|()":
                words.append(self.word(depth))
                if self.structured and self.peek() == "(" and ARRAY_START.fullmatch(words[-1].text):
                    words[-1] = replace(words[-1], items=self.array(depth))
                if len(words) == 1:
                    cases += {"case": 1, "esac": -1}.get(words[0].text, 0)
                continue
            ending = char * 2 if char in ("&", "|") and self.text.startswith(char * 2, self.at) else char
            if self.structured and self.take(LONG_ENDING):
                ending = "|" if char == "|" else ";;"
            else:
                self.at += len(ending)
            if words or outputs or self.structured:
                found.append(Command(words, ending, outputs))
            words, outputs = [], []
            if char == "\n":
                while here_documents:
                    self.skip_here_document(here_documents.pop(0))
            elif char == "(":
                brackets += 1
            elif char == ")" and brackets:
                brackets -= 1
            elif char == ")" and depth and not cases:
                return found
            elif not char:
                if depth:
                    raise Unreadable(first_line, "a bracket is never closed")
                return found

    def skip_here_document(self, marker: str) -> None:
        end = re.compile(rf"^\t*{re.escape(marker)}$", re.MULTILINE).search(self.text, self.at)
        if not end and self.structured:
            padded = re.compile(rf"^[ \t]*{re.escape(marker)}[ \t]*$", re.MULTILINE)
            if marker and (meant := padded.search(self.text, self.at)):
                self.at = meant.start()
                cause = f"blanks stand beside {marker}, so the here-document takes the rest of the script"
                raise Unreadable(self.line(), cause, "remove them")
        self.at = end.end() if end else len(self.text)

    def array(self, depth: int) -> tuple[Word, ...]:
        line, items, level = self.line(), [], 0
        while char := self.peek():
            if self.take(GAP):
                continue
            if char not in "\n;&|()<>":
                items.append(self.word(depth))
                continue
            self.at += 1
            level += {"(": 1, ")": -1}.get(char, 0)
            if not level:
                return tuple(items)
        raise Unreadable(line, "a bracket is never closed")

    def word(self, depth: int) -> Word:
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
            elif expansion := self.expansion(depth, quoted):
                expansion.quoted = quoted
                pieces.append(expansion)
            elif char == "$":
                pieces.append(char)
                self.at += 1
            elif quoted or char in ("'", "`"):
                raise Unreadable(line, "a quote is never closed")
            else:
                return Word(tuple(pieces), line)

    def expansion(self, depth: int, quoted: bool) -> Expansion | None:
        start, line = self.at, self.line()
        if depth > MAX_NESTING:
            raise Unreadable(line, f"expansions nest more than {MAX_NESTING} deep")
        if self.text.startswith("$((", start) and ARITHMETIC.match(self.text, start + 1):
            self.skip_brackets("(", ")", line)
        elif self.text.startswith(("$(", "<(", ">("), start):
            self.at += 2
            self.commands(depth + 1)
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
