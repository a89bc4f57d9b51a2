"""What goes and why, for one user. The hooks, the sweeper, a dry run and `status` all follow this plan."""

from __future__ import annotations

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.template import is_personal
from enroot_lifecycle.linux.files import TEMPORARY
from enroot_lifecycle.policy import ownership
from enroot_lifecycle.policy.facts import Decision, Inventory, Item, Record, Situation
from enroot_lifecycle.stack import pyxis
from enroot_lifecycle.text import duration
from enroot_lifecycle.value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

UNPACKING = "it is being unpacked"
BY_HAND = "made by hand with enroot, so it is left alone"
LEFT_BY = {
    "trash": "left by a removal that did not finish",
    "staging": "left by an unpacking that was stopped",
}


class Plan(Value):
    decisions: Sequence[Decision]
    dead: Sequence[Record]  # runs that ended with no epilog, as they are now to be recorded
    live: bool  # whether the user has a live job here
    spent: Sequence[Record]  # records that nothing needs once the decisions are carried out


def is_kept_by_name(directory: str, settings: Settings) -> bool:
    if not settings.cleanup.keep:
        return False
    import fnmatch

    typed = pyxis.typed_name(directory, settings.pyxis.container_scope)
    return any(fnmatch.fnmatchcase(typed, pattern) for pattern in settings.cleanup.keep)


def plan(inventory: Inventory, settings: Settings, situation: Situation) -> Plan:
    return _Planner(inventory, settings, situation).plan()


