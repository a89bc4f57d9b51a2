"""Decides what `install` and `uninstall` change. It changes nothing itself."""

import os
import posixpath
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import click

from enroot_lifecycle.config.file import Cluster, pattern_warnings
from enroot_lifecycle.config.settings import CLUSTER_FILE, IMPORTER, WRAPPER, Settings
from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.errors import BadInput, Failure, explain
from enroot_lifecycle.setup import (
    changes,
    contents,
    machine,
    manifest,
    placement,
    public_wrapper,
    slurmd_path,
    timeouts,
    tmpfiles,
)
from enroot_lifecycle.setup.changes import Change, Content
from enroot_lifecycle.setup.manifest import Manifest, digest
from enroot_lifecycle.setup.manual import MARK, PATHS
from enroot_lifecycle.site import guard, plugstack, rooted, site_hooks, slurm_conf
from enroot_lifecycle.site.guard import RETIRED
from enroot_lifecycle.site.site_hooks import HOOKS, Hook
from enroot_lifecycle.site.slurm_conf import SlurmConf

SAVED = "/etc/enroot-lifecycle/saved"
# A file of the deb and the rpm, which bring the man page and the completions.
PACKAGED = "/usr/lib/enroot-lifecycle/setup"
THEN = "run `scontrol reconfigure`, and run this again"


@dataclass
class Plan:
    changes: list[Change] = field(default_factory=list)  # in the order in which they are safe
    during: Manifest = field(default_factory=Manifest)  # covers both states, should the run be killed
    after: Manifest = field(default_factory=Manifest)
    hooks: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # for slurm.conf


def install(
    root: Path, cluster: Cluster, source: str, program: click.Group, replace: bool, keep_service: bool = False
) -> Plan:
    """`source` is the file that the cluster was read from."""
    settings = cluster.settings
    planner = _Planner(root, settings, keep_service, placement.read_conf(root, settings))
    plan, conf = planner.plan, planner.conf or SlurmConf(settings.slurm.conf)
    if not planner.conf:
        if machine.is_live(root):
            raise BadInput(f"{conf.path}: no such file", "set slurm.conf in the cluster file")
        plan.notes.append(f"the image has no {conf.path}, so the hooks go to their usual places")
    places = placement.place_hooks(conf, root)
    plan.hooks = {hook: each.path for hook, each in places.items()}
    plan.lines = [
        *(each.line for each in places.values() if each.line),
        *timeouts.conf_lines(conf, settings),
    ]
    plan.notes += [line for each in places.values() for line in each.advice]
    if warning := timeouts.srun_gives_up(conf, settings):
        plan.notes.append(f"warning: {'; '.join(warning)}")
    plan.notes += _cold_advice(conf, settings)
    plan.notes += slurmd_path.warnings(root, settings) + pattern_warnings(settings)
    if settings.pyxis.importer:
        plan.notes += _importer_advice(root, plugstack.read(conf, root).pyxis)
    wanted = contents.wanted(cluster, places, program)
    wanted |= public_wrapper.files(root, wanted) | slurmd_path.files(root, settings)
    if rooted.exists(root, PACKAGED):
        # Those in /usr/local would hide the package's, and outlive its upgrades.
        wanted = {path: content for path, content in wanted.items() if path not in PATHS.values()}
    if Path(source).resolve() == rooted.under(root.resolve(), CLUSTER_FILE):
        wanted[CLUSTER_FILE] = changes.read(root, CLUSTER_FILE) or wanted[CLUSTER_FILE]
        if CLUSTER_FILE not in planner.ours:
            del wanted[CLUSTER_FILE]
    for path, content in wanted.items():
        planner.put(path, content)
    conflicts = site_hooks.conflicts(conf, root, settings)
    for conflict in {rooted.locate(root, each.path): each for each in conflicts}.values():
        planner.resolve_conflict(conflict, placement.movable(conflict, conf, root), replace)
    staying = {rooted.locate(root, path) for path in wanted}
    planner.take_away([path for path in planner.ours if rooted.locate(root, path) not in staying])
    return planner.finish()


