"""The policy alone: facts in, decisions out. Examples first, then what must hold for any facts."""

import pytest
from hypothesis import HealthCheck, given
from hypothesis import settings as search
from hypothesis import strategies as st

from enroot_lifecycle.config.settings import Cleanup, Pyxis, Settings, StoreSection
from enroot_lifecycle.linux.files import TEMPORARY
from enroot_lifecycle.linux.space import Amount, Space
from enroot_lifecycle.policy import collect, ownership, space
from enroot_lifecycle.policy.facts import JOB, NAME, STEP, Decision, Inventory, Item, Record, Run, Situation
from enroot_lifecycle.policy.plan import debris, plan

ANA, BEN, CY = 1500, 1501, 1502
DAY, SECOND = 86400, 10**6
NOW, UPTIME, BOOT, DATA = 1000 * DAY, 100_000 * SECOND, "boot", "/data"
LONG_AGO = NOW - 100 * DAY
EVERYTHING = Amount(size=10**9)
HOOK = Situation(now=NOW, uptime=UPTIME, boot=BOOT)
SWEEP = HOOK.replace(slurm={})


def rules(scope="global", budget=None, **cleanup):
    return Settings(
        cleanup=Cleanup(**cleanup), pyxis=Pyxis(container_scope=scope), store=StoreSection(budget=budget)
    )


def run_of(job, boot=BOOT, started=SECOND):
    return Run(job=job, boot=boot, started=started)


def live(job, boot=BOOT, started=SECOND, **fields):
    return Record(run=run_of(job, boot, started), uid=ANA, **{"data": DATA, "before": {}, **fields})


def over(job, **fields):
    return live(job, **{"live": False, "ended": 10 * SECOND, **fields})


def item(name, kind="container", **fields):
    return Item(kind=kind, name=name, **{"uid": ANA, "directory": DATA, "changed": LONG_AGO, **fields})


def overlay(name, owner=NAME, run=None, image="key-1", **fields):
    fields = {
        "target": f"/store/{name}/root",
        "home": DATA,
        "directory": "/store",
        "in_store": True,
        **fields,
    }
    return item(name, "overlay", owner=owner, run=run, image=image, **fields)


def link(name, to, **fields):
    return item(name, owner=to.owner, run=to.run, target=to.target, **fields)


def entry(name, users, size=1, **fields):
    used, uid = max(((moment, uid) for uid, moment in users.items()), default=(None, 0))
    return item(name, "image", image=name, users=users, size=size, used=used, uid=uid, **fields)


def inventory(items, records=(), **fields):
    return Inventory(uid=ANA, items=items, records=records, **{"listed": [DATA], **fields})


def decide(items, records=(), situation=SWEEP, settings=None, **fields):
    return plan(inventory(items, records, **fields), settings or rules(), situation).decisions


def going(decisions):
    return [decision.item.name for decision in decisions if decision.remove]


def spare(thing, **fields):
    return Decision(item=thing, remove=False, spare=True, reason="", **fields)


# Whose container it is


@pytest.mark.parametrize(
    ("name", "record", "scope", "ground"),
    [
        ("pyxis_main_7", live(7, made=["pyxis_main_7"]), "global", ownership.MADE),
        ("pyxis_7.0", live(7), "global", ownership.OWN_FORM),
        ("pyxis_7.0", live(7, before=None), "global", ownership.OWN_FORM),
        ("pyxis_7_mine", live(7), "job", ownership.OWN_FORM),
        ("pyxis_7_mine", live(7), "global", ownership.NUMBERED),
        ("pyxis_ray-7.head", live(7), "global", ownership.NUMBERED),
        ("pyxis_x_6", live(7, leader=6), "global", ownership.NUMBERED),
        ("pyxis_x_77", live(7), "global", None),
        ("pyxis_v7", live(7), "global", None),
        ("pyxis_x_7", live(7, before=None), "global", None),
        ("pyxis_7.0", live(7, before={"pyxis_7.0": None}), "global", None),
        ("pyxis_7.0", over(7, left=[]), "global", None),
        ("pyxis_7.0", live(7, data="/elsewhere"), "global", None),
        ("pyxis_7.0", live(7, foreign=True), "global", None),
    ],
)
def test_the_grounds_on_which_a_container_is_a_jobs(name, record, scope, ground):
    assert ownership.claim(record, item(name), scope) == ground


def test_ending_a_job_fixes_what_was_its_own_and_touches_no_other():
    others = [live(8), live(7, started=2, foreign=True)]
    before = inventory([item("pyxis_7.0"), item("pyxis_8.0"), item("pyxis_mine")], [live(7), *others])
    after = ownership.end_job(before, 7, "global", BOOT, UPTIME)
    assert after.records == [over(7, ended=UPTIME, left=["pyxis_7.0"]), *others]
    assert going(decide([*after.items, item("pyxis_7.1")], after.records[:2], HOOK)) == ["pyxis_7.0"]