class _Planner:
    def __init__(self, inventory: Inventory, settings: Settings, situation: Situation) -> None:
        self.inventory, self.settings, self.situation = inventory, settings, situation
        self.rules, self.scope = settings.cleanup, settings.pyxis.container_scope
        self.sweeping = situation.slurm is not None
        self.dead = [
            ownership.ended(record, inventory.items, self.scope, situation.uptime)
            for record in inventory.records
            if record.live and self._has_died(record) and not (record.foreign or inventory.problems)
        ]
        self.ended = [*self.dead, *(record for record in inventory.records if not record.live)]
        self.running = [record for record in inventory.records if record.live and not self._has_died(record)]
        recorded = {record.run.job for record in self.running}
        listed = {job for job, uid in (situation.slurm or {}).items() if uid in (inventory.uid, None)}
        self.unrecorded = sorted(listed - recorded)
        self.live = recorded | listed
        self.foreign = {record.run.job for record in inventory.records if record.foreign}
        self.by_number: dict[str, list[Record]] = {}
        for record in [*self.running, *self.ended]:
            for number in {record.run.job, record.leader or record.run.job}:
                self.by_number.setdefault(str(number), []).append(record)

    def plan(self) -> Plan:
        foreign = {item.target: item.busy for item in self.inventory.items if item.foreign}
        items = [
            i.replace(busy=foreign[i.target]) if i.target in foreign else i for i in self.inventory.items
        ]
        # Owners write the marks themselves, so the limit is applied here. The earliest marks count.
        marked = [item for item in items if self._keep_ends(item) and self._container(item)[0].keepable]
        marked.sort(key=lambda item: (item.kept, item.path))
        self.within_limit = {item.path for item in marked[: self.rules.keep_limit]}
        decisions = [self._decide(item) for item in items if item.kind != "overlay"]
        links: dict[str | None, list[Decision]] = {}
        for decision in decisions:
            if decision.item.owner:
                links.setdefault(decision.item.target, []).append(decision)
        overlays = (item for item in items if item.kind == "overlay")
        decisions += [self._guard(self._overlay(item, links.get(item.target, []))) for item in overlays]
        staying = [d.item for d in decisions if d.item.kind == "container" and not d.remove]
        spent = [record for record in self.ended if self._is_spent(record, staying)]
        return Plan(decisions=decisions, dead=self.dead, live=bool(self.live), spent=spent)

    # Jobs

    def _has_died(self, record: Record) -> bool:
        run, situation = record.run, self.situation
        if run.boot != situation.boot:
            return True
        # A job that started after Slurm was asked is younger than any minimum age.
        return (
            situation.slurm is not None
            and situation.slurm.get(run.job, -1) not in (record.uid, None)
            and run.job not in situation.stepping
            and not record.preparing
            and situation.uptime - run.started > self.rules.min_age * 1e6
        )

    def _is_live(self, job: int) -> bool:
        return job in self.live or job in self.situation.stepping

    def _claim(self, record: Record, container: Item) -> str | None:
        return ownership.claim(record, container, self.scope, self.rules.job_scoped)

    def _claims(self, container: Item) -> list[tuple[Record, str]]:
        related = (r for number in ownership.numbers(container.name) for r in self.by_number.get(number, ()))
        return [(record, ground) for record in related if (ground := self._claim(record, container))]

    def _is_spent(self, record: Record, staying: Sequence[Item]) -> bool:
        if record.foreign or record.preparing or self.inventory.problems:
            return False
        if any(self._claim(record, container) for container in staying):
            return False
        lately = self.situation.uptime - (record.ended or 0) <= self.rules.min_age * 1e6
        second_epilog_may_come = record.run.boot == self.situation.boot and (lately or not self.sweeping)
        return not (
            second_epilog_may_come and any(ownership.protects(record, c, self.scope) for c in staying)
        )

    def _with_job(self, item: Item, job: int, what: str) -> Decision:
        """For something whose name or place proves which job it belongs to."""
        if item.run and item.run.boot != self.situation.boot:
            remove, reason = True, f"{what} job {job} before the node rebooted"
        elif self._is_live(job) and not self._is_superseded(item):
            remove, reason = False, f"{what} job {job}, which is live"
        elif job in self.foreign:
            remove, reason = False, f"{what} job {job}, which a newer release recorded"
        elif any(record.run.job == job for record in self.ended):
            remove, reason = True, f"{what} job {job}, which has ended"
        elif self.sweeping and str(job) not in self.by_number:
            remove, reason = True, f"{what} job {job}, which is no longer on this node"
        else:
            remove, reason = False, f"{what} job {job}, which may be live"
        waits_for = () if remove else (job,)
        return Decision(item=item, remove=remove, reason=reason, job=job, scope="job", waits_for=waits_for)

    def _is_superseded(self, item: Item) -> bool:
        """An earlier run's overlay that no container leads to is of no use to the live run."""
        return item.kind == "overlay" and any(r.run == item.run for r in self.ended) and not self.sweeping

    # Things

    def _decide(self, item: Item) -> Decision:
        ours = item.kind in LEFT_BY
        if item.kind == "container":
            decision, ours = self._container(item)
            if item.path == self.situation.unwanted:
                decision, ours = self._unwanted(decision), True
            else:
                decision = self._with_keep(decision)
        elif item.kind == "import":
            decision = self._with_job(item, pyxis.import_file_job(item.name) or 0, "a temporary file of")
        elif item.kind == "note":
            decision, ours = Decision(item=item, remove=True, reason="a user's notes for the log"), True
            if job := int(item.name.rpartition(".")[2]):
                decision = self._with_job(item, job, "log entries written by")
        elif item.kind in ("layer", "pulled"):
            decision, ours = self._layer(item), item.kind == "pulled"
        elif item.busy == UNPACKING:
            decision = Decision(item=item, remove=False, reason="an image is being unpacked into it")
        else:
            decision = Decision(item=item, remove=ours, reason=LEFT_BY.get(item.kind, BY_HAND))
        return self._guard(decision, ours)

    def _container(self, item: Item) -> tuple[Decision, bool]:
        """The decision, and whether we made the container."""
        if item.run:
            sharing = (r.run.job for r, ground in self._claims(item) if ground == ownership.MATCHED)
            job = next(filter(self._is_live, [item.run.job, *sharing]), item.run.job)
            decision, ours = self._with_job(item, job, "made for"), True
            if item.run.boot != self.situation.boot:
                return decision, ours
        else:
            decision, ours = self._directory(item)
        if is_kept_by_name(item.name, self.settings):
            kept = Decision(item=item, remove=False, reason="its name matches cleanup.keep", job=decision.job)
            return kept.replace(scope="named", held=decision.remove and decision.scope == "job"), ours
        return decision, ours

    def _directory(self, item: Item) -> tuple[Decision, bool]:
        claims = self._claims(item)
        for wanted, what in (
            (ownership.MADE, "made for"),
            (ownership.OWN_FORM, "Pyxis's own container of"),
            (ownership.MATCHED, "cleanup.job_scoped gives it to"),
        ):
            # One name can fit several jobs, such as the components of a heterogeneous one.
            if jobs := [record.run.job for record, ground in claims if ground == wanted]:
                owner = next(filter(self._is_live, jobs), jobs[0])
                return self._with_job(item, owner, what), wanted == ownership.MADE
        if claims:
            return self._numbered(item, [record for record, _ in claims]).replace(keepable=True), False
        if any(str(job) in ownership.numbers(item.name) for job in self.foreign):
            return Decision(item=item, remove=False, reason="a newer release recorded its job"), False
        if item.ensured:
            return self._with_job(item, item.ensured, "made for"), True
        if job := pyxis.unmistakable_job(item.name, self.scope):
            return self._with_job(item, job, "Pyxis's own container of"), False
        return self._named(item).replace(keepable=True), False

    def _numbered(self, item: Item, records: Sequence[Record]) -> Decision:
        """A number proves little, so the container waits for every job that may have meant it."""
        job = records[0].run.job
        waits_for = {
            *(record.run.job for record in records if self._is_live(record.run.job)),
            *(o.run.job for o in self.running for r in records if ownership.may_have_used(o, r, item)),
            *self.unrecorded,
        }
        decision = Decision(
            item=item, remove=not waits_for, reason="", job=job, scope="job", waits_for=waits_for
        )
        if job in waits_for:
            return decision.replace(reason=f"named after job {job}, which is live")
        reason = f"named after job {job}, which has ended"
        if waits_for:
            waits = f"it waits for the owner's job {min(waits_for)}, which may use it too"
            return decision.replace(held=True, reason=f"{reason}; {waits}")
        return decision.replace(reason=reason)

    def _named(self, item: Item) -> Decision:
        kept = Decision(item=item, remove=False, reason='cleanup.named is "keep"', scope="named")
        if self.rules.named == "keep" and item.uid != self.situation.deleted_owner:
            return kept
        if self.live:
            return self._while_at_work(kept).replace(due=self._idle_ends(item))
        if item.uid == self.situation.deleted_owner:
            return kept.replace(remove=True, reason="its owner's account is gone")
        if self.rules.named == "idle":
            return by_age(kept, self.rules.idle_after, self.situation)
        if self.settings.paths.reports and not self.sweeping:
            return kept.replace(
                held=True, reason="only a sweep can tell whether its owner has asked to keep it"
            )
        # A job whose prolog never got to its record may have started the container since the confirmation.
        if self.sweeping or max(item.changed, item.last_use) < self.situation.confirmed <= self.situation.now:
            return kept.replace(remove=True, reason="the owner's last job on this node has ended")
        return kept.replace(held=True, reason="no sweep has yet confirmed with Slurm that no job wants it")

    def _while_at_work(self, kept: Decision) -> Decision:
        reason = f"the owner's job {min(self.live)} is live and may want it"
        return kept.replace(reason=reason, waits_for=self.live)

    def _idle_ends(self, item: Item) -> float | None:
        start = min(item.last_use + self.situation.clock_step, self.situation.now)
        return start + self.rules.idle_after if self.rules.named == "idle" else None

    # What an owner has asked for

    def _keep_ends(self, item: Item) -> float | None:
        """None if the container has no keep that is still running."""
        if item.kept is None or item.kind != "container" or item.uid == self.situation.deleted_owner:
            return None
        end = min(item.kept + self.situation.clock_step, self.situation.now) + self.rules.keep_for
        return end if end > self.situation.now else None

    def _with_keep(self, decision: Decision) -> Decision:
        item = decision.item
        if not (decision.keepable and (end := self._keep_ends(item))):
            return decision
        if item.path not in self.within_limit:
            over = f"its owner asked to keep it, but cleanup.keep_limit is {self.rules.keep_limit}"
            return decision.replace(reason=f"{decision.reason}; {over}")
        due: float | None = end
        if decision.scope == "named":
            due = None if self.rules.named == "keep" else max(end, self._idle_ends(item) or 0)
        kept = decision.keep(f"its owner keeps it for another {duration(end - self.situation.now)}")
        return kept.replace(held=False, scope="named", due=due, kept_until=end)

    def _unwanted(self, decision: Decision) -> Decision:
        """The job that asks knows that it does not need the container. No other job can be asked."""
        item, asker = decision.item, self.situation.asking_job
        if not decision.keepable or any(self._is_live(record.run.job) for record, _ in self._claims(item)):
            return decision
        jobs = {
            *(decision.waits_for if decision.scope == "job" else ()),
            *(record.run.job for record in self.running if ownership.may_have_started(record, item)),
            # Those that have a step here and no record.
            *(job for job in self.situation.stepping if str(job) in ownership.words(item.name)),
        } - {asker, *(record.run.job for record in self.running if asker and record.leader == asker)}
        if jobs:
            return decision.keep(f"job {min(jobs)} is live and may be using it")
        reason = "`enroot-lifecycle remove` was called"
        return decision.replace(remove=True, held=False, keepable=False, reason=reason)

    # Layers and overlays

    def _layer(self, item: Item) -> Decision:
        kept = Decision(item=item, remove=False, reason="an import is running")
        # An import checks which layers are cached long before it opens them.
        shared = item.kind == "layer" and not is_personal(self.settings.paths.cache)
        if any(shared or uid == item.uid for uid in self.situation.importing):
            return kept
        if item.kind == "pulled" and self.live:
            return self._while_at_work(kept)
        return by_age(kept, self.rules.layers_idle_after, self.situation)

    def _overlay(self, item: Item, links: Sequence[Decision]) -> Decision:
        """It lives while its name or its owner does."""
        job = item.run.job if item.run else next((link.job for link in links), None)
        kept = Decision(item=item, remove=False, reason="its container is still there", job=job)
        if not all(link.remove for link in links):
            return kept.replace(spare=all(link.remove or link.spare for link in links))
        if item.target in self.situation.given_up:
            return kept.replace(remove=True, reason="its container has been removed")
        if item.run:
            return self._with_job(item, item.run.job, "made for")
        if links:
            return kept.replace(remove=True, reason="it goes with its container")
        if self.live and not (item.tie and item.tie.inode):
            return kept.replace(reason="its name was a link, which a live job may put back")
        if item.home not in self.inventory.listed:
            return kept.replace(reason="the directory that held its container cannot be looked at")
        return kept.replace(remove=True, reason="its container is gone")

    def _guard(self, decision: Decision, ours: bool = True) -> Decision:
        item, situation = decision.item, self.situation
        if item.uid in situation.unknown_owners and item.kind != "other":
            hint = f"uid {item.uid} cannot be looked up; if the account is gone, run `sweep --uid {item.uid}`"
            stays_for_its_job = decision.job and not decision.remove
            return decision if stays_for_its_job else decision.keep(hint).replace(held=True, due=None)
        if item.kind == "overlay" and not item.run and self.inventory.problems and not item.busy:
            decision = decision.replace(item=item.replace(busy="its container could not be looked at"))
        return guard(decision, self.settings, situation, ours)


