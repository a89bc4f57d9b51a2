"""The install, the service and the timer, under a live systemd."""

import pytest

from lab.installed import pyxis_plugin
from lab.users import ANA
from vm.guest import ROOT_TYPE
from vm.site_files import IMAGE

SERVICE, SOCKET, TIMER = "enroot-lifecycle.service", "enroot-lifecycle.socket", "enroot-lifecycle-sweep.timer"


def test_the_install_leaves_a_node_that_doctor_passes(guest):
    assert "the service answers" in guest.installed
    assert guest.out(f"systemctl is-enabled {SERVICE} {SOCKET} {TIMER}").split() == ["enabled"] * 3
    assert guest.out(f"systemctl is-active {SERVICE} {SOCKET} {TIMER}").split() == ["active"] * 3
    assert "restart slurmd" not in guest.installed
    assert "enroot-lifecycle" not in guest.property("slurmd", "DropInPaths")
    assert guest.out("command -v enroot") == "/usr/local/bin/enroot"
    if pyxis_plugin():
        report = guest.ask("doctor")
        # The guest's /run is indeed small.
        assert [finding["id"] for finding in report["findings"]] == ["pyxis-runtime-small"]
        assert report["errors"] == []


def test_a_request_starts_the_stopped_service_and_systemd_restarts_a_killed_one(guest):
    guest.run(f"systemctl stop {SERVICE}")
    with guest.job_on(IMAGE) as job:
        [made] = job.made()
        assert (made["source"], made["strategy"]) == ("service", "store")
        killed = guest.property(SERVICE, "MainPID")
        guest.run(f"systemctl kill --kill-whom=main --signal=KILL {SERVICE}")
        guest.wait_for(f"systemctl show --value --property=MainPID {SERVICE} | grep -qvx -e 0 -e {killed}")
        assert job.out(f"{job.container()}/bin/echo still here") == "still here"


@pytest.mark.pyxis
@pytest.mark.parametrize(
    ("first_use", "strategy"), [("unpack", "store"), pytest.param("lazy", "lazy", marks=pytest.mark.lazy)]
)
def test_a_running_step_outlives_restarts_of_the_service_and_of_slurmd(guest, first_use, strategy):
    guest.configure(precreate={"first_use": first_use})
    image = f"--container-image={guest.new_image()}"
    with guest.job() as job:
        resume = job.pause_step("echo written >/note", f"cat /note /etc/environment; {ROOT_TYPE}", image)
        guest.run(f"systemctl restart {SERVICE}")
        guest.restart_slurmd()
        # Or the step would never ask the image's reader again.
        guest.run("echo 2 >/proc/sys/vm/drop_caches")
        assert resume() == ["written", "PATH=/bin", "overlay"]
        assert job.out(ROOT_TYPE, f"--container-image={IMAGE}") == "overlay"
        assert job.strategies()[0] == strategy


def test_the_timer_sweeps_what_a_dead_job_left(guest):
    left = f"/var/lib/enroot/user-{ANA.uid}/pyxis_9999.4294967291"
    with guest.job() as job:
        job.step(f"mkdir {left}")
    guest.run(f"systemctl restart {TIMER}")
    guest.wait_for(f"! [ -e {left} ]", seconds=300)
    guest.wait_for("! systemctl is-active enroot-lifecycle-sweep | grep -q activating")
    assert guest.property("enroot-lifecycle-sweep", "Result") == "success"
    assert guest.events("removed", job=9999)[0]["source"] == "sweep"
    assert guest.property(TIMER, "SubState") == "waiting"
