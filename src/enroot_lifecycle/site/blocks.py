"""The structure of a shell script: which commands stand in which branch, loop, group or function."""

from dataclasses import dataclass, field

from enroot_lifecycle.site import shell

# What ends the block that each word starts.
CLOSERS = {"if": "fi", "case": "esac", "{": "}", "(": ")"} | dict.fromkeys(
    ("for", "select", "until", "while"), "done"
)
# These stay in front of their words, which are no command: `for NAME in ...`.
HEADS = ("case", "for", "select")


@dataclass
class Node:
    """A simple command, or with `closer` a block."""

    words: list[shell.Word] = field(default_factory=list)
    ending: str = ""
    closer: str = ""
    branches: list[list["Node"]] = field(default_factory=list)
    function: str = ""  # the name, if the block is a function's body


def parse(text: str) -> list[Node]:
    """A closer that closes nothing is passed over, so that a template still reads."""
    parser = _Parser()
    for statement in shell.statements(text):
        parser.add(statement)
    return parser.open[0].branches[0]


class _Parser:
    def __init__(self) -> None:
        self.open = [Node(branches=[[]])]
        self.function = ""
        self.line = 1

    @property
    def nodes(self) -> list[Node]:
        return self.open[-1].branches[-1]

    def add(self, statement: shell.Command) -> None:
        words, ending = self.take_keywords(statement.words), statement.ending
        if words:
            self.nodes.append(Node(words, ending))
        elif self.nodes and not self.nodes[-1].ending:
            self.nodes[-1].ending = ending
        if ending == "(":
            self.start("(")
        elif ending == ")" and self.open[-1].closer == ")":
            self.close_bracket()
        elif ending == ";;" and self.open[-1].closer == "esac":
            self.open[-1].branches.append([])

    def take_keywords(self, words: list[shell.Word]) -> list[shell.Word]:
        at = 0
        while at < len(words):
            text, self.line = words[at].text, words[at].line
            if text in CLOSERS:
                self.start(text)
                if text in HEADS:
                    self.open[-1].words = words[at:]
                    break
            elif text in CLOSERS.values():
                while any(block.closer == text for block in self.open) and self.open.pop().closer != text:
                    pass
            elif text in ("elif", "else") and self.open[-1].closer == "fi":
                self.open[-1].branches.append([])
            elif text == "function" and at + 1 < len(words):
                at += 1
                self.function = words[at].text
            elif text not in shell.KEYWORDS:
                return words[at:]
            at += 1
        return []

    def start(self, opener: str) -> None:
        if len(self.open) > shell.MAX_NESTING:
            raise shell.Unreadable(self.line, f"blocks nest more than {shell.MAX_NESTING} deep")
        block = Node(closer=CLOSERS[opener], branches=[[]], function=self.function)
        self.function = ""
        self.nodes.append(block)
        self.open.append(block)

    def close_bracket(self) -> None:
        block = self.open.pop()
        if not block.branches[0]:
            # NAME(), or function NAME()
            self.nodes.pop()
            named = self.nodes and self.nodes[-1].ending == "(" and self.nodes[-1].words
            self.function = self.nodes.pop().words[-1].text if named else block.function
