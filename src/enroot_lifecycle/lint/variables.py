"""What a script's variables hold, as far as its own text says."""

import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.site.shell import ASSIGNMENT, Expansion, Word

# A longer value is no list of options. The limit also stops X=$X$X from filling the memory.
MAX_VALUE = 8192
MAX_EXPANDED = 4 << 20
ARGUMENTS = "@"
# $X, ${X}, ${X:?why}, ${X:-}, ${X[1]}, ${X[@]}, and ${X[@]+"${X[@]}"}, which `set -u` calls for.
REFERENCE = re.compile(
    r"\$(?P<brace>\{)?(?P<name>\w+|[@*])(?:\[(?P<index>[@*]|\d{1,4})\])?"
    r'(?(brace)(?::?\?[^}]*|:?-|:?\+"\$\{(?P=name)\[@\]\}")?\})',
    re.ASCII,
)
SETTING_DEFAULT = re.compile(r"\$\{(\w+):?=")
SETTING_ARITHMETIC = re.compile(r"\$\(\(.*(\+\+|--|[^=!<>]=(?!=))")
EVER_CHANGING = ("BASHPID", "EPOCHREALTIME", "EPOCHSECONDS", "RANDOM", "SECONDS", "SRANDOM")


@dataclass(frozen=True)
class Value:
    words: tuple[Word, ...]  # one, unless it is an array
    since: int


Layer = dict[str, Value]


class Variables:
    def __init__(self) -> None:
        self.values: ChainMap[str, Value] = ChainMap()
        self.readonly: set[str] = set()
        self._clock = itertools.count(1)
        self._all_forgotten = self._expanded = 0

    def get(self, name: str) -> tuple[Word, ...] | None:
        value = self.values.get(name)
        return value.words if value and (value.since > self._all_forgotten or name in self.readonly) else None

    def set(self, name: str, words: Sequence[Word]) -> None:
        if _size(words) > MAX_VALUE:
            words = [self._opaque(name)]
        self.values[name] = Value(tuple(words), next(self._clock))

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.set(name, [self._opaque(name)])

    def forget_all(self) -> None:
        self._all_forgotten = next(self._clock)

    @contextmanager
    def apart(self) -> Iterator[Layer]:
        """What is set inside goes to the layer, and is not seen afterwards."""
        layer: Layer = {}
        self.values.maps.insert(0, layer)
        yield layer
        del self.values.maps[0]

    def merge(self, layers: Sequence[Layer]) -> None:
        """After branches of which at most one ran.

        Where they only add to a variable, the fullest value holds, since those options are meant to be used.
        Where they disagree, it is unknown from that word on.
        """
        changes: dict[str, list[Value]] = {}
        for name, value in itertools.chain.from_iterable(layer.items() for layer in layers):
            changes.setdefault(name, []).append(value)
        for name, values in changes.items():
            choices = [self.get(name) or (), *(value.words for value in values)]
            fullest = max(choices, key=lambda words: (len(_spelled(words)), sum(len(w.text) for w in words)))
            if any(value.since < self._all_forgotten for value in values):
                self.forget([name])
            elif all(_only_adds(words, fullest) for words in choices):
                self.set(name, fullest)
            else:
                columns = zip(*filter(None, choices), strict=False)
                common = itertools.takewhile(lambda column: len(set(map(identity, column))) == 1, columns)
                self.set(name, [*(column[0] for column in common), self._opaque(name)])

    def assign(self, word: Word) -> Word:
        """Carry out NAME=VALUE, NAME+=VALUE or NAME=(...), and give the word with its value expanded."""
        match = ASSIGNMENT.match(word.text)
        assert match
        name, index, appending = match.groups()
        before = self._words_of(name) if appending else ()
        if word.items is not None:
            words = [*before, *self.expand(word.items)]
            index = index or next((item.text for item in word.items if item.text.startswith("[")), "")
        else:
            # In an assignment, blanks split nothing.
            value = _joined(self._fields(_with_home(word.after(match.end())), split=False), word.line)
            word = Word((match[0], *value.pieces), word.line)
            words = [Word((*(before[0].pieces if before else ()), *value.pieces), word.line), *before[1:]]
        self.set(name, [self._opaque(name)] if index else words)
        return word

    def expand(self, words: Iterable[Word]) -> list[Word]:
        return [field for word in words for field in self._fields(word, split=True)]

    def _fields(self, word: Word, split: bool) -> list[Word]:
        fields = [Word((), word.line)]
        for piece in word.pieces:
            parts = self._parts(piece, word.line) if isinstance(piece, Expansion) else [Word((piece,), 0)]
            if split and isinstance(piece, Expansion) and not piece.quoted:
                parts = [field for part in parts for field in part.split(r"[ \t\n]+")]
            if parts:
                # An array's item keeps its own line, which is where a mistake in it is corrected.
                line = (len(word.pieces) == 1 and parts[0].line) or fields[-1].line
                fields[-1:] = [Word(fields[-1].pieces + parts[0].pieces, line), *parts[1:]]
        return [field for field in fields if field.text] if word.expansions else fields

    def _parts(self, expansion: Expansion, line: int) -> list[Word]:
        reference = REFERENCE.fullmatch(expansion)
        if reference and reference["name"] not in EVER_CHANGING:
            name, index = reference["name"], reference["index"] or "0"
            if name in "@*" or name.isdigit():
                name, index = ARGUMENTS, name if name in "@*" else str(int(name[:4]) - 1)
            words = self._words_of(name)
            if index in "@*":
                return list(words) if index == "@" else [_joined(words, line)]
            if index == "0" and name != ARGUMENTS:
                return [replace(word, line=line) for word in words[:1]]
            if 0 <= int(index) < len(words) and not any(map(_may_be_many, words[: int(index) + 1])):
                return [replace(words[int(index)], line=line)]
        if SETTING_ARITHMETIC.match(expansion):
            self.forget(re.findall(r"[A-Za-z_]\w*", expansion))
        self.forget(SETTING_DEFAULT.findall(expansion))
        return [Word((_unknown(expansion, expansion, next(self._clock), expansion.quoted),), line)]

    def _words_of(self, name: str) -> tuple[Word, ...]:
        words = self.get(name)
        self._expanded += _size(words or ())
        if self._expanded > MAX_EXPANDED:
            too_much = f"its variables expand to more than {MAX_EXPANDED >> 20} MiB"
            raise BadInput(too_much, "check that this is a job script")
        # No script sets Slurm's variables, whatever it sources.
        since = 0 if name.startswith("SLURM_") else self._all_forgotten
        return (Word((_unknown(f"${{{name}}}", name, since),), 0),) if words is None else words

    def _opaque(self, name: str) -> Word:
        return Word((_unknown(f"${{{name}}}", name, next(self._clock)),), 0)


