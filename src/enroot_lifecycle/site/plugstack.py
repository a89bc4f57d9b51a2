"""Finds Pyxis in plugstack.conf, read as Slurm reads it, and reads its options as Pyxis does."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from enroot_lifecycle.site import rooted
from enroot_lifecycle.site.includes import BYTE_ORDER_MARK, Includes, Setting
from enroot_lifecycle.site.slurm_conf import SlurmConf

PLUGIN_DIRECTORIES = ("/usr/local/lib/slurm", "/usr/lib64/slurm", "/usr/lib/*/slurm*", "/usr/lib/slurm")
YES, NO = ("1", "true", "yes", "y"), ("0", "false", "no", "n")
# Each option's values, where they are fixed, and the release that brought it.
OPTIONS: dict[str, tuple[tuple[str, ...], tuple[int, int]]] = {
    "runtime_path": ((), (0, 8)),
    "remap_root": (YES + NO, (0, 8)),
    "execute_entrypoint": (YES + NO, (0, 8)),
    "container_scope": (("global", "job"), (0, 9)),
    "sbatch_support": (YES + NO, (0, 12)),
    "use_enroot_load": (YES + NO, (0, 21)),
    "importer": ((), (0, 21)),
    "use_squashfuse": (YES + NO, (0, 22)),
}


@dataclass(frozen=True)
class Pyxis:
    entry: Setting
    plugin: str | None  # None if the file is not there
    version: tuple[int, ...] | None

    @property
    def scope(self) -> str:
        default = "job" if self.version and (0, 16) <= self.version < (0, 18) else "global"
        return self.entry.options.get("container_scope", default)

    @property
    def runtime_path(self) -> str:
        return self.entry.options.get("runtime_path", "/run/pyxis")

    @property
    def uses_squashfuse(self) -> bool:
        return self.entry.options.get("use_squashfuse") in YES

    @property
    def refuses_importer(self) -> bool:
        """slurmd does not start with an option that Pyxis does not know."""
        return bool(self.version and self.version < OPTIONS["importer"][1])


@dataclass(frozen=True)
class Plugstack:
    path: str
    pyxis: Pyxis | None
    faults: list[tuple[Setting, str]]  # lines that Slurm passes over or Pyxis refuses, and why
    others: list[Setting]  # the lines of the other plugins

    @property
    def spoiled(self) -> bool:
        """Whether Pyxis may be absent only because Slurm cannot use its line, or the include of it."""
        return any("pyxis" in each.value or "include" in each.key.lower() for each, _ in self.faults)


def read(conf: SlurmConf, root: Path) -> Plugstack:
    named = conf.get("PlugStackConfig")
    path = conf.beside(named.value if named else "plugstack.conf")
    pyxis, faults, others = None, [], []
    for entry, words in _entries(Includes(root), path, "") if rooted.exists(root, path) else ():
        if why := _why_passed_over(entry, words):
            faults.append((entry, why))
        elif "pyxis" not in posixpath.basename(entry.value):
            others.append(entry)
        elif not pyxis:
            plugin = _find_plugin(entry.value, conf, root)
            pyxis = Pyxis(entry, plugin, _version(root, plugin) if plugin else None)
            faults += [(entry, why) for word in words[2:] if (why := _refusal(word, pyxis.version))]
    return Plugstack(path, pyxis, faults, others)


def _why_passed_over(entry: Setting, words: list[str]) -> str | None:
    if entry.key.startswith(BYTE_ORDER_MARK):
        return "a byte-order mark makes Slurm pass over this line; save the file without one"
    if any(word.endswith("\r") for word in words):
        return "Slurm keeps the CR of this line's CRLF; save the file with Unix line ends"
    if entry.key not in ("required", "optional") or not entry.value:
        return "Slurm takes only required, optional or include, and then a path"
    return None


def has_job_prolog(entry: Setting, conf: SlurmConf, root: Path) -> bool:
    plugin = _find_plugin(entry.value, conf, root)
    return bool(plugin and b"slurm_spank_job_prolog\0" in rooted.peek(root, plugin))


def _entries(includes: Includes, path: str, place: str) -> Iterator[tuple[Setting, list[str]]]:
    with includes.reading(path, place) as text:
        for number, line in enumerate(text.split("\n"), 1):
            words = re.findall(r"[^ \t]+", line.partition("#")[0])
            if not "".join(words).strip(BYTE_ORDER_MARK + "\r"):
                continue
            kind, target, options = words[0], "".join(words[1:2]), words[2:]
            if kind == "include" and target and not target.endswith("\r"):
                for included in rooted.glob(includes.root, posixpath.join(posixpath.dirname(path), target)):
                    # Slurm finds no lines in a directory or behind a broken link, and goes on.
                    if rooted.under(includes.root, included).is_file():
                        yield from _entries(includes, included, f"{path}:{number}")
            else:
                pairs = dict(option.partition("=")[::2] for option in options)
                yield Setting(kind, target, path, number, pairs), words


def _find_plugin(name: str, conf: SlurmConf, root: Path) -> str | None:
    setting = conf.get("PluginDir")
    for directory in setting.value.split(":") if setting else PLUGIN_DIRECTORIES:
        for path in rooted.glob(root, posixpath.join(directory, name)):
            if rooted.exists(root, path):
                return path
    return None


def _version(root: Path, plugin: str) -> tuple[int, ...] | None:
    contents = rooted.peek(root, plugin)
    # Before 0.17, the message is a format, and the number a string of its own.
    if b"pyxis: version v%s" in contents:
        found = re.search(rb"(?<![\d.])(0)\.(\d\d?)\.(\d\d?)\0", contents)
    else:
        found = re.search(rb"pyxis: version v(\d{1,4})\.(\d{1,4})\.(\d{1,4})", contents)
    return tuple(map(int, found.groups())) if found else None


def _refusal(word: str, version: tuple[int, ...] | None) -> str | None:
    key, equals, value = word.partition("=")
    if key not in OPTIONS or not equals or (key == "remap_root" and version and version >= (0, 12)):
        # A release newer than our table may know more.
        return None if equals and version and version >= (0, 25) else f"Pyxis has no option {word!r}"
    values, since = OPTIONS[key]
    if version and version < since:
        return f"{key}= needs Pyxis {since[0]}.{since[1]}"
    return f"{key} takes {', '.join(values)}, not {value!r}" if values and value not in values else None
