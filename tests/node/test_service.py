"""The real service and the rendered wrapper, with no Slurm around them."""

import os
import shutil
import socket
from contextlib import closing

import pytest

from enroot_lifecycle.linux.clock import GLANCE_SECONDS, Deadline
from enroot_lifecycle.linux.files import STAGING
from enroot_lifecycle.provision.client import SOCKET
from enroot_lifecycle.provision.wire import HEADER, MAX_BYTES, VERSION, WORKING, pack
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State
from harness.service import Service, until
from harness.site import run
from lab.images import squash
from lab.users import ANA, BEN

JOB, BENS_JOB = 77, 88
AT_ONCE, BURST = 8, 20
STEP, BENS_STEP = "pyxis_77.0", "pyxis_88.0"


@pytest.fixture
def stopped(site, product):
    """Each of two users has a live job."""
    with closing(Service(site, product)) as service:
        site.call("prolog", JOB)
        site.call("prolog", BENS_JOB, BEN)
        yield service


@pytest.fixture
def service(stopped):
    stopped.start()
    return stopped


@pytest.fixture
def other_image(site, rootfs, tmp_path):
    tree = shutil.copytree(rootfs, tmp_path / "tree", symlinks=True)
    (tree / "etc/release").write_text("two\n")
    return squash(tree, site.images / "other.sqsh", "-noI", "-noD", "-noF")


def release(site, name, user=ANA):
    return (site.data(user) / name / "etc/release").read_text().strip()


def assert_ben_is_served(service, image):
    service.wrapper(BENS_JOB, "create", "--name", BENS_STEP, image, user=BEN)
    assert (service.site.data(BEN) / BENS_STEP).is_symlink()
    assert release(service.site, BENS_STEP, BEN) == "one"


def end_jobs(service):
    service.settle()
    service.site.call("epilog", JOB)
    service.site.call("epilog", BENS_JOB, BEN)
    assert service.site.leftovers() + service.site.leftovers(BEN) == []


def test_two_users_steps_share_one_entry_and_each_is_logged(site, service, image):
    service.wrapper(JOB, "create", "--name", STEP, image)
    assert_ben_is_served(service, image)
    assert len(site.store(kind="image.")) == 1 and site.store(kind="image.") == site.store(BEN, "image.")
    assert run("cat", f"{os.readlink(site.data() / STEP)}/etc/release", user=BEN, check=False).returncode
    service.wrapper(JOB, "remove", "-f", STEP)
    until(lambda: site.events("removed"), "the service to see the wrapper's sign")
    service.settle()
    assert (site.names(), len(site.overlays())) == ([], 1)
    assert [(event["action"], event["name"], event["job"]) for event in site.events()] == [
        ("made", STEP, JOB),
        ("removed", STEP, JOB),
        ("removed", f"the overlay of {STEP}", JOB),
        ("emptied", "the trash", JOB),
    ]
    end_jobs(service)


# Limits


def test_an_oversized_request_is_refused_before_its_body_comes(service):
    caller = service.connect()
    caller.connection.sendall((MAX_BYTES + 1).to_bytes(HEADER, "big"))
    assert f"longer than {MAX_BYTES} bytes" in caller.refusal()


def test_past_the_limits_of_number_and_rate_one_user_is_refused_and_no_other(stopped, image):
    (service := stopped).start(**{"server.AT_ONCE": AT_ONCE, "server.BURST": BURST, "server.PER_SECOND": 1})
    service.settle()
    waiting = [service.create(JOB, STEP, image) for _ in range(AT_ONCE)]

    def refusal():
        with closing(service.connect()) as caller:
            return caller.refusal()

    assert f"has {AT_ONCE} requests under way" in refusal()
    assert any("requests a second" in refusal() for _ in range(100 * BURST))
    assert [caller.answer()[0] for caller in waiting] == ["ok"] * AT_ONCE
    assert_ben_is_served(service, image)
    for caller in waiting:
        caller.close()
    service.settle()
    until(lambda: service.call("ping").answer()[0] == "ok", "the allowance to grow again")


def test_callers_that_stop_at_any_message_delay_nobody(site, service, image):
    unlinked = service.create(JOB, "pyxis_77.1", image).go()
    assert unlinked.answer()[0] == "ok"
    undecided = service.create(JOB, "pyxis_77.2", image)
    assert undecided.answer()[0] == "ok"
    silent, halting = service.connect(), service.connect()
    halting.connection.sendall(pack(VERSION, "ping")[:-1])
    assert_ben_is_served(service, image)
    service.wrapper(JOB, "create", "--name", STEP, image)
    assert (site.data() / STEP).is_symlink()
    # The service has not had to give up on them first.
    undecided.send("go")
    assert undecided.answer()[0] == "ok"
    for caller in (unlinked, undecided, silent, halting):
        caller.close()
    end_jobs(service)


