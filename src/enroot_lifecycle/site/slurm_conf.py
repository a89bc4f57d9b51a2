"""Reads slurm.conf, and the files beside it that share its syntax, as Slurm does."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.site import rooted
from enroot_lifecycle.site.includes import BYTE_ORDER_MARK, Includes, Setting
from enroot_lifecycle.stack import slurmd
from enroot_lifecycle.text import is_number, shorten

CONFIGLESS = "/run/slurm/conf/slurm.conf"
DEFAULT = "/etc/slurm/slurm.conf"
USUAL_PLACES = (
    DEFAULT,
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/usr/local/etc/slurm/slurm.conf",
    "/opt/slurm/etc/slurm.conf",
    CONFIGLESS,
)
BLANKS = " \t\r\v\f"
PAIR = re.compile(r'\s*([\w.]+)\s*[-*+/]?=\s*(?:"([^"]*)"|(\S+))(?=\s|$)', re.ASCII)
INCLUDE = re.compile(r"include\s+(\S+)\s*", re.ASCII | re.IGNORECASE)
# What we act on. Any other line passes, whatever it holds: a later Slurm may well read it.
OUR_CONCERN = re.compile(
    r"\s*(include|(prolog|epilog|prologepilog|batchstart|suspend|resume)timeout|prolog|epilog|prologflags"
    r"|plugstackconfig|plugindir|clustername|jobcontainertype|namespacetype)\b",
    re.ASCII | re.IGNORECASE,
)
HOOK_KEYS = ("prolog", "epilog")
# The options of slurmd that take no value may stand before -f in one word.
CONF_OPTION = re.compile(r"(?:^|\0)-[bcDhMsvZ]*f\0?(/[^\0]*)")


@dataclass(frozen=True)
class SlurmConf:
    path: str
    settings: list[Setting] = field(default_factory=list)
    release: tuple[int, int] | None = None  # of the Slurm that reads it, if that can be told

    def all(self, key: str) -> list[Setting]:
        return [setting for setting in self.settings if setting.key.lower() == key.lower()]

    def get(self, key: str) -> Setting | None:
        """The last one wins."""
        return next(reversed(self.all(key)), None)

    def beside(self, name: str) -> str:
        """Slurm looks for a relative name in slurm.conf's directory, whichever file holds the name."""
        return posixpath.join(posixpath.dirname(self.path), name)

    def hook_setting(self, setting: Setting) -> Setting:
        """With the script's full path. Its option `relative` then has the name as it was written."""
        if setting.value.startswith("/") or not setting.value:
            return setting
        path = self.beside(setting.value)
        # Only the files can tell where a `..` leads.
        path = path if "/../" in path else posixpath.normpath(path)
        return replace(setting, value=path, options={"relative": setting.value})

    def in_force(self) -> "SlurmConf":
        """Without the Prolog= and Epilog= lines that a later one overrides, as before 24.05."""
        if not self.release or self.release >= (24, 5):
            return self
        lost = [setting for key in HOOK_KEYS for setting in self.all(key)[:-1]]
        return replace(self, settings=[setting for setting in self.settings if setting not in lost])

    def is_configless(self) -> bool:
        parameters = self.get("SlurmctldParameters")
        enabled = parameters and "enable_configless" in parameters.value.lower()
        return bool(enabled) or self.path == CONFIGLESS or self.path.endswith("/conf-cache/slurm.conf")

    def srun_wait(self) -> int | None:
        """How long srun and salloc wait for the prolog. From 23.02 on there is no limit."""
        if not self.release or self.release >= (23, 2) or "nohold" in self.prolog_flags():
            return None
        limits = [
            seconds(setting) if (setting := self.get(key)) else default
            for key, default in (("SuspendTimeout", 30), ("ResumeTimeout", 60))
        ]
        return 5 * sum(filter(None, limits)) if all(limits) else None

    def prolog_flags(self) -> set[str]:
        """In lower case, with the Alloc that other flags imply. DeferBatch does so only from 26.05 on."""
        setting = self.get("PrologFlags")
        flags = set(setting.value.lower().split(",")) if setting else set()
        implying = {"contain", "forcerequeueonfail", "nohold", "runinjob", "x11"}
        return flags | {"alloc"} if flags & implying else flags

    def hook_timeout(self, hook: str) -> Setting | None:
        """The setting that limits the prolog or the epilog, if one does."""
        setting = self.get(f"{hook}Timeout") or self.get("PrologEpilogTimeout")
        return setting if setting and seconds(setting) not in (None, 0, 65534, 65535) else None