def test_a_failed_listing_does_not_make_an_ended_job_forget_its_containers():
    after = ownership.end_job(inventory([], [live(7)], problems=["I/O error"]), 7, "global", BOOT, UPTIME)
    assert plan(after, rules(), SWEEP).spent == []
    assert going(decide([item("pyxis_7.0")], after.records, HOOK)) == ["pyxis_7.0"]


def test_with_no_record_an_epilog_takes_pyxis_own_forms_and_a_sweep_only_the_unmistakable():
    found = [item(name, used=NOW - DAY) for name in ("pyxis_7.0", "pyxis_7.4294967291", "pyxis_x_7")]
    ended = ownership.end_job(inventory(found), 7, "global", BOOT, UPTIME)
    assert going(plan(ended, rules(), HOOK).decisions) == ["pyxis_7.0", "pyxis_7.4294967291"]
    assert going(decide(found)) == ["pyxis_7.4294967291"]


@pytest.mark.parametrize(
    ("other", "goes"),
    [
        (live(8, started=5 * SECOND, before={"pyxis_x_7": 1.0}), False),
        (live(8, started=20 * SECOND, before={"pyxis_x_7": 1.0}), True),
        (live(8, started=20 * SECOND, before={"pyxis_x_7": 0.5}), False),
        (live(8, started=20 * SECOND, before=None), False),
    ],
    ids=["overlapped", "came later", "started it since", "unknown"],
)
def test_a_numbered_container_waits_for_the_jobs_that_may_have_meant_it(other, goes):
    assert bool(going(decide([item("pyxis_x_7", used=1.0)], [over(7), other], HOOK))) == goes


@pytest.mark.parametrize(
    ("pattern", "name", "record", "scope", "matched"),
    [
        ("srtctl_*_{job}", "pyxis_srtctl_3f9a_7", over(7), "global", True),
        ("run{job}", "pyxis_run7", over(7), "global", True),
        ("x_[0-9]_{job}", "pyxis_x_7_7", over(7), "global", True),
        ("{job}-{job}", "pyxis_7-7", over(7), "global", True),
        ("x_{job}", "pyxis_x_6", over(7, leader=6), "global", True),
        ("x_{job}", "pyxis_5_x_7", over(7), "job", True),
        ("*{job}", "pyxis_x_17", over(7), "global", False),
        ("x_{job}*", "pyxis_x_71_7", over(7), "global", False),
        ("x.{job}", "pyxis_x_7", over(7), "global", False),
        ("x_{job}", "pyxis_x_7", over(7, before={"pyxis_x_7": None}), "global", False),
        ("x_{job}", "pyxis_x_7", over(7, before=None), "global", False),
        ("x_{job}", "pyxis_x_7", over(7, left=[]), "global", False),
    ],
)
def test_a_container_that_matches_job_scoped_waits_for_no_other_job(pattern, name, record, scope, matched):
    decisions = decide([item(name)], [record, live(8)], HOOK, rules(scope, job_scoped=[pattern]))
    assert going(decisions) == [name] * matched


def test_a_name_that_matches_two_jobs_waits_for_both():
    below = overlay("overlay", JOB, run_of(7))
    found, settings = [item("pyxis_x_7"), link("pyxis_y_7", below), below], rules(job_scoped=["?_{job}"])
    assert going(decide(found, [over(7), live(8, leader=7)], HOOK, settings)) == []
    assert len(going(decide(found, [over(7), over(8, leader=7)], HOOK, settings))) == 3


def test_an_ended_job_remembers_what_a_pattern_may_match():
    ended = ownership.end_job(inventory([item("pyxis_run7")], [live(7)]), 7, "global", BOOT, UPTIME)
    assert going(plan(ended, rules(job_scoped=["run{job}"]), HOOK).decisions) == ["pyxis_run7"]
    assert going(plan(ended, rules(), HOOK).decisions) == []


# What an owner asks for


@pytest.mark.parametrize(
    ("kept_days", "settings", "situation", "stays"),
    [
        (29, rules(), SWEEP, True),
        (31, rules(), SWEEP, False),
        (31, rules(), SWEEP.replace(clock_step=2 * DAY), True),
        (1, rules(named="last-job"), SWEEP, True),
        (1, rules(keep_limit=0), SWEEP, False),
        (1, rules(), SWEEP.replace(deleted_owner=ANA), False),
    ],
)
def test_a_keep_lasts_as_long_as_the_site_allows(kept_days, settings, situation, stays):
    below, kept = overlay("overlay"), NOW - kept_days * DAY
    found = [item("pyxis_plain", kept=kept), link("pyxis_linked", below, kept=kept), below]
    assert len(at_worst(decide(found, (), situation, settings))) == (0 if stays else 3)