# Who is served


@pytest.mark.parametrize("job", ["none", "another user's", "ended", "of an earlier boot"])
def test_only_a_live_job_of_the_callers_is_served(site, service, image, job):
    if job == "ended":
        site.call("epilog", JOB)
    elif job == "of an earlier boot":
        site.reboot()
    number = {"none": 99, "another user's": BENS_JOB}.get(job, JOB)
    before = site.events()
    for caller in (
        service.create(number, STEP, image),
        service.call("remove", number, STEP, "/"),
        service.call("wait", number),
    ):
        assert caller.refusal() == f"uid {ANA.uid} has no live job {number} on this node"
    service.settle()
    assert (site.store(), site.events()) == ([], before)


def test_a_user_can_neither_pose_as_the_prolog_nor_remove_anothers_container(site, service, image):
    assert "only the prolog" in service.call("prepare", BENS_JOB, BEN.uid).refusal()
    assert_ben_is_served(service, image)
    target = os.readlink(link := site.data(BEN) / BENS_STEP)
    link.unlink()
    service.call("remove", JOB, BENS_STEP, target).answer()
    service.settle()
    assert os.path.isdir(target) and not site.events("removed")


def test_only_a_descriptor_that_is_open_for_reading_gets_an_entry(site, service, image):
    assert_ben_is_served(service, image)
    # The last asks for the rights to read and write, and gives neither.
    for flags in (os.O_PATH, os.O_WRONLY, os.O_WRONLY | os.O_RDWR):
        assert "not open for reading" in service.create(JOB, STEP, image, flags=flags).refusal()
    assert "not a regular file" in service.create(JOB, STEP, site.images).refusal()
    assert "no such request" in service.call("create", JOB, STEP, "", "").refusal()
    service.settle()
    assert (site.store(kind="overlay."), len(site.events("refused"))) == ([], 4)


@pytest.mark.pyxis
def test_a_private_image_in_the_store_serves_only_those_who_can_open_it(site, service, image):
    os.chown(image, BEN.uid, BEN.gid)
    image.chmod(0o600)
    assert_ben_is_served(service, image)
    assert service.wrapper(JOB, "create", "--name", STEP, image, check=False).returncode
    assert site.names() == []


# Starting and stopping


def test_it_serves_the_socket_that_systemd_hands_it_across_a_kill(stopped, image):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(SOCKET)
        os.chmod(SOCKET, 0o666)
        listener.listen()
        for _ in range(2):
            early = stopped.call("ping")
            stopped.start(listener)
            assert early.answer()[0] == "ok"
            stopped.kill()
        stopped.start(listener)
        stopped.call("ping").answer()
        assert_ben_is_served(stopped, image)


def test_a_second_service_leaves_the_first_its_socket(service):
    assert "another service listens" in run(service.program, "serve", check=False).stderr
    assert service.call("ping").answer()[0] == "ok"


@pytest.mark.pyxis
def test_a_kill_loses_no_container_and_fails_no_step(site, service, image, other_image):
    for name in (STEP, "pyxis_dev"):
        service.wrapper(JOB, "create", "--name", name, image)
        run("sh", "-c", f"echo written >{site.data()}/{name}/etc/release", user=ANA)
    assert service.create(JOB, "pyxis_77.1", image).go().answer()[0] == "ok"
    with service.unpackings_held():
        step = service.start_wrapper(JOB, "create", "--name", "pyxis_77.2", other_image)
        until(service.unpackings, "the unpacking")
        service.kill()
    step.communicate()
    assert (step.returncode, release(site, "pyxis_77.2")) == (0, "two")
    assert [release(site, name) for name in (STEP, "pyxis_dev")] == ["written"] * 2

    service.start()
    service.wrapper(JOB, "create", "--name", "pyxis_77.3", other_image)
    service.settle()
    assert (site.data() / "pyxis_77.3").is_symlink() and not service.unpackings()
    site.call("epilog", JOB)
    assert (site.names(), len(site.overlays())) == (["pyxis_dev"], 1)
    assert "the service stopped before it had answered" in site.reasons("made")

    service.kill()
    site.reboot()
    image.unlink()
    service.start()
    until((site.data() / "pyxis_dev").is_mount, "the named container's mount")
    assert release(site, "pyxis_dev") == "written"


# A name that is taken


@pytest.mark.pyxis
@pytest.mark.parametrize("up", [True, False], ids=["up", "down"])
@pytest.mark.parametrize("left", ["overlay", "directory"])
def test_a_leftover_of_another_image_is_an_error_unless_forced(site, service, image, other_image, left, up):
    if left == "overlay":
        service.wrapper(JOB, "create", "--name", STEP, image)
    else:
        site.enroot("create", "--name", STEP, image)
    if not up:
        service.kill()
    create = (JOB, "create", "--name", STEP, other_image)
    refused = service.wrapper(*create, check=False, ENROOT_FORCE_OVERRIDE="no")
    assert (refused.returncode, "File already exists" in refused.stderr) == (1, True)
    assert release(site, STEP) == "one"
    service.wrapper(*create, ENROOT_FORCE_OVERRIDE="y")
    assert release(site, STEP) == "two"