def identity(word: Word) -> tuple[object, ...]:
    """Equal for two words that are sure to have the same value, however they were spelled."""
    parts: list[object] = []
    for piece in filter(None, word.pieces):
        if isinstance(piece, Expansion):
            parts.append(piece.origin)
        elif parts and isinstance(parts[-1], str):
            parts[-1] += piece
        else:
            parts.append(piece)
    return tuple(parts)


def _unknown(text: str, source: str, since: int, quoted: bool = False) -> Expansion:
    piece = Expansion(text)
    piece.origin, piece.quoted = ("SLURM_JOB_ID" if source == "SLURM_JOBID" else source, since), quoted
    return piece


def _size(words: Iterable[Word]) -> int:
    return sum(len(piece) + 1 for word in words for piece in ("", *word.pieces))


def _spelled(words: Iterable[Word]) -> list[object]:
    return [part for word in words for part in (None, *identity(word))]


def _only_adds(start: Sequence[Word], whole: Sequence[Word]) -> bool:
    if len(start) == len(whole) == 1 and whole[0].text.startswith(f"{start[0].text} "):
        return True
    return _spelled(start) == _spelled(whole)[: len(_spelled(start))]


def _may_be_many(word: Word) -> bool:
    return any("@" in piece or (not piece.quoted and piece.variable is None) for piece in word.expansions)


def _with_home(value: Word) -> Word:
    """The shell expands ~ after the = of an assignment, though not after that of an option."""
    if value.text.startswith("~"):
        return Word((Expansion("${HOME}"), *value.after(1).pieces), value.line)
    return value


def _joined(words: Iterable[Word], line: int) -> Word:
    return Word(tuple(piece for word in words for piece in (" ", *word.pieces))[1:], line)
