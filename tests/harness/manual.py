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


def block(name, heading, language="sh"):
    """The section's first."""
    return blocks_in(section(name, heading), language)[0]


def blocks_in(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def section(name, heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", page(name), re.M | re.S)[1]


def first_column(text):
    """The words in code spans there."""
    cells = re.findall(r"^\| (.*?) \|", text, re.M)
    return [word for cell in cells for word in re.findall(r"`(.*?)`", cell)]


def findings_of(command):
    """The severity of each id."""
    rows = re.findall(r"^\| (warning|critical) \| (.*)", section("reference", f"Findings of {command}"), re.M)
    return {name: severity for severity, names in rows for name in re.findall(r"`(.*?)`", names)}


def recipe(name, heading, changed):
    """The section's `diff` block, with or without its change."""
    lines = block(name, heading, "diff").splitlines()
    dropped = "-" if changed else "+"
    return "".join(f"{line[1:]}\n" for line in lines if not line.startswith(dropped))