def test_a_link_that_a_reboot_left_dangling_gives_way_to_the_new_image(site, service, image, other_image):
    service.wrapper(JOB, "create", "--name", STEP, image)
    target = os.readlink(site.data() / STEP)
    service.settle()
    site.reboot()
    site.call("prolog", JOB)
    (site.data() / STEP).symlink_to(target)
    service.wrapper(JOB, "create", "--name", STEP, other_image)
    assert release(site, STEP) == "two"


@pytest.mark.pyxis
def test_a_name_that_is_taken_during_the_unpacking_is_an_error_too(site, service, image, other_image):
    with service.unpackings_held():
        step = service.start_wrapper(JOB, "create", "--name", STEP, other_image)
        until(service.unpackings, "the unpacking")
        site.enroot("create", "--name", STEP, image)
    step.communicate()
    service.settle()
    assert (step.returncode, release(site, STEP), site.overlays()) == (1, "one", [])


def test_a_step_that_lost_the_race_for_a_name_is_not_logged_as_refused(site, service, image):
    loser = service.create(JOB, "pyxis_dev", image).go()
    loser.answer()
    site.container("pyxis_dev")
    loser.send("mount")
    assert loser.answer() == ["ok", "taken"]
    service.settle()
    assert ([event["action"] for event in site.events()], site.overlays()) == (["found"], [])


@pytest.mark.pyxis
def test_the_container_goes_where_enroot_will_look_for_it(site, service, image):
    elsewhere = site.disk / "elsewhere"
    run("install", "-d", "-o", ANA.uid, elsewhere)
    service.wrapper(JOB, "create", "--name", STEP, image, ENROOT_DATA_PATH=str(elsewhere))
    assert (elsewhere / STEP / "etc/release").exists() and STEP not in site.names()


# Work and those who wait for it


@pytest.mark.parametrize("first", ["hangs up", "is cancelled"])
def test_an_unpacking_goes_on_while_another_caller_waits(site, service, image, first):
    with service.unpackings_held():
        ana = service.create(JOB, STEP, image).go()
        [staging] = until(service.unpackings, "the unpacking")
        # A new unpacking would start by clearing this away.
        (staging / "witness").touch()
        ben = service.create(BENS_JOB, BENS_STEP, image, BEN).go()
        wanted = locks.wanted(staging.name.removeprefix(STAGING))
        until(lambda: State(str(site.state)).is_locked(wanted), "Ben to wait for it")
        ana.close()
        if first == "is cancelled":
            site.call("epilog", JOB)
        # By the third heartbeat, the first worker has looked for its caller several times.
        assert [ben.receive() for _ in range(3)] == [[WORKING]] * 3
    kind, target = ben.answer()
    ben.send("linked")
    service.settle()
    [entry] = site.store(BEN, "image.")
    assert (kind, (entry / "witness").exists()) == ("ok", True)
    assert [target.startswith(point) for point in site.overlays()] == [True]
    assert not site.events("made")
    end_jobs(service)


@pytest.mark.parametrize("caller", ["hangs up", "outlives its job"])
def test_an_unpacking_that_nobody_waits_for_stops(site, service, image, caller):
    with service.unpackings_held():
        ana = service.create(JOB, STEP, image).go()
        until(service.unpackings, "the unpacking")
        if caller == "hangs up":
            ana.close()
        else:
            site.call("epilog", JOB)
        service.settle()
    assert site.store() == []
    assert site.reasons("refused") == (
        "nobody waits for it any more" if caller == "hangs up" else "its job has ended"
    )
    end_jobs(service)


def test_the_store_is_trimmed_after_the_caller_has_gone(site, service, image, other_image):
    service.wrapper(JOB, "create", "--name", STEP, image)
    service.wrapper(JOB, "remove", "-f", STEP)
    until(lambda: site.events("removed"), "the service to see the wrapper's sign")
    service.settle()
    site.configure(store={"budget": "0"})
    caller = service.create(JOB, "pyxis_77.1", other_image).go()
    caller.answer()
    # A worker looks for its caller only so often.
    glance = Deadline(GLANCE_SECONDS)
    until(lambda: not glance.left(), "the worker's next look")
    caller.send("linked")
    caller.close()
    service.settle()
    assert len(list(site.store_path().glob("v2/images/*"))) == 1
    assert (len(site.events("made")), site.events("failed")) == (2, [])
