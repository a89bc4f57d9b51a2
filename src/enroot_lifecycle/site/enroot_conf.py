"""Reads enroot.conf and its drop-ins as enroot does, without the shell that enroot hands them to.

enroot itself is never run: any command of root's would make its directories, and lock the users out.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from enroot_lifecycle.config.spelling import read_path
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.linux.programs import PATH
from enroot_lifecycle.site import rooted, shell
from enroot_lifecycle.site.includes import BYTE_ORDER_MARK, Setting
from enroot_lifecycle.stack import slurmd

USUAL_PLACES = ("/etc/enroot/enroot.conf", "/usr/local/etc/enroot/enroot.conf")
PATH_KEYS = {name: f"ENROOT_{name.upper()}_PATH" for name in ("runtime", "cache", "data", "temp", "config")}
# Where a job sets no XDG_* variable.
DEFAULT_PATHS = {
    "runtime": "/run/enroot",
    "cache": "{home}/.cache/enroot",
    "data": "{home}/.local/share/enroot",
    "temp": "/tmp",
    "config": "{home}/.config/enroot",
}
# enroot's own defaults, as its sample file spells them. Such a line changes nothing.
DEFAULT_SPELLINGS = {
    "runtime": r"\$(XDG_RUNTIME_DIR|\{XDG_RUNTIME_DIR(:?-/run)?\})/enroot",
    **{
        name: rf"\$({variable}|\{{{variable}(:?-(~|\$HOME|\$\{{HOME\}})/{below})?\}})/enroot"
        for name, variable, below in (
            ("cache", "XDG_CACHE_HOME", ".cache"),
            ("data", "XDG_DATA_HOME", ".local/share"),
            ("config", "XDG_CONFIG_HOME", ".config"),
        )
    },
    "temp": r"\$(TMPDIR|\{TMPDIR\})",
}
LINE = re.compile(r"[ \t]*([^ \t=]*)[ \t]*=?[ \t]*(.*)")
TAKEN_KEY = re.compile(r"ENROOT_[A-Z_]+|(MELLANOX|NVIDIA)_\w*|SSL_CERT_(DIR|FILE)|(all|no|https?)_proxy")
OFF = re.compile(r"no?|N[oO]?|[fF](alse)?|FALSE")


@dataclass(frozen=True)
class Installation:
    program: str
    version: tuple[int, ...]
    conf: str


@dataclass(frozen=True)
class Ignored:
    setting: Setting
    reason: str
    fix: str


@dataclass(frozen=True)
class EnrootConf:
    path: str
    settings: dict[str, Setting] = field(default_factory=dict)
    ignored: list[Ignored] = field(default_factory=list)
    # For values that mean something else than they seem to, once a shell has read them.
    traps: dict[str, BadInput] = field(default_factory=dict)

    def is_on(self, key: str) -> bool:
        return key in self.settings and not OFF.fullmatch(self.settings[key].value)

    def template(self, name: str) -> str:
        """The path that enroot uses. BadInput if a hook could not tell which it is."""
        if (key := PATH_KEYS[name]) in self.traps:
            raise self.traps[key]
        if self.is_default(name):
            return DEFAULT_PATHS[name]
        value = self.settings[key].value
        # A job that has a directory of its own for temporary files needs none from a hook.
        fallback = name == "temp" and re.fullmatch(r"\$\{\w+:?-(/.*)\}", value)
        return read_path(fallback[1] if fallback else value)

    def is_default(self, name: str) -> bool:
        setting = self.settings.get(PATH_KEYS[name])
        return not setting or bool(re.fullmatch(DEFAULT_SPELLINGS[name], setting.value))


def is_wrapper(root: Path, path: str) -> bool:
    """Ours, under any name."""
    return (real := rooted.under(root, path)).is_file() and slurmd.is_wrapper(str(real))


def finds_wrapper(root: Path, search_path: str) -> bool:
    places = (f"{directory}/enroot" for directory in search_path.split(":"))
    return next((is_wrapper(root, path) for path in places if rooted.is_executable(root, path)), False)


def first_enroot(root: Path, directories: Iterable[str]) -> str | None:
    """What a search of these directories would run, but for our wrapper."""
    places = (f"{directory}/enroot" for directory in directories if directory.startswith("/"))
    return next((p for p in places if rooted.is_executable(root, p) and not is_wrapper(root, p)), None)


def find_enroot(root: Path, program: str | None = None) -> Installation | None:
    """The script itself, past any wrapper; it holds its version and the place of its configuration."""
    program = None if program and is_wrapper(root, program) else program
    for path in [program] if program else [f"{directory}/enroot" for directory in PATH.split(":")]:
        # A site's own launcher may be a large binary.
        if rooted.is_executable(root, path) and rooted.under(root, path).stat().st_size <= rooted.MAX_BYTES:
            script = rooted.read_bytes(root, path).decode(errors="replace")
            version = re.search(r'ENROOT_VERSION="v?(\d{1,4})\.(\d{1,4})\.(\d{1,4})', script)
            conf = re.search(r'^config::\w+ "(/.*/enroot\.conf)"', script, re.MULTILINE)
            if version:
                return Installation(
                    path, tuple(map(int, version.groups())), conf[1] if conf else USUAL_PLACES[0]
                )
    return None


def read(root: Path, enroot: Installation | None) -> EnrootConf:
    found = (path for path in USUAL_PLACES if rooted.exists(root, path) or rooted.exists(root, path + ".d"))
    conf = EnrootConf(enroot.conf if enroot else next(found, USUAL_PLACES[0]))
    if rooted.exists(root, conf.path):
        _read_file(conf, conf.path, rooted.read_text(root, conf.path), None)
    too_old = enroot and enroot.version < (3, 4)
    unread = ("enroot reads drop-ins only from 3.4 on", f"move the line to {conf.path}") if too_old else None
    for path in rooted.glob(root, f"{conf.path}.d/*.conf"):
        if rooted.exists(root, path):
            _read_file(conf, path, rooted.read_text(root, path), unread)
    return conf


def _read_file(conf: EnrootConf, path: str, text: str, unread: tuple[str, str] | None) -> None:
    try:
        if not unread:
            shell.Parser(text)
    except shell.Unreadable as error:
        raise BadInput(f"{path}:{error.line}: {error.message}, so enroot stops", error.hint) from None
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        exported = re.match(r"[ \t]*export[ \t]+", line)
        match = LINE.match(line.removeprefix(BYTE_ORDER_MARK), exported.end() if exported else 0)
        assert match
        key, spelling = match[1], match[2].rstrip(" \t")
        if not TAKEN_KEY.fullmatch(key) and not key.upper().startswith(
            ("ENROOT_", "HTTP_", "HTTPS_", "NO_PROXY")
        ):
            continue
        value, trap = _evaluate(spelling)
        setting, first = Setting(key, value, path, number), conf.settings.get(key)
        if unread:
            why = unread
        elif line.startswith(BYTE_ORDER_MARK):
            why = ("a byte-order mark hides the key", "save the file without one")
        elif exported:
            why = ("enroot skips a line that starts with export", "remove the word export")
        elif not TAKEN_KEY.fullmatch(key):
            why = ("enroot knows no such key", "write ENROOT_* in capitals, and *_proxy in small letters")
        elif number == len(lines):
            why = ("enroot drops a last line that has no newline", "end the file with a newline")
        elif first and first.value != value:
            why = (f"the first setting wins, and that is at {first.place}", "keep one of the two")
        else:
            if value and not first:
                conf.settings[key] = setting
                if trap:
                    conf.traps[key] = trap
            continue
        conf.ignored.append(Ignored(setting, *why))


# The service reads the file for every request, and its workers inherit this.
@lru_cache(256)
def _evaluate(spelling: str) -> tuple[str, BadInput | None]:
    """What `echo SPELLING` prints, with expansions left as they are written."""
    try:
        # The empty word keeps `echo ()` from being read as a function.
        command, *others = shell.Parser(f"echo '' {spelling}").commands
    except shell.Unreadable as error:
        return spelling, BadInput(error.message, "keep the value on one line")
    words = command.words[2:]
    value = " ".join(word.text for word in words)
    literal = "".join(p for word in words for p in word.pieces if not isinstance(p, shell.Expansion))
    if value.endswith("\r"):
        return value, BadInput(
            "the line ends in CRLF, and enroot keeps the CR in the value", "save the file with Unix line ends"
        )
    if others or command.ending or command.outputs:
        return spelling, BadInput("the value holds a shell operator", "quote it, or remove the operator")
    if odd := re.search(r"[$`*?]|^~", literal):
        return value, BadInput(f"the value holds a literal {odd[0]}", "check its quotes")
    return value, None