def seconds(setting: Setting) -> int | None:
    """None for no limit. Slurm reads a number as C does, so 0600 is octal."""
    if setting.value.lower() in ("infinite", "unlimited"):
        return None
    if re.fullmatch(r"0[0-7]{1,8}|0[xX][0-9a-fA-F]{1,8}", setting.value):
        return int(setting.value, 16 if "x" in setting.value.lower() else 8)
    if not is_number(setting.value):
        raise BadInput(
            f"{setting.place}: {setting.key}={shorten(setting.value, 40)} is not a number",
            "Slurm takes plain seconds here",
        )
    return int(setting.value)


def locate(root: Path, preferred: str | None = None) -> str:
    """A path that someone chose is never passed over: another file would describe another cluster."""
    if preferred and preferred != DEFAULT and not rooted.exists(root, preferred):
        raise BadInput(f"{preferred}: no such file", "correct slurm.conf in the cluster file, or SLURM_CONF")
    chosen = [preferred] if preferred and preferred != DEFAULT else _of_slurmd(root)
    for path in (*chosen, *USUAL_PLACES):
        if rooted.exists(root, path):
            return path
    raise BadInput(
        f"found no slurm.conf in {', '.join(map(posixpath.dirname, USUAL_PLACES))}",
        "name it: --slurm-conf for init, and slurm.conf in the cluster file for the rest",
    )


def _of_slurmd(root: Path) -> Iterator[str]:
    for each in slurmd.running() if root == Path("/") else ():
        yield from CONF_OPTION.findall("\0".join(each.arguments))
        if any(argument.startswith("--conf-server") for argument in each.arguments):
            yield CONFIGLESS
        yield from filter(posixpath.isabs, [each.environment.get("SLURM_CONF", "")])
        # The default of a build that has a prefix of its own.
        if (prefix := posixpath.dirname(posixpath.dirname(each.program))) not in ("/", "/usr", "/usr/local"):
            yield f"{prefix}/etc/slurm.conf"


def read(path: str, root: Path) -> SlurmConf:
    conf, includes = SlurmConf(path), Includes(root)

    def read_file(file: str, included_at: str) -> None:
        with includes.reading(file, included_at) as text:
            for number, line in _lines(text):
                if include := INCLUDE.fullmatch(line):
                    # Slurm expands no glob, and reads none of its matches.
                    if "*" in include[1]:
                        continue
                    place = f"{file}:{number}"
                    name = _included(conf, include[1], place)
                    # Before 23.02, a relative name starts at the file that holds it.
                    older = posixpath.join(posixpath.dirname(file), name)
                    use_older = not rooted.exists(root, conf.beside(name)) and rooted.exists(root, older)
                    read_file(older if use_older else conf.beside(name), place)
                elif setting := _setting(line, file, number):
                    is_hook = setting.key.lower() in HOOK_KEYS
                    conf.settings.append(conf.hook_setting(setting) if is_hook else setting)

    read_file(path, "")
    return conf


def read_beside(conf: SlurmConf, name: str, root: Path) -> list[Setting]:
    """The lines of a file such as gres.conf, if the site has it."""
    return read(conf.beside(name), root).settings if rooted.exists(root, conf.beside(name)) else []


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Comments go first, inside quotes too; then continued lines are joined; then backslashes go."""
    pieces: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = re.sub(r"(\\.)|#.*", r"\1", line)
        trimmed = line.rstrip(BLANKS)
        if (len(trimmed) - len(trimmed.rstrip("\\"))) % 2:
            pieces.append(trimmed[:-1])
        else:
            yield number - len(pieces), re.sub(r"\\(.)", r"\1", "".join([*pieces, line]))
            pieces = []


def _included(conf: SlurmConf, name: str, place: str) -> str:
    if "%c" in name:
        if not (cluster := conf.get("ClusterName")):
            raise BadInput(f"{place}: %c comes before ClusterName", "move ClusterName above this line")
        name = name.replace("%c", cluster.value.lower())
    return name


def _setting(line: str, file: str, number: int) -> Setting | None:
    if line.startswith(BYTE_ORDER_MARK):
        raise BadInput(f"{file}:{number}: Slurm cannot read a byte-order mark", "save the file without one")
    pairs: list[tuple[str, str]] = []
    end, ours = 0, OUR_CONCERN.match(line)
    while not (ours and pairs) and (pair := PAIR.match(line, end)):
        pairs.append((pair[1], pair[3] or pair[2]))
        end = pair.end()
    if ours and (rest := line[end:].strip(BLANKS)):
        raise BadInput(
            f"{file}:{number}: Slurm cannot read {shorten(rest, 60)!r}",
            "a line holds one Key=value, with no blank in an unquoted value; Include starts in column 1",
        )
    if not pairs:
        return None
    (key, value), *others = pairs
    return Setting(key, value, file, number, {name.lower(): text for name, text in others})
