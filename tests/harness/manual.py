"""Reads the manual's pages, for the tests that hold them against the program."""

import re

from harness.product import CHECKOUT

PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted((CHECKOUT / "docs").glob("*.md"))]


def page(name):
    return next(path for path in PAGES if path.stem == name).read_text()


def blocks(language, *names):
    """`sh` is for an admin on a node, and `bash` is a job script."""
    texts = map(page, names) if names else (path.read_text() for path in PAGES)
    return [block for text in texts for block in blocks_in(text, language)]


def blocks_in(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def section(name, heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", page(name), re.M | re.S)[1]


def first_column(text):
    """The words in code spans there."""
    cells = re.findall(r"^\| (.*?) \|", text, re.M)
    return [word for cell in cells for word in re.findall(r"`(.*?)`", cell)]


def findings_on(name):
    """The id, severity, symptom and fix of each."""
    return re.findall(r"^\| `([a-z-]+)` \| (warning|critical) \| .* \| (.*) \| (.*) \|$", page(name), re.M)


def recipe(name, heading, changed):
    """The section's `diff` block, with or without its change."""
    [block] = blocks_in(section(name, heading), "diff")
    dropped = "-" if changed else "+"
    return "".join(f"{line[1:]}\n" for line in block.splitlines() if not line.startswith(dropped))