def _cold_advice(conf: SlurmConf, settings: Settings) -> list[str]:
    if not settings.precreate.cold:
        refusal = "the prolog refuses a request for an image that is not warm or trusted"
        if settings.enroot.wrapper:
            return [f"precreate.cold is false: while the service is down, {refusal}"]
        return [f"precreate.cold is false: {refusal}, so jobs should call `enroot-lifecycle ensure`"]
    if "serial" in conf.prolog_flags():
        return [
            "under PrologFlags=Serial, one unpacking holds up every job's hooks:"
            " take Serial out if the site's hooks allow it, or set precreate.cold = false"
        ]
    return []


def _names_importer(root: Path, pyxis: plugstack.Pyxis) -> bool:
    return rooted.same_file(root, pyxis.entry.options.get("importer", ""), IMPORTER)


def _importer_advice(root: Path, pyxis: plugstack.Pyxis | None) -> list[str]:
    if not pyxis or _names_importer(root, pyxis):
        return []
    entry = pyxis.entry
    if pyxis.refuses_importer:
        return [f"leave {entry.place} as it is, and set pyxis.importer = false: importer= needs Pyxis 0.21"]
    options = [f"{key}={value}" for key, value in {**entry.options, "importer": IMPORTER}.items()]
    return [
        f"Once every node has the importer, make this the line of Pyxis at {entry.place}:",
        f"  {' '.join([entry.key, entry.value, *options])}",
    ]


def uninstall(root: Path, settings: Settings, keep_cluster_file: bool, keep_service: bool = False) -> Plan:
    # A wrong path in the cluster file must not stand in the way of backing out.
    if not rooted.exists(root, settings.slurm.conf):
        settings = settings.replace(slurm=settings.slurm.replace(conf=slurm_conf.DEFAULT))
    try:
        planner = _Planner(root, settings, keep_service, placement.read_conf(root, settings))
    except BadInput as error:
        planner = _Planner(root, settings, keep_service, None, _may_name_it(error))
    for path in planner.before.retired:
        planner.restore(path)
    planner.take_away([path for path in planner.ours if path != CLUSTER_FILE])
    if found := planner.ours.get(CLUSTER_FILE):
        if keep_cluster_file or planner.files.keys() & {IMPORTER, *contents.SERVICE_FILES}:
            planner.files[CLUSTER_FILE] = digest(found)
        else:
            planner.take_away([CLUSTER_FILE])
    if any(posixpath.basename(path) == site_hooks.OUR_NAME for path in planner.going()):
        planner.plan.notes += tmpfiles.advice(root, settings, planner.site_prologs())
    return planner.finish()


def _may_name_it(error: BadInput) -> str:
    return f"Slurm's settings may name it, and cannot be read ({error.message}); correct that, {THEN}"


