"""Seeded random histories of one node, on real disks, mounts and processes.

The hooks and the sweep are called in this process, to keep it quick. The model plays the controller.
"""

import os
from contextlib import closing

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from enroot_lifecycle.errors import Failure
from harness.site import Site, run, snapshot
from lab.images import squash
from lab.users import ANA, BEN, ROOT

picks = st.integers(0, 99)


class Job:
    def __init__(self, number, user, restarts, leader):
        self.id, self.user, self.containers = number, user, set()
        self.more = {"SLURM_JOB_RESTART_COUNT": restarts, **({"SLURM_HET_JOB_ID": leader} if leader else {})}


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.site = site = Site()
        (tree := site.root / "tree/etc").mkdir(parents=True)
        (tree / "payload").write_text("x")
        self.images = [squash(tree.parent, directory / "image") for directory in (site.images, site.disk)]
        site.configure(precreate={"trusted_image_dirs": [site.images]})
        self.live, self.runs, self.processes = {}, {}, {}
        self.canary = site.disk / "canary"
        run("sh", "-c", f"mkdir {self.canary}; echo x >{self.canary}/file; chown -R ana {self.canary}")
        self.pristine = snapshot(self.canary)
        # What a damaged record no longer ties to a job is a named container, and goes when it is idle.
        self.may_stay = set()

    def teardown(self):
        with closing(self.site):
            self.live.clear()
            for process in self.processes.values():
                self.site.release(process)
            self.sweep()
            assert {name for user in (ANA, BEN) for name in self.site.leftovers(user)} <= self.may_stay

    def pick(self, number):
        return sorted(self.live.values(), key=lambda job: job.id)[number % len(self.live)]

    def sweep(self, dry_run=False, down=False):
        def ask(_):
            if down:
                raise Failure("down")
            return {job.id: job.user.uid for job in self.live.values()}

        report = self.site.call_sweep(ask, dry_run)
        return sorted(decision.item.shown_path for decision in report.removed)

    @rule(
        number=st.integers(1, 4),
        user=st.sampled_from([ANA, BEN]),
        how=st.sampled_from([None, "extract", "store", "trusted"]),
        leader=st.sampled_from([None, None, 1]),
        killed_at=st.sampled_from([None] * 6 + [6, 12, 18, 24, 36]),
    )
    def a_job_starts_or_is_requeued_or_its_id_recurs(self, number, user, how, leader, killed_at):
        self.runs[number] = self.runs.get(number, -1) + 1
        job = self.live[number] = Job(number, user, self.runs[number], leader)
        self.site.configure(precreate={"strategy": "extract" if how == "extract" else "auto"})
        comment = how and f"enroot:main={self.images[how == 'store']}"
        if killed_at:
            self.kill(self.site.trace("prolog", number, user, comment, **job.more), killed_at)
            # Slurm does not start a job whose prolog was killed.
            del self.live[number]
            return
        self.site.call("prolog", number, user, comment, **job.more)
        if how:
            job.containers.add(self.site.data(user) / f"pyxis_main_{number}")

    def kill(self, traced, steps):
        traced.kill() if all(traced.step() for _ in range(steps)) else traced.close()

    @precondition(lambda self: self.live)
    @rule(
        who=picks,
        other=picks,
        form=st.sampled_from(["{}.0", "{}.4294967291", "llm_{}", "array_{other}_1"]),
        time=st.sampled_from([None, 0, 4e9]),
    )
    def a_step_starts_a_container(self, who, other, form, time):
        job, sibling = self.pick(who), self.pick(other)
        path = self.site.data(job.user) / ("pyxis_" + form.format(job.id, other=sibling.id))
        if not path.exists():
            if sibling.user != job.user and "other" in form:
                self.may_stay.add(path.name)
            self.site.container(path.name, job.user)
            run("ln", "-s", self.canary, path / "link", user=job.user)
        os.utime(
            path / ".lock",
            None if time is None else (time + len(self.runs), time + job.id + self.runs[job.id] * 9),
        )
        job.containers.add(path)

    @precondition(lambda self: any(job.containers for job in self.live.values()))
    @rule(who=picks)
    def a_process_outlives_its_job(self, who):
        for path in sorted(self.pick(who).containers - set(self.processes))[:1]:
            self.processes[path] = self.site.hold(f"cd {path}; exec sh")

    @precondition(lambda self: self.live)
    @rule(
        who=picks,
        epilogs=st.sampled_from([1, 1, 2, 0]),
        as_root=st.booleans(),
        killed_at=st.sampled_from([None] * 4 + [3, 7, 11]),
    )
    def a_job_ends(self, who, epilogs, as_root, killed_at):
        job = self.live.pop(self.pick(who).id)
        if killed_at:
            self.kill(self.site.trace("epilog", job.id, job.user), killed_at)
        for _ in range(epilogs):
            self.site.call("epilog", job.id, ROOT if as_root else job.user)

    @rule()
    def the_node_reboots(self):
        self.live.clear()
        while self.processes:
            self.site.release(self.processes.popitem()[1])
        self.site.reboot()

    @precondition(lambda self: self.live)
    @rule(who=picks)
    def a_record_is_damaged(self, who):
        job = self.pick(who)
        for record in self.site.state.glob(f"users/{job.user.uid}/{job.id}.*.live"):
            record.write_text("{")
        self.may_stay |= {f"pyxis_main_{job.id}", f"pyxis_llm_{job.id}", f"pyxis_array_{job.id}_1"}

    @rule(down=st.booleans())
    def a_sweep_does_what_its_dry_run_lists(self, down):
        before = snapshot(self.site.disk)
        listed = self.sweep(dry_run=True, down=down)
        assert snapshot(self.site.disk) == before
        assert self.sweep(down=down) == listed

    @invariant()
    def no_live_job_or_process_has_lost_a_container(self):
        for path in [*self.processes, *(path for job in self.live.values() for path in job.containers)]:
            assert (path / "etc/payload").exists()
        assert snapshot(self.canary) == self.pristine


def test_no_history_loses_a_live_container_or_leaves_a_dead_one():
    examples = int(os.environ.get("HISTORIES", 20))
    quick = settings(
        max_examples=examples,
        stateful_step_count=20,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    run_state_machine_as_test(History, settings=quick)
