"""The strategy by which containers are made on this node, and why not a faster one."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from enroot_lifecycle.config.template import in_home, is_personal
from enroot_lifecycle.doctor.facts import Facts
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.setup import trials
from enroot_lifecycle.site.enroot_conf import finds_wrapper
from enroot_lifecycle.site.finding import Finding
from enroot_lifecycle.stack import slurmd
from enroot_lifecycle.state.node import is_safe

OVERLAYS = ("trusted", "lazy", "store")
# With any of these, nothing of ours makes a container.
HOOKS_IDLE = ("cluster-file-missing", "hook-not-wired", "hook-interpreter", "disabled", "data-on-network")


@dataclass
class Strategy:
    way: str  # the fastest that works here
    reason: str
    why_not: dict[str, str] = field(default_factory=dict)  # for each faster one
    # Unchanged steps depend on the wrapper and the service too.
    steps: str = ""
    steps_reason: str = ""
    tried: bool = False

    def lines(self) -> Iterator[str]:
        yield f"containers: {self.way}: {self.reason}"
        if len(reasons := set(self.why_not.values())) == 1 and len(self.why_not) > 1:
            *others, last = self.why_not
            yield f"  not {', '.join(others)} or {last}: {reasons.pop()}"
        else:
            yield from (f"  not {way}: {why}" for way, why in self.why_not.items())
        if self.steps_reason:
            yield f"  unchanged steps: {self.steps}: {self.steps_reason}"
        if self.steps in OVERLAYS:
            yield "  registry images: layers: an overlay on them, unless a cache has the image as a file"
        if not self.tried and self.way in OVERLAYS:
            yield "  judged by the settings: only root on a live node can try it"

    def summary(self) -> str:
        steps = "" if self.steps == self.way else f", unchanged steps: {self.steps}"
        return f"containers: {self.way}{steps}"


def choose_strategy(facts: Facts, findings: list[Finding]) -> Strategy:
    """Judges by the findings so far, and adds its own to them."""
    judge = _Judge(facts, findings)
    found = judge.for_requests()
    found.steps, found.steps_reason = judge.for_steps(found.way)
    return found


class _Judge:
    def __init__(self, facts: Facts, findings: list[Finding]) -> None:
        self.facts, self.settings, self.findings = facts, facts.settings, findings
        self.may_try = bool(facts.mounts and facts.cluster_path) and os.geteuid() == 0

    def _found(self, *ids: str) -> str | None:
        return next((f"{each.message} [{each.id}]" for each in self.findings if each.id in ids), None)

    def _report(self, id: str, message: str, fix: str = "") -> str:
        self.findings.append(finding(id, self.facts.cluster_path, message, fix))
        return message

    def _try(self, trial: Callable[[], None]) -> str | None:
        return trials.why_not(trial) if self.may_try else None

    def for_requests(self) -> Strategy:
        if why := self._found(*HOOKS_IDLE) or self._data_is_open():
            return Strategy("extract", "each step unpacks a copy of its own", dict.fromkeys(OVERLAYS, why))
        not_shared = why = self._no_overlay_wanted() or self._no_place()
        if not why and (not_shared := self._try(partial(trials.store_overlay, self.settings, True))):
            why = self._try(partial(trials.store_overlay, self.settings, False))
            why = why and self._report("no-overlays", f"no overlay can be mounted: {why}")
        if why:
            return Strategy("extract", "each container is a copy of its own", dict.fromkeys(OVERLAYS, why))
        whose = (
            f"each user's own, since there are no idmapped mounts ({not_shared})" if not_shared else "shared"
        )
        means = {
            "trusted": "an overlay on the file of a trusted image",
            "lazy": "an overlay on the image's file, read through FUSE, until it is in the store",
            "store": f"an overlay on an unpacked copy in {self.facts.store}, which is {whose}",
        }
        why_not = {
            way: why for way, why in (("trusted", self._not_trusted()), ("lazy", self._not_lazy())) if why
        }
        first, *others = (way for way in OVERLAYS if way not in why_not)
        reason = "; ".join([means[first], *(f"otherwise {way}: {means[way]}" for way in others)])
        faster = {way: why_not[way] for way in OVERLAYS[: OVERLAYS.index(first)]}
        return Strategy(first, reason, faster, tried=self.may_try)

    def _data_is_open(self) -> str | None:
        """The prolog works in no shared directory where one user can replace another's containers."""
        data = self.settings.paths.data
        if is_personal(data) or not (self.facts.mounts and os.access(data, os.R_OK)):
            return None
        with open_directory(os.path.realpath(data)) as cursor:
            if cursor.guarded:
                return None
        message = f"all users share {data}, and one can replace another's containers there"
        return self._report("no-overlays", message, "make it and its parents root's, and give it mode 1777")

    def _no_overlay_wanted(self) -> str | None:
        if self.settings.precreate.strategy == "extract":
            return 'precreate.strategy is "extract"'
        if self.settings.pyxis.container_scope != "job" or finds_wrapper(self.facts.root, slurmd.EPILOG_PATH):
            return None
        return self._found("epilog-misses-wrapper") or (
            "under container_scope=job an overlay needs the wrapper where Pyxis's epilog looks,"
            " and enroot.wrapper is false"
        )

    def _no_place(self) -> str | None:
        if not self.facts.mounts or is_safe(place := self.facts.store, self.facts.mounts):
            return None
        message = f"the store has no safe place: someone other than root can change {place}"
        return self._report("no-overlays", f"{message} or a directory above it, or it is not on a local disk")

    def _not_trusted(self) -> str | None:
        rules = self.settings.precreate
        if not (rules.trusted_image_dirs or rules.trusted_owners or self.settings.images.shared):
            return "precreate.trusted_image_dirs, precreate.trusted_owners and images.shared name no image"
        why = self._try(partial(trials.trusted_overlay, self.settings))
        return why and self._report("trusted-unavailable", f"the kernel cannot mount an image here: {why}")

    def _not_lazy(self) -> str | None:
        if self.settings.precreate.first_use != "lazy":
            return f'precreate.first_use is "{self.settings.precreate.first_use}"'
        return self._found("lazy-unavailable")

    def for_steps(self, way: str) -> tuple[str, str]:
        """With no reason if they go the same way as requests."""
        if self.facts.pyxis and self.facts.pyxis.uses_squashfuse:
            return (
                "fuse",
                "under use_squashfuse=1, Pyxis mounts an image file unless the container has a name",
            )
        if not self.facts.wants_wrapper:
            return "enroot", "each unpacks its own copy, since enroot.wrapper is not on"
        if why := self._found("wrapper-not-found", "package-closed"):
            return "enroot", why
        if way == "extract":
            return way, ""
        if in_home(self.settings.paths.data):
            return "extract", "the service does not serve a data path in a home directory"
        if why := self._found("mounts-hidden") or self._found("service-not-answering"):
            return "extract", why
        return way, ""