def test_past_the_limit_the_earliest_keeps_count_and_a_jobs_container_takes_no_place():
    found = [
        item(f"pyxis_{name}", kept=NOW - age) for name, age in [("a", 1), ("b", 3), ("x_7", 2), ("7.0", 9)]
    ]
    decisions = decide(found, [over(7)], SWEEP, rules(keep_limit=2))
    assert going(decisions) == ["pyxis_a", "pyxis_7.0"]
    assert "cleanup.keep_limit is 2" in decisions[0].reason
    assert [d.due for d in decisions[1:3]] == [NOW - 3 + 30 * DAY, NOW - 2 + 30 * DAY]


@pytest.mark.parametrize(
    ("name", "records", "changes", "goes"),
    [
        ("pyxis_dev", [], {}, True),
        ("pyxis_dev", [live(7, before={"pyxis_dev": 1.0})], {}, True),
        ("pyxis_dev", [live(7, before={"pyxis_dev": 0.5})], {}, False),
        ("pyxis_dev", [live(7)], {}, False),
        ("pyxis_dev", [live(7)], {"asking_job": 7}, True),
        ("pyxis_dev", [live(8, leader=7)], {"asking_job": 7}, True),
        ("pyxis_dev", [live(7), live(8)], {"asking_job": 7}, False),
        ("pyxis_dev", [], {"disabled": True}, False),
        ("pyxis_gold", [], {}, False),
        ("pyxis_7.0", [live(7)], {"asking_job": 7}, False),
        ("pyxis_7.0", [], {"stepping": [7]}, False),
        ("pyxis_x_7", [live(7)], {"asking_job": 7}, False),
        ("pyxis_x_7", [over(7), live(8, before={"pyxis_x_7": 1.0})], {}, False),
        ("pyxis_x_7", [over(7), live(8)], {"asking_job": 8}, True),
    ],
)
def test_what_remove_may_take(name, records, changes, goes):
    situation = HOOK.replace(unwanted=f"{DATA}/{name}", **changes)
    settings = rules(mode="observe", named="keep", keep=["gold"])
    found = [item(name, used=1.0, kept=NOW - 1), item("pyxis_other")]
    assert going(decide(found, records, situation, settings)) == [name] * goes


# One user's plan


@pytest.mark.parametrize(
    ("record", "situation", "dead"),
    [
        (live(7), HOOK, False),
        (live(7), SWEEP, True),
        (live(7, boot="earlier"), HOOK, True),
        (live(7), SWEEP.replace(slurm={7: ANA}), False),
        (live(7), SWEEP.replace(slurm={7: None}), False),
        (live(7), SWEEP.replace(slurm={7: BEN}), True),
        (live(7), SWEEP.replace(stepping=[7]), False),
        (live(7, preparing=True), SWEEP, False),
        (live(7, started=UPTIME - SECOND), SWEEP, False),
    ],
)
def test_when_a_job_without_an_epilog_is_dead(record, situation, dead):
    planned = plan(inventory([item("pyxis_7.0")], [record]), rules(), situation)
    assert (len(planned.dead), len(planned.spent), len(going(planned.decisions))) == (dead,) * 3


@pytest.mark.parametrize(
    ("named", "idle_days", "situation", "goes"),
    [
        ("idle", 8, SWEEP, True),
        ("idle", 6, SWEEP, False),
        ("idle", 8, HOOK, False),
        ("idle", 8, SWEEP.replace(clock_step=2 * DAY), False),
        ("idle", 8, SWEEP.replace(slurm={9: ANA}), False),
        ("idle", 8, SWEEP.replace(slurm={9: BEN}), True),
        ("idle", 8, SWEEP.replace(unknown_owners=[ANA]), False),
        ("keep", 8, SWEEP, False),
        ("keep", 1, SWEEP.replace(deleted_owner=ANA), True),
        ("last-job", 1, SWEEP, True),
        ("last-job", 0, SWEEP, False),
        ("last-job", 1, HOOK, False),
        ("last-job", 1, HOOK.replace(confirmed=NOW - 1), True),
        ("last-job", 1, HOOK.replace(confirmed=NOW - 2 * DAY), False),
        ("last-job", 1, HOOK.replace(confirmed=NOW + DAY), False),
    ],
)
def test_a_named_container_and_a_named_overlay_have_one_fate(named, idle_days, situation, goes):
    used, below = NOW - idle_days * DAY, overlay("overlay")
    found = [item("pyxis_plain", used=used), link("pyxis_linked", below, used=used), below]
    assert [d.remove for d in decide(found, (), situation, rules(named=named))] == [goes] * 3


def test_a_named_overlay_outlives_its_job_and_the_boot():
    below = overlay("overlay")
    assert not going(decide([link("pyxis_mine", below, used=NOW - DAY), below], [live(7, boot="earlier")]))


@pytest.mark.parametrize(
    ("records", "fields", "goes"),
    [((), {}, True), ([live(7)], {}, False), ((), {"listed": []}, False), ((), {"problems": ["?"]}, False)],
    ids=["no link", "may be linked again", "its directory is unknown", "another directory is unknown"],
)
def test_a_named_overlay_with_no_link(records, fields, goes):
    assert bool(going(decide([overlay("overlay")], records, HOOK, **fields))) == goes


