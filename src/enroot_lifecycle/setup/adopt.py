"""Writes the cluster file that matches a site's own settings."""

import json
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field

from enroot_lifecycle.config import file, values
from enroot_lifecycle.config.settings import IMPORTER, Settings
from enroot_lifecycle.config.spelling import require_own_directory, spell
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.hooks.epilog import RENAME_SECONDS
from enroot_lifecycle.setup.shared import REPORTS, SITE, USERS, Shared
from enroot_lifecycle.setup.timeouts import GRACE_SECONDS
from enroot_lifecycle.site import enroot_conf, plugstack, rooted, slurm_conf
from enroot_lifecycle.site.software import Site, find_bin_dir
from enroot_lifecycle.text import printable

DEFAULTS = Settings()
# Seconds, the file and line that set them, and how they are spelled there.
Limit = tuple[int, str, str]


@dataclass
class Draft:
    lines: list[str] = field(default_factory=list)
    not_adopted: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n".join(self.lines) + "\n"

    def section(self, name: str) -> None:
        self.lines += ["", f"[{name}]"]

    def comment(self, text: str) -> None:
        self.lines += [f"# {line}" for line in textwrap.wrap(printable(text), 100, break_long_words=False)]

    def set(self, key: str, value: object, remark: str) -> None:
        self.lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}  # {printable(remark)}")

    def refuse(self, place: str, cause: str, fix: str) -> None:
        self.not_adopted.append(f"{place}: {cause}; {fix}")
        self.comment(f"Not adopted: {self.not_adopted[-1]}")

    def adopt(self, key: str, value: str, place: str, check: Callable[[object], object]) -> None:
        try:
            check(value)
            self.set(key, value, f"from {place}")
        except BadInput as error:
            self.refuse(place, f"{key}: {error.message}", error.hint)


def adopt(site: Site, shared: Shared | None = None) -> Draft:
    draft = Draft()
    draft.comment("The cluster file of enroot-lifecycle, made by `init` from this site's own settings.")
    _paths(site, draft)
    if shared:
        _shared(shared, draft)
    for write in (_slurm, _pyxis, _enroot, _precreate, _cleanup):
        write(site, draft)
    file.parse(draft.text)
    return draft


def _paths(site: Site, draft: Draft) -> None:
    conf = site.enroot_conf
    draft.section("paths")
    for name, key in enroot_conf.PATH_KEYS.items():
        setting, ours = conf.settings.get(key), getattr(DEFAULTS.paths, name)
        if not setting and not ours:
            continue
        place = setting.place if setting else conf.path
        try:
            if name == "runtime" and conf.is_default(name):
                cause = "follows each job's XDG_RUNTIME_DIR, which a hook cannot see"
                raise BadInput(
                    cause if setting else f"is not set, so it {cause}", f"make the line `{key} {spell(ours)}`"
                )
            path = require_own_directory(conf.template(name)) if ours else conf.template(name)
        except BadInput as error:
            fix = error.hint if setting else f"add the line `{key} {spell(ours)}`"
            draft.refuse(place, f"{key}: {error.message}", fix)
            continue
        # Only enroot.conf needs the backslashes that keep a shell from the rest.
        remark = f"from {place}" if setting else f"enroot's default, since {key} is not set"
        draft.set(name, spell(path).replace("\\\\", "\0").replace("\\", "").replace("\0", "\\"), remark)
    for ignored in conf.ignored:
        if ignored.setting.key in enroot_conf.PATH_KEYS.values():
            draft.refuse(ignored.setting.place, f"{ignored.setting.key}: {ignored.reason}", ignored.fix)


def _shared(shared: Shared, draft: Draft) -> None:
    draft.set("reports", f"{shared.top}/{REPORTS}", "login nodes answer from what each sweep leaves here")
    draft.section("images")
    draft.set("cache", f"{shared.top}/{USERS}/$(id -u)", "one node imports a user's image for all")
    draft.set("shared", f"{shared.top}/{SITE}", "`pull --shared` puts an image here for all users")
    draft.set("shared_owner", shared.owner, "the account that fills it")