def guard(decision: Decision, settings: Settings, situation: Situation, ours: bool = True) -> Decision:
    """What stops a removal, whatever its ground."""
    item, rules = decision.item, settings.cleanup
    if not (decision.remove or decision.spare):
        return decision
    if situation.disabled:
        obstacle = "enroot-lifecycle is disabled"
    elif item.busy:
        obstacle = item.busy
    elif situation.slurm is not None and item.kind != "trash" and is_young(item, settings, situation):
        obstacle = "it is younger than cleanup.min_age"
    elif decision.keepable and item.uid in situation.unread_requests:
        obstacle = "its owner's requests in paths.reports cannot be read"
    elif rules.mode == "observe" and not ours:
        obstacle = "the mode is observe; enforce would remove it"
        decision = decision.replace(observed=decision.remove)
    else:
        return decision
    if decision.remove:
        return decision.keep(f"{decision.reason}, but it stays: {obstacle}")
    return decision.replace(
        spare=False, reason=f"{decision.reason}; {item.busy}" if item.busy else decision.reason
    )


def is_young(item: Item, settings: Settings, situation: Situation) -> bool:
    """A time in the future counts as young only while it is near."""
    age = min(abs(situation.now - item.changed), abs(situation.now - item.last_use))
    return age < settings.cleanup.min_age


def by_age(kept: Decision, limit: int, situation: Situation) -> Decision:
    if kept.item.uid == situation.deleted_owner:
        return kept.replace(remove=True, reason="its owner's account is gone")
    idle = max(0, situation.now - kept.item.last_use - situation.clock_step)
    if idle >= limit and situation.slurm is not None:
        return kept.replace(
            remove=True, reason=f"unused for {duration(idle)}, and the limit is {duration(limit)}"
        )
    reason = f"unused for {duration(idle)}; goes after {duration(limit)}"
    return kept.replace(spare=True, reason=reason, due=situation.now - idle + limit)


def debris(item: Item, settings: Settings, situation: Situation) -> Decision:
    """For a half-written file in the state directory, or else a log."""
    if item.name.startswith(TEMPORARY):
        # After a day, the writer's pid has gone to another process.
        limit = max(settings.cleanup.min_age, 86400 if item.busy else 0)
        reason = "a temporary file left by an interrupted write"
    else:
        limit, reason = 90 * 86400 + int(situation.clock_step), "a log with no entry for 90 days"
    is_due = situation.now - item.changed > limit
    return Decision(item=item, remove=is_due and not situation.disabled, reason=reason)