def test_an_overlay_that_is_given_up_goes_during_its_job_unless_another_link_leads_to_it():
    below = overlay("overlay", STEP, run_of(7))
    given_up = HOOK.replace(given_up=[below.target])
    assert going(decide([below], [live(7)], HOOK)) == []
    assert going(decide([below], [live(7)], given_up)) == ["overlay"]
    assert going(decide([below, link("pyxis_other", below)], [live(7)], given_up)) == []


def test_cleanup_keep_holds_a_name_as_it_was_typed_and_the_overlay_behind_it():
    below = overlay("overlay", JOB, run_of(7))
    found = [link("pyxis_7_gold", below), below, item("pyxis_7_lead")]
    assert going(decide(found, [over(7)], HOOK, rules("job", keep=["g*"]))) == ["pyxis_7_lead"]


def test_observe_mode_removes_what_we_made_and_reports_the_rest():
    below = overlay("overlay", JOB, run_of(7))
    ours = [link("pyxis_main_7", below), item("pyxis_plain_7"), item(".trash", "trash"), below]
    theirs = [item("pyxis_7.0"), item("pyxis_mine"), item("layer", "layer")]
    decisions = decide([*theirs, *ours], [over(7, made=["pyxis_plain_7"])], SWEEP, rules(mode="observe"))
    assert going(decisions) == [each.name for each in ours]
    assert all(d.held and d.reason.endswith("would remove it") for d in decisions[: len(theirs)])


@pytest.mark.parametrize(
    ("name", "age", "busy", "goes"),
    [
        (f"{TEMPORARY}1", 601, "", True),
        (f"{TEMPORARY}1", 599, "", False),
        (f"{TEMPORARY}1", 601, "it is being written", False),
        (f"{TEMPORARY}1", 2 * DAY, "it is being written", True),
        ("events.jsonl", 89 * DAY, "", False),
        ("events.jsonl", 91 * DAY, "", True),
    ],
)
def test_debris(name, age, busy, goes):
    file = item(name, "debris", changed=NOW - age, busy=busy)
    assert debris(file, rules(), SWEEP).remove == goes
    assert not debris(file, rules(), SWEEP.replace(disabled=True)).remove


# The store and the disks


def judge(found, overlays=(), at_work=(), situation=SWEEP, settings=None):
    return collect.mark_entries(found, overlays, at_work, settings or rules(), situation)


def over_budget(decisions, budget):
    """What goes for the budget alone."""
    due = [decision for decision in decisions if decision.remove]
    return [d for d in collect.victims(decisions, budget, "it") if d.item not in (each.item for each in due)]


def trim_cache(found, budget, now):
    return list(collect.victims(collect.mark_cached(found, now), budget, "it"))


def test_an_overlay_holds_its_own_copy():
    found = [entry(name, {ANA: NOW - DAY}, broken="damaged") for name in ("key-1", "key-2", "keys-1")]
    assert going(judge(found, [overlay("overlay", image="key-1")])) == ["key-2", "keys-1"]


def test_an_entry_in_ram_lasts_as_long_as_a_job_of_one_of_its_users_or_else_a_budget():
    found = [entry("key-1", {ANA: NOW - DAY, BEN: NOW - 2 * DAY}, in_ram=True)]
    assert going(judge(found, at_work=[CY])) == ["key-1"]
    assert going(judge(found, at_work=[BEN])) == going(judge(found, settings=rules(budget=5))) == []


def test_a_deleted_account_takes_only_the_entries_that_nobody_else_has_used():
    found = [entry("own-1", {ANA: NOW - DAY}), entry("shared-1", {ANA: NOW - DAY, BEN: NOW - 2 * DAY})]
    assert going(judge(found, situation=SWEEP.replace(deleted_owner=ANA))) == ["own-1"]


def test_over_the_budget_the_user_who_holds_the_most_loses_their_oldest():
    found = [entry(f"ben{n}-1", {BEN: 1 + n}, 3) for n in range(2)]
    found += [entry(f"ana{n}-1", {ANA: 10 + n}, 3) for n in range(4)]
    assert going(over_budget(list(map(spare, found)), 10)) == ["ana0-1", "ana1-1", "ben0-1"]


def test_what_is_in_use_fills_a_share_first_and_so_does_a_newcomer():
    idle, used = spare(entry("idle-1", {ANA: 2}, 5)), spare(entry("used-1", {ANA: 1}, 5)).keep("in use")
    assert [not d.past_share for d in collect.with_shares([idle, used], 5)] == [False, True]
    assert [not d.past_share for d in collect.with_shares([idle], 5)] == [True]
    assert [not d.past_share for d in collect.with_shares([idle], 5, [entry("", {ANA: 3}, 1)])] == [False]