def _slurm(site: Site, draft: Draft) -> None:
    draft.section("slurm")
    draft.set("conf", site.slurm.path, "the file that was read")
    if directory := find_bin_dir(site.root, site.slurm):
        draft.set("bin_dir", directory, "where squeue is")
    else:
        fix = "run this as root while slurmd runs, or set slurm.bin_dir to the one that holds it"
        draft.refuse("squeue", "is in none of the usual directories", fix)


def _pyxis(site: Site, draft: Draft) -> None:
    draft.section("pyxis")
    for entry, why in site.plugstack.faults:
        # Another plugin's line is for `doctor` to report.
        if "pyxis" in entry.value or "include" in entry.key.lower():
            draft.refuse(entry.place, why, "correct the line")
    if not (pyxis := site.plugstack.pyxis):
        if not site.plugstack.spoiled:
            draft.refuse(site.plugstack.path, "loads no Pyxis", "add its line, and run init again")
        return
    place, options = pyxis.entry.place, pyxis.entry.options
    if pyxis.scope in ("global", "job"):
        draft.set("container_scope", pyxis.scope, f"from {place}")
    if not pyxis.version and "container_scope" not in options:
        draft.comment('The version of Pyxis cannot be told. With 0.16 or 0.17, make that "job".')
    draft.adopt("runtime_path", pyxis.runtime_path, place, values.word_path)
    if pyxis.plugin or pyxis.entry.value.startswith("/"):
        draft.adopt("plugin", pyxis.plugin or pyxis.entry.value, place, values.word_path)
    if importer := options.get("importer"):
        if rooted.same_file(site.root, importer, IMPORTER):
            draft.set("importer", True, f"from {place}")
        else:
            draft.comment(f"Pyxis keeps the site's own importer, {importer}.")
    elif pyxis.version and pyxis.version >= plugstack.OPTIONS["importer"][1]:
        draft.set("importer", True, "cache registry images; `install` prints the line for plugstack.conf")


def _enroot(site: Site, draft: Draft) -> None:
    draft.section("enroot")
    draft.set("wrapper", True, "run the node service, so that unchanged steps get their containers at once")
    if site.enroot and site.enroot != enroot_conf.find_enroot(site.root):
        draft.adopt("program", site.enroot.program, "slurmd's PATH", values.plain_path)


def _precreate(site: Site, draft: Draft) -> None:
    draft.section("precreate")
    if cold := "serial" not in site.slurm.prolog_flags():
        draft.set("cold", True, "false: never unpack in the prolog")
    else:
        draft.set("cold", False, "under PrologFlags=Serial, one unpacking would hold up every job's hooks")
    limits = _hook_limits(site, "prolog")
    if (wait := site.slurm.srun_wait()) and cold:
        limits.append((wait, site.slurm.path, f"the {wait}s that this Slurm's srun waits for a prolog"))
    _fit_timeout(draft, "prolog", "timeout", limits, DEFAULTS.precreate.timeout, 0)


def _hook_limits(site: Site, hook: str) -> list[Limit]:
    limit = site.slurm.hook_timeout(hook)
    return [(slurm_conf.seconds(limit) or 0, limit.place, f"{limit.key}={limit.value}")] if limit else []


def _fit_timeout(
    draft: Draft, hook: str, key: str, limits: list[Limit], default: int, other_work: int
) -> None:
    if not limits:
        return
    seconds, place, spelled = min(limits)
    left = seconds - other_work - GRACE_SECONDS
    # A second grace as a margin, where the limit has room for one.
    room = max(left - GRACE_SECONDS, left // 2)
    if room < 1:
        draft.refuse(place, f"{spelled} leaves the {hook} no time", "raise it")
    elif room < default:
        draft.set(key, f"{room}s", f"below {spelled}, at {place}")


def _cleanup(site: Site, draft: Draft) -> None:
    draft.section("cleanup")
    draft.set("mode", "enforce", 'a job\'s containers go with it; "observe" only logs what would go')
    draft.set("named", "keep", 'no named container is deleted; "idle" removes those that nobody starts')
    limits = _hook_limits(site, "epilog")
    _fit_timeout(draft, "epilog", "epilog_timeout", limits, DEFAULTS.cleanup.epilog_timeout, RENAME_SECONDS)