class _Planner:
    def __init__(
        self, root: Path, settings: Settings, keep_service: bool, conf: SlurmConf | None, unreadable: str = ""
    ) -> None:
        """`unreadable` says why there is no `conf`, where the node has a slurm.conf."""
        self.root, self.plan, self.before = root, Plan(), manifest.read(root)
        self.keep_service, self.unreadable = keep_service, unreadable
        self.noted = {rooted.locate(root, path): each for path, each in self.before.files.items()}
        self.placed: dict[Path, str] = {}
        self.conf, self.slurm = conf, settings.slurm
        self.routes = self._routes(self.conf) if self.conf else []
        self.files: dict[str, str] = {}
        self.retired = set(self.before.retired)
        # No manifest lists what `render --out /` wrote, and a manifest may be lost.
        reached = [path for _, route in reversed(self.routes) for path in rooted.glob(root, route.pattern)]
        scripts = [*map(placement.private_path, reversed(HOOKS)), *filter(placement.is_our_script, reached)]
        fixed = [*contents.template_paths(), *PATHS.values(), *contents.LINKS.values(), *slurmd_path.PATHS]
        # Links may give a file several paths, and it must be changed once.
        spellings: dict[Path, str] = {}
        for path in [*fixed, *scripts, public_wrapper.PATH, *self.before.files]:
            spellings.setdefault(rooted.locate(root, path), path)
        self.ours = {
            path: found
            for path in spellings.values()
            if path != public_wrapper.PATH or public_wrapper.is_ours(root)
            if (found := changes.read(root, path)) and self._is_ours(path, found)
        }

    def _routes(self, conf: SlurmConf) -> list[tuple[Hook, placement.Route]]:
        return [(hook, route) for hook in HOOKS for route in placement.routes(conf, hook, self.root)]

    @cached_property
    def _running_routes(self) -> list[tuple[Hook, placement.Route]] | Failure:
        path = self.conf.path if self.conf else self.slurm.conf
        try:
            return self._routes(machine.running_conf(self.slurm, path)) if machine.is_live(self.root) else []
        except (Failure, OSError) as error:
            return explain(error)

    def going(self) -> list[str]:
        return [each.path for each in self.plan.changes if each.after in (None, contents.PLACEHOLDER)]

    def site_prologs(self) -> list[str]:
        """The site's own, with those that are about to come back."""
        running = site_hooks.scripts_run(self.conf, "prolog", self.root) if self.conf else []
        back = [RETIRED + path for path in self.before.retired]
        return [path for path in [*running, *back] if not site_hooks.is_ours(path)]

    def _noted(self, path: str) -> str | None:
        return self.noted.get(rooted.locate(self.root, path))

    def _is_ours(self, path: str, found: Content) -> bool:
        if found.mode is None and contents.LINKS.get(os.fsdecode(found.data)) == path:
            return True
        if path == public_wrapper.PATH:
            return public_wrapper.is_ours(self.root)
        return self._noted(path) == digest(found) or (path != CLUSTER_FILE and MARK.encode() in found.data)

    def _change(self, path: str, after: Content | None) -> None:
        if (before := changes.read(self.root, path)) != after:
            self.plan.changes.append(Change(path, before, after))

    def _save(self, path: str, found: Content) -> None:
        copy = f"{SAVED}{path}.{digest(found)[:12]}"
        self._change(copy, found)
        self.plan.notes.append(f"{path} is not as we left it; a copy is kept as {copy}")

    def _replace(self, path: str, after: Content | None) -> None:
        found = changes.read(self.root, path)
        known = (self._noted(path), after and digest(after))
        if found and digest(found) not in known and path not in contents.LINKS.values():
            self._save(path, found)
        # Whoever owns a file of ours can have root run what they like.
        if found and after and found.owner and found.owner[0] not in (0, os.geteuid()):
            self.plan.changes.append(Change(path, found, Content(after.data, after.mode)))
        else:
            self._change(path, after)
        if after:
            self.files[path] = digest(after)

    def put(self, path: str, content: Content) -> None:
        if (other := self.placed.setdefault(rooted.locate(self.root, path), path)) != path:
            raise Failure(
                f"{other} and {path} are one file, so nothing was changed",
                "put a directory in place of the link that joins them",
            )
        found = changes.read(self.root, path)
        if found and found.data == content.data and path == CLUSTER_FILE and path not in self.before.files:
            return
        if found and found.data != content.data and not self._is_ours(path, found):
            raise Failure(
                f"{rooted.locate(self.root, path)} is not ours to overwrite, so nothing was changed",
                "leave out --cluster to use it, or move it away" if path == CLUSTER_FILE else "move it away",
            )
        self._replace(path, content)

    def take_away(self, paths: list[str]) -> None:
        # The manifest lists the files in the order of their making.
        known = [*self.noted, *(rooted.locate(self.root, path) for path in paths)]
        for path in sorted(paths, key=lambda path: -known.index(rooted.locate(self.root, path))):
            if self.keep_service and path in contents.SERVICE_FILES:
                self.files[path] = digest(self.ours[path])
            elif self.keep_service and path in public_wrapper.BOTH:
                self._replace(path, public_wrapper.leaving(self.ours.get(WRAPPER, self.ours[path])))
            elif path == IMPORTER and (need := self._need_of_importer()):
                self.files[path] = digest(self.ours[path])
                self.plan.notes.append(f"{path} stays: {need}")
            elif not (need := self._need_of(path, paths)):
                self._replace(path, None)
            elif placement.script_behind(path):
                self.files[path] = digest(self.ours[path])
                self.plan.notes.append(f"{path} stays, and runs the site's script alone: {need}")
            else:
                self._replace(path, contents.PLACEHOLDER)
                self.plan.notes.append(f"{path} stays, and does nothing: {need}")

    def _need_of_importer(self) -> str | None:
        try:
            pyxis = plugstack.read(self.conf, self.root).pyxis if self.conf else None
        except BadInput as error:
            return _may_name_it(error)
        if pyxis and _names_importer(self.root, pyxis):
            return f"{pyxis.entry.place} names it; remove that option, {THEN}"
        return self.unreadable or None

    def _need_of(self, path: str, going: list[str]) -> str | None:
        """Why a hook would fail without the file."""
        theirs = placement.script_behind(path)
        if not placement.is_our_script(path):
            return None
        if self.unreadable:
            return self.unreadable
        if not self.conf and machine.is_live(self.root):
            return "slurm.conf cannot be found, and may name it"
        coming = [change.path for change in self.plan.changes if change.after]
        gone = {rooted.locate(self.root, each) for each in going}

        def needs_it(route: placement.Route) -> bool:
            matches = [*rooted.glob(self.root, route.pattern), *filter(route.takes, coming)]
            others = {rooted.locate(self.root, each) for each in matches} - gone
            return route.links_to(path) or (route.takes(path) and not (others or route.may_be_empty))

        for hook, route in self.routes:
            if needs_it(route):
                if theirs:
                    self.plan.lines.append(placement.conf_line(hook.title(), theirs))
                return f"{route.place} names it; {'change' if theirs else 'remove'} that line, {THEN}"
        if isinstance(running := self._running_routes, Failure):
            return f"Slurm may still name it ({running.message}); run this again when scontrol answers"
        if any(needs_it(route) for _, route in running):
            return f"`scontrol show config` still names it; change the controller's slurm.conf too, {THEN}"
        return None

    def resolve_conflict(self, conflict: site_hooks.Conflict, movable: bool, replace: bool) -> None:
        guarded = guard.is_guard(self.root, conflict.path)
        path = guard.retired_as(self.root, conflict.path) if guarded else conflict.path
        found = changes.read(self.root, path)
        # A link would lead elsewhere from its new place.
        guardable = bool(conflict.hidden and found and found.mode)
        if movable and replace and not guarded:
            self._retire(path, None)
            self.plan.notes.append(f"{path} is retired to {RETIRED}, and `uninstall` restores it")
        elif guardable and guarded:
            self._change(path, Content(guard.text(path, conflict.hidden), 0o755))
            self.retired.add(path)
        elif guardable and replace:
            self._retire(path, Content(guard.text(path, conflict.hidden), 0o755))
            unseen = ", ".join(map(spell, conflict.hidden))
            self.plan.notes.append(
                f"{path} now runs from {RETIRED}, and cannot see {unseen}; `uninstall` restores it"
            )
        else:
            advice = "`install --replace` retires it" if movable else "take that part out of it by hand"
            if guardable and not movable:
                advice = "`install --replace` keeps it out of there"
            if conflict.foreign:
                advice = f"it stays, since {conflict.foreign} is not one of the cluster file's paths"
            self.plan.notes.append(f"conflict: {path}:{conflict.line}: {conflict.reason}; {advice}")

    def _retire(self, path: str, successor: Content | None) -> None:
        found, earlier = changes.read(self.root, path), changes.read(self.root, RETIRED + path)
        if earlier and earlier != found:
            self._save(RETIRED + path, earlier)
        self._change(RETIRED + path, found)
        self._change(path, successor)
        self.retired.add(path)

    def restore(self, path: str) -> None:
        copy, found = changes.read(self.root, RETIRED + path), changes.read(self.root, path)
        self.retired.remove(path)
        if not (copy or found):
            self.plan.notes.append(f"{path} cannot be restored: its copy in {RETIRED} is gone")
        elif copy and found and copy != found and guard.MARKER not in found.data:
            self.plan.notes.append(f"{path} is back already; the one that we retired stays in {RETIRED}")
        elif copy:
            self._change(path, copy)
            self._change(RETIRED + path, None)

    def finish(self) -> Plan:
        plan, before = self.plan, self.before
        written = [change.path for change in plan.changes if change.after]
        made = changes.missing_directories(self.root, [*written, manifest.PATH] if written else [])
        ours = sorted({*before.directories, *made})
        plan.during = Manifest(self.files | before.files, ours, sorted({*before.retired, *self.retired}))
        plan.after = Manifest(self.files, ours, sorted(self.retired))
        return plan