@pytest.mark.parametrize(
    ("used", "inodes", "excess"),
    [(85, 85, Amount()), (86, 0, Amount(size=6)), (0, 90, Amount(inodes=10))],
)
def test_a_disk_over_the_high_watermark_is_brought_to_the_low_one(used, inodes, excess):
    disk = Space(used=used, free=100 - used, used_inodes=inodes, free_inodes=100 - inodes)
    assert space.excess(disk, Cleanup()) == excess


@pytest.mark.parametrize(("need", "taken"), [(0, 0), (1, 0), (2, 1), (3, 2), (4, 3), (5, 5), (6, 5)])
def test_the_order_in_which_room_is_made(need, taken):
    below = overlay("overlay", size=1)
    order = [
        spare(item("layer", "layer", size=1, used=3)),
        spare(entry("key-1", {ANA: 4})),
        spare(entry("covered-1", {BEN: 2}), past_share=0),
        spare(link("pyxis_mine", below, used=1)),
        spare(below),
    ]
    anyway = Decision(item=item(".trash", "trash", size=1), remove=True, reason="")
    chosen, shortfall = space.make_room([*reversed(order), anyway], Amount(size=need), "full")
    assert going(chosen) == [decision.item.name for decision in order[:taken]]
    assert shortfall == Amount(size=max(0, need - 5))


def test_trimming_a_cache_spares_what_is_leased_and_what_another_node_may_be_making():
    found = [
        item("leased", "pulled", size=4, used=1, busy="a job holds it"),
        item("older", "pulled", size=4, used=2),
        item("newer", "pulled", size=4, used=3),
        *(item(f"{kind} {days}", kind, used=NOW - days * DAY) for kind, days in [("pin", 13), ("pin", 14)]),
        *(
            item(f"{kind} {days}", kind, used=NOW - days * DAY)
            for kind in ("staging", "trash")
            for days in (0, 1)
        ),
    ]
    abandoned = ["pin 14", "staging 1", "trash 1"]
    assert going(trim_cache(found, 12, NOW)) == abandoned
    assert going(trim_cache(found, 11, NOW)) == [*abandoned, "older"]
    assert going(trim_cache(found, 0, NOW)) == [*abandoned, "older", "newer"]


def test_room_is_not_made_from_an_overlay_that_a_second_link_still_leads_to():
    below = overlay("overlay", size=5)
    found = [link("pyxis_a", below, used=NOW - 2 * DAY), link("pyxis_b", below, used=NOW - DAY), below]
    assert sorted(going(space.make_room(decide(found), Amount(size=1), "full")[0])) == [
        "overlay",
        "pyxis_a",
        "pyxis_b",
    ]


def test_a_named_container_that_a_newer_release_made_keeps_its_link():
    below = overlay("overlay", busy="a newer release made it", foreign=True)
    assert going(decide([link("pyxis_mine", below), below])) == []


def test_an_overlay_of_an_earlier_boot_waits_for_its_link():
    below = overlay("overlay", JOB, run_of(7, boot="earlier"))
    assert going(decide([link("pyxis_main_7", below, changed=NOW - 1), below])) != ["overlay"]


# For any facts

JOBS, USERS = (7, 8), (ANA, BEN, CY)
any_facts = search(max_examples=150, suppress_health_check=list(HealthCheck))
# One draw stands for a whole node: drawing each fact by itself is many times slower.
nodes = st.randoms(use_true_random=True)


def some_settings(dice):
    return rules(
        scope=dice.choice(["global", "job"]),
        budget=dice.choice([None, 10]),
        named=dice.choice(["idle", "idle", "last-job", "keep"]),
        mode=dice.choice(["enforce", "enforce", "observe"]),
        keep=dice.choice([(), (), ("main_*", "mine")]),
        min_age=dice.choice([0, 600]),
        job_scoped=dice.choice([(), ("x_{job}",), ("*{job}",)]),
        keep_limit=dice.choice([0, 1, 3]),
    )


def some_situation(dice):
    asked = {job: dice.choice([ANA, BEN, None]) for job in JOBS if dice.random() < 0.3}
    swept = SWEEP.replace(
        slurm=asked,
        stepping=[job for job in JOBS if dice.random() < 0.1],
        importing=dice.choice([(), (ANA,)]),
        deleted_owner=dice.choice([None, None, None, ANA]),
    )
    return dice.choice([HOOK.replace(confirmed=dice.choice([0, NOW])), swept, swept])


def some_facts(dice):
    return {
        "changed": dice.choice([LONG_AGO, LONG_AGO, LONG_AGO, NOW - DAY, NOW - 1, NOW + DAY]),
        "busy": "it is in use" * (dice.random() < 0.2),
        "size": dice.randint(0, 6),
        "kept": dice.choice([None, None, None, NOW - DAY, NOW + DAY, LONG_AGO]),
    }


