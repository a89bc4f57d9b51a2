"""One user, one share: of the store's bytes, of the mounts, and of the work that is done outside jobs."""

import os
import shutil
from contextlib import ExitStack, closing

import pytest

from enroot_lifecycle.errors import TimedOut
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.store import share, slots
from harness.payloads import random_image
from harness.service import Service
from harness.site import run
from lab.users import ANA, BEN, CY

JOB, BENS_JOB = 77, 88


@pytest.fixture
def service(site, product):
    with closing(Service(site, product)) as service:
        site.call("prolog", JOB)
        site.call("prolog", BENS_JOB, BEN)
        yield service


def is_overlay(site, name, user=ANA):
    assert (site.data(user) / name / "payload").exists()
    return (site.data(user) / name).stat().st_dev != site.data(user).stat().st_dev


def create(service, name, image, user=ANA):
    service.wrapper(JOB if user == ANA else BENS_JOB, "create", "--name", name, image, user=user)
    return is_overlay(service.site, name, user)


@pytest.mark.pyxis
def test_named_containers_past_the_share_are_plain_directories(site, service):
    site.configure(store={"budget": "10M"})
    service.start()
    # It compresses well, so that only its entry shows what it takes.
    image = random_image(site, "image", 0, filler=4)
    copies = [shutil.copy(image, f"{image}{number}") for number in range(4)]
    assert [create(service, f"pyxis_{n}", copy) for n, copy in enumerate(copies)] == [True] * 2 + [False] * 2
    service.settle()
    assert len(site.store(kind="image.")) == 2
    # One more on the same entry holds no more; a step and another user still get theirs.
    assert create(service, "pyxis_again", copies[0])
    assert create(service, "pyxis_77.0", copies[2]) and not create(service, "pyxis_77.1", copies[3])
    assert create(service, "pyxis_bens", copies[3], BEN)


def test_a_users_first_image_may_be_larger_than_their_share(site):
    site.configure(store={"budget": "6M"})
    for job, (user, megabytes) in enumerate([(BEN, 1), (CY, 1), (ANA, 5), (ANA, 1)], start=1):
        site.call("prolog", job, user, f"enroot:main={random_image(site, str(job), megabytes)}")
    assert [event["strategy"] for event in site.events("made")] == ["store", "extract"]
    assert "would pass their share of 2" in site.reasons("made")


def test_past_the_number_of_overlays_for_jobs_containers_are_plain_directories(site, monkeypatch):
    monkeypatch.setattr(share, "OTHER_OVERLAYS", 2)
    comment = f"enroot:main={random_image(site, 'image', 0)}"
    for job, user in enumerate([ANA, ANA, ANA, BEN], start=1):
        site.call("prolog", job, user, comment)
    site.call("epilog", 1)
    site.call("prolog", 5, ANA, comment)
    assert [event["strategy"] for event in site.events("made")] == ["store", "store", "extract", "store"]
    assert is_overlay(site, "pyxis_main_4", BEN)


@pytest.mark.pyxis
def test_past_the_number_of_named_overlays_containers_are_plain_directories(site, service):
    service.start(**{"share.NAMED_OVERLAYS": 2})
    image = random_image(site, "image", 0)
    assert [create(service, f"pyxis_{name}", image) for name in ("a", "b", "c", "77.0")] == [
        True,
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("greedy_one_is_at_work", [True, False])
def test_pressure_takes_from_who_is_over_their_share_and_nothing_in_vain(
    site, slurm, product, greedy_one_is_at_work
):
    disk = site.add_ram("small", "size=50M")
    site.configure(paths={"data": f"{disk}/data/$UID"})
    job = slurm.allocate() if greedy_one_is_at_work else 9001
    with closing(Service(site, product)) as service:
        site.configure(store={"budget": "100%"})
        site.call("prolog", job)
        service.start()
        for name in "ab":
            service.wrapper(job, "create", "--name", f"pyxis_{name}", random_image(site, name, 8))
        service.settle()
    if not greedy_one_is_at_work:
        site.call("epilog", job)
    site.call("prolog", 9002, BEN)
    site.container("pyxis_bens", BEN, idle_days=3, megabytes=1)
    site.call("epilog", 9002, BEN)
    site.configure(store={"budget": "10M"})
    run("fallocate", "-l", "29M", disk / "filler")
    site.sweep(status=int(greedy_one_is_at_work))
    assert site.names(BEN) == ["pyxis_bens"]
    assert (len(site.names()), len(site.store(kind="image."))) == (
        (2, 2) if greedy_one_is_at_work else (1, 1)
    )


# Slots


def take_slots(held, site, uids):
    state = State(str(site.state))
    for uid in uids:
        for number in range(slots.OF_A_USER):
            held.enter_context(slots.take(state, uid, str(number), Deadline(0)))
    return state


@pytest.mark.parametrize("work", ["overlay", "extract", "import"])
@pytest.mark.parametrize("bound", ["user", "node"])
def test_every_unpacking_and_import_outside_a_job_waits_for_a_slot(site, image, monkeypatch, work, bound):
    site.configure(precreate={"strategy": "auto" if work == "import" else work})
    waiting = State.lock_any
    monkeypatch.setattr(
        State, "lock_any", lambda state, names, _, what: waiting(state, names, Deadline(0), what)
    )
    others = range(2000, 2000 + slots.OF_THE_NODE // slots.OF_A_USER)
    with ExitStack() as held:
        take_slots(held, site, [ANA.uid] if bound == "user" else others)
        site.call("prolog", 1, ANA, f"enroot:main={'localhost/none' if work == 'import' else image}")
        assert site.names() == []
        wanted = f"slots of uid {ANA.uid}" if bound == "user" else "a slot on the node"
        assert wanted in site.reasons("refused")
        if bound == "user":
            site.call("prolog", 2, BEN, f"enroot:main={image}")
            assert site.names(BEN) == ["pyxis_main_2"]


def test_requests_for_one_thing_hold_one_slot_between_them(site):
    with ExitStack() as held:
        held.enter_context(slots.take(state := State(str(site.state)), ANA.uid, "one", Deadline(0)))
        with pytest.raises(TimedOut):
            held.enter_context(slots.take(state, ANA.uid, "one", Deadline(0)))
        for number in range(slots.OF_A_USER - 1):
            held.enter_context(slots.take(state, ANA.uid, str(number), Deadline(0)))


def test_a_warm_container_needs_no_slot(site, image):
    site.cli("warm", image)
    with ExitStack() as held:
        take_slots(held, site, [ANA.uid, 2000, 2001, 2002])
        site.call("prolog", 1, ANA, f"enroot:main={image}")
    assert os.path.islink(site.data() / "pyxis_main_1")