def some_holdings(dice):
    runs = [run_of(job, boot) for job in JOBS for boot in (BOOT, "earlier")]
    names = ["pyxis_mine", *(f"pyxis_{form}" for j in JOBS for form in (f"{j}.0", f"x_{j}", f"main_{j}"))]
    names += [f"pyxis_{job}.4294967291" for job in JOBS]
    records = [
        dice.choice([live, over])(
            run.job,
            boot=run.boot,
            before=dice.choice([None, {}, {}, dict.fromkeys(dice.sample(names, 2))]),
            made=dice.choice([[], [f"pyxis_main_{run.job}"]]),
            foreign=dice.random() < 0.15,
            preparing=dice.random() < 0.1,
        )
        for run in runs
        if dice.random() < 0.4
    ]
    items = [item(name, **some_facts(dice)) for name in names]
    items += [
        item(kind, kind, **some_facts(dice)) for kind in ("layer", "pulled", "staging", "trash", "other")
    ]
    items += [item(f"{job}.0.squashfs", "import", **some_facts(dice)) for job in JOBS]
    for number, run in enumerate([*runs, None, None]):
        owner = dice.choice([JOB, STEP]) if run else NAME
        items.append(below := overlay(f"overlay{number}", owner, run, **some_facts(dice)))
        for name in dice.sample([f"pyxis_main_l{number}", f"pyxis_l{number}"], dice.randint(0, 2)):
            items.append(link(name, below, **some_facts(dice)))
    return inventory(items, records, problems=["I/O error"] * (dice.random() < 0.1))


def some_entries(dice):
    return [
        entry(
            f"{key}-{copy}",
            {
                uid: dice.uniform(NOW - 9 * DAY, NOW)
                for uid in dice.sample(USERS, dice.choice([0, 1, 1, 1, 2]))
            },
            broken="it has lost files" * (dice.random() < 0.15),
            in_ram=dice.random() < 0.2,
            **some_facts(dice),
        )
        for key in "abcd"
        for copy in (1, 2)
    ]


def some_overlays(dice):
    return [
        overlay("overlay", image=image, **dice.choice([{}, {"owner": JOB, "run": run_of(7)}]))
        for image in dice.sample(["a-1", "b-2", "c-1", "c-2", "d-1"], dice.randint(0, 3))
    ]


def at_worst(decisions):
    """All that goes, on a disk that nothing can relieve."""
    return [d.item for d in [*decisions, *space.make_room(decisions, EVERYTHING, "full")[0]] if d.remove]


def a_plan(dice, **changes):
    held, settings, situation = (
        some_holdings(dice),
        some_settings(dice),
        some_situation(dice).replace(**changes),
    )
    return held, settings, situation, plan(held, settings, situation)


def live_jobs(held, situation):
    """Rule 4: hooks judge by the records of this boot, and the sweeper also asks Slurm."""
    records = [record for record in held.records if record.live and record.run.boot == BOOT]
    if situation.slurm is None:
        return {record.run.job for record in records}
    listed = {job for job, uid in situation.slurm.items() if uid != BEN}
    return listed | {record.run.job for record in records if record.preparing}


def job_of(thing):
    """The job of this boot that a thing could belong to."""
    if thing.owner:
        return thing.run.job if thing.run and thing.run.boot == BOOT else None
    return next((job for job in JOBS if str(job) in ownership.words(thing.name)), None)


@any_facts
@given(nodes)
def test_everything_gets_one_decision_with_a_reason_and_nothing_busy_or_made_by_hand_goes(dice):
    held, _, _, planned = a_plan(dice)
    assert sorted(d.item.path for d in planned.decisions) == sorted(each.path for each in held.items)
    assert all(decision.reason for decision in planned.decisions)
    assert not [each for each in at_worst(planned.decisions) if each.busy or each.kind == "other"]


@any_facts
@given(nodes)
def test_nothing_goes_that_a_live_job_could_own(dice):
    held, _, situation, planned = a_plan(dice)
    jobs, gone = live_jobs(held, situation), at_worst(planned.decisions)
    ended = [record.run for record in held.records if not record.live]
    assert not [each for each in gone if job_of(each) in jobs and each.run not in ended]
    assert not [record for record in planned.dead if record.preparing and record.run.boot == BOOT]
    if jobs:
        assert not [e for e in gone if e.name == "pyxis_mine" or e.owner == NAME or e.kind == "pulled"]


@any_facts
@given(nodes)
def test_nothing_goes_of_a_job_whose_record_has_an_unknown_format(dice):
    held, _, _, planned = a_plan(dice)
    unknown = {r.run.job for r in held.records if r.foreign} - {
        r.run.job for r in held.records if not r.foreign
    }
    assert not [each for each in at_worst(planned.decisions) if job_of(each) in unknown]
    assert not [record for record in [*planned.dead, *planned.spent] if record.foreign]


@any_facts
@given(nodes)
def test_no_overlay_goes_while_a_link_to_it_stays_or_may_be_unseen(dice):
    held, _, _, planned = a_plan(dice)
    for gone in ([d.item for d in planned.decisions if d.remove], at_worst(planned.decisions)):
        linked = {each.target for each in held.items if each.kind == "container" and each not in gone}
        overlays = [each for each in gone if each.kind == "overlay"]
        assert not [each for each in overlays if each.target in linked]
        assert not (held.problems and [each for each in overlays if each.owner == NAME])


@any_facts
@given(nodes)
def test_a_record_stays_while_a_container_that_it_claims_does(dice):
    _, settings, _, planned = a_plan(dice)
    staying = [d.item for d in planned.decisions if d.item.kind == "container" and not d.remove]
    scope = settings.pyxis.container_scope
    patterns = settings.cleanup.job_scoped
    assert not [each for each in staying for r in planned.spent if ownership.claim(r, each, scope, patterns)]


def unmarked(held):
    return held.replace(items=[each.replace(kept=None) for each in held.items])


@any_facts
@given(nodes)
def test_no_marks_save_more_containers_than_the_limit_or_for_longer_or_one_of_a_job(dice):
    held, settings, situation, planned = a_plan(dice)
    without = plan(unmarked(held), settings, situation).decisions
    gone, otherwise = ({e.path for e in at_worst(each)} for each in (planned.decisions, without))
    saved = [d for d in planned.decisions if d.item.kind == "container" and d.item.path in otherwise - gone]
    # A container's other names stay with it.
    marked = {d.item.target for d in planned.decisions if d.kept_until and d.item.owner}
    saved = [d for d in saved if d.kept_until or d.item.target not in marked]
    assert gone <= otherwise and len(saved) <= settings.cleanup.keep_limit
    for decision in saved:
        assert NOW < decision.kept_until <= NOW + settings.cleanup.keep_for
        assert not decision.item.run and decision.item.kept > LONG_AGO


@any_facts
@given(nodes)
def test_patterns_take_only_what_appeared_during_a_job_that_is_over_and_they_take_all_of_that(dice):
    held, situation = unmarked(some_holdings(dice)), some_situation(dice)
    plain, patterned = (
        plan(held, rules(min_age=0, job_scoped=each), situation) for each in ([], ["x_{job}"])
    )
    ended = [r for r in [*held.records, *patterned.dead] if not (r.live or r.foreign or r.before is None)]
    busy_jobs = {
        *live_jobs(held, situation),
        *situation.stepping,
        *(r.run.job for r in held.records if r.foreign),
    }
    for before, after in zip(plain.decisions, patterned.decisions, strict=True):
        name, job = after.item.name, job_of(after.item)
        appeared = any(r.run.job == job and name not in r.before for r in ended)
        if name == f"pyxis_x_{job}" and appeared:
            assert not (after.remove and job in live_jobs(held, situation))
            assert after.remove or after.item.busy or job in busy_jobs
        else:
            assert after.remove == before.remove or not after.remove


@any_facts
@given(st.integers(1, 10**9), st.text("0123456789", min_size=1, max_size=2), st.sampled_from(["", "_", "v"]))
def test_no_pattern_gives_a_job_the_container_of_one_with_a_longer_id(job, more, lead):
    patterns = ["*{job}*", "*{job}", "*{job}?", "*?{job}", "*[0-9]{job}"]
    assert ownership.matches(live(job), f"pyxis_{lead}{job}", "global", patterns)
    for other in (f"{job}{more}", f"{more}{job}"):
        assert not ownership.matches(live(job), f"pyxis_{lead}{other}", "global", patterns)


@any_facts
@given(nodes)
def test_remove_takes_one_container_and_none_that_is_in_use_or_that_a_live_job_could_own(dice):
    held, settings = some_holdings(dice), some_settings(dice)
    unwanted = dice.choice([each for each in held.items if each.kind == "container"])
    situation = HOOK.replace(unwanted=unwanted.path)
    usual, asked = (set(going(plan(held, settings, each).decisions)) for each in (HOOK, situation))
    below = {each.name for each in held.items if each.kind == "overlay" and each.target == unwanted.target}
    assert asked - usual <= {unwanted.name, *below}
    if unwanted.name in asked - usual:
        running = [record for record in held.records if record.live and record.run.boot == BOOT]
        assert not unwanted.busy
        assert not (unwanted.run and job_of(unwanted) in live_jobs(held, situation))
        assert unwanted.run or job_of(unwanted) or all(unwanted.name in (r.before or ()) for r in running)


@any_facts
@given(nodes, st.sampled_from([{"disabled": True}, {"unknown_owners": [ANA]}]))
def test_nothing_of_a_user_goes_on_a_disabled_node_or_when_their_lookup_fails(dice, changes):
    assert at_worst(a_plan(dice, **changes)[3].decisions) == []


@any_facts
@given(nodes)
def test_observe_mode_takes_nothing_that_we_did_not_make(dice):
    held, settings = some_holdings(dice), some_settings(dice)
    settings = settings.replace(cleanup=settings.cleanup.replace(mode="observe"))
    made = {name for record in held.records for name in record.made}
    for each in at_worst(plan(held, settings, some_situation(dice)).decisions):
        assert each.run or each.name in made or each.kind in ("overlay", "pulled", "staging", "trash")


@any_facts
@given(nodes)
def test_a_sweep_takes_nothing_young_but_trash(dice):
    held, settings = some_holdings(dice), some_settings(dice)
    settings = settings.replace(cleanup=settings.cleanup.replace(min_age=600))
    gone = at_worst(plan(held, settings, SWEEP).decisions)
    assert {each.kind for each in gone if each.changed == NOW - 1} <= {"trash"}


@any_facts
@given(nodes, st.booleans())
def test_no_entry_goes_that_is_busy_or_under_an_overlay_or_on_a_disabled_node(dice, disabled):
    overlays, situation = some_overlays(dice), some_situation(dice).replace(disabled=disabled)
    judged = judge(some_entries(dice), overlays, dice.sample(USERS, 1), situation, some_settings(dice))
    for each in [*at_worst(judged), *(decision.item for decision in over_budget(judged, 0))]:
        assert not (each.busy or disabled)
        assert not [o for o in overlays if each.image == o.image]


@any_facts
@given(nodes, st.integers(0, 30))
def test_the_budget_takes_nothing_within_a_share_and_no_more_than_it_must(dice, budget):
    judged = judge(some_entries(dice), some_overlays(dice), USERS, HOOK)
    staying = [decision for decision in judged if not decision.remove]
    chosen = [decision.item for decision in over_budget(judged, budget)]
    users = {uid for decision in staying for uid in decision.item.users}

    def is_within_a_share(each):
        """With all that the user is using, and all that they have used since."""
        for uid, moment in each.users.items():
            ahead = [
                d.item
                for d in staying
                if uid in d.item.users and (not d.spare or d.item.users[uid] >= moment)
            ]
            if sum(other.size for other in ahead) <= budget // len(users):
                return True
        return False

    assert not list(filter(is_within_a_share, chosen))
    left = [decision for decision in staying if decision.item not in chosen]
    total = sum(decision.item.size for decision in left)
    assert not chosen or total + chosen[-1].size > budget
    assert total <= budget or all(is_within_a_share(d.item) for d in left if d.spare)


@any_facts
@given(nodes, st.integers(0, 30))
def test_a_trimmed_cache_fits_unless_it_is_leased_and_keeps_its_latest_images(dice, budget):
    found = [item(str(age), "pulled", used=NOW - age, **some_facts(dice)) for age in dice.sample(range(8), 8)]
    gone = [decision.item for decision in trim_cache(found, budget, NOW)]
    left = [each for each in found if each not in gone]
    total = sum(each.size for each in left)
    assert total <= budget or all(each.busy for each in left)
    assert not gone or total + gone[-1].size > budget
    assert not [each for each in gone if each.busy or any(o.used < each.used and not o.busy for o in left)]


def named_on(name, image, uid=ANA, used=1, size=0):
    below = overlay(f"{name}'s overlay", image=image, uid=uid, size=size)
    return [spare(link(name, below, uid=uid, used=used)), spare(below)]


def pinned(name, size):
    return spare(entry(name, {ANA: 1}, size)).keep("a named container uses it")


def relief(decisions, need, bearable, over_share=()):
    amounts = {"need": Amount(size=need), "bearable": Amount(size=bearable)}
    chosen, _ = space.make_room(decisions, reason="full", over_share=over_share, **amounts)
    return sorted(name for name in going(chosen) if "overlay" not in name)


def test_a_container_that_frees_too_little_to_matter_stays_however_old():
    found = [*named_on("old", "a-1", size=1), *named_on("new", "b-1", used=2), pinned("b-1", 10)]
    assert relief(found, 10, 5) == ["b-1", "new"]


def test_an_entry_is_freed_only_with_all_that_stand_on_it():
    found = [*named_on("one", "a-1"), *named_on("two", "a-1", BEN), pinned("a-1", 10)]
    assert relief(found, 10, 5) == ["a-1", "one", "two"]
    assert relief([*found[:2], *(d.keep("in use") for d in found[2:])], 10, 5) == []


@pytest.mark.parametrize(
    ("need", "going"), [(10, ["a-1", "anas"]), (24, ["a-1", "anas", "b-1", "bens"]), (26, ["a-1", "anas"])]
)
def test_who_is_over_their_share_loses_first_and_others_only_if_that_ends_the_pressure(need, going):
    found = [*named_on("bens", "b-1", BEN), *named_on("anas", "a-1", used=2)]
    found += [pinned("a-1", 11), pinned("b-1", 9)]
    assert relief(found, need, 5, collect.over_share(found, 20)) == going
