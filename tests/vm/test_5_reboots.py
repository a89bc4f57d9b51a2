"""Real reboots, with a named container and a live job. They come last, since they cost the most."""

import pytest

from lab.users import ANA, BEN
from vm.guest import PLACE, ROOT_TYPE, STORE, Job
from vm.site_files import IMAGE

NAMED = "--container-name=dev"


def start_job(guest, image):
    job = Job(guest, [f"--comment=enroot:main={image}"], ANA)
    job.wait_for_request()
    return job


def assert_recovers(guest, lost):
    assert guest.out("systemctl list-units --failed --plain --no-legend") == ""
    assert "ordering cycle" not in guest.out("journalctl --boot --quiet _PID=1")
    assert guest.property("enroot-lifecycle", "ActiveState") == "active"
    guest.run(f"scancel {lost.id}", check=False)
    guest.wait_idle()
    guest.run("enroot-lifecycle sweep")
    assert not guest.succeeds(f"test -L {lost.container()}")


@pytest.mark.pyxis
@pytest.mark.parametrize("end", ["shut_down", "cut_power"])
def test_a_named_container_keeps_its_writes(guest, end):
    # Or the kernel would write everything out within half a minute, whether we sync it or not.
    guest.run("sysctl vm.dirty_writeback_centisecs=0; systemctl stop enroot-lifecycle-sweep.timer")
    image = guest.new_image("/srv/site").removeprefix("/srv")
    lost = start_job(guest, IMAGE)
    changes = "echo kept >/note; rm /bin/vi; mv /home /moved; sync /note"
    lost.pause_step(changes, "", NAMED, f"--container-image={image}")
    guest.run(f"rm /srv{image}")
    guest.wait_for(f"grep -l {image} {STORE}/v2/images/*/meta.json | xargs grep -q '\"synced\": true'")
    getattr(guest, end)()
    guest.boot()
    # By the service: no job has started, and no sweep has run.
    guest.wait_for(f"[ -e /var/lib/enroot/user-{ANA.uid}/pyxis_dev/note ]", seconds=30)
    guest.run(f"cmp /images/tree/bin/busybox /var/lib/enroot/user-{ANA.uid}/pyxis_dev/bin/busybox")
    assert_recovers(guest, lost)
    with guest.job() as job:
        script = f"cat /note; test -d /moved -a ! -e /bin/vi; {ROOT_TYPE}"
        assert job.out(script, NAMED).split() == ["kept", "overlay"]
        job.step("enroot remove -f pyxis_dev")
    guest.run("enroot-lifecycle sweep")


def test_after_a_power_cut_linux_5_10_unpacks_a_torn_entry_again_for_each_user(guest):
    image = guest.new_image()
    guest.run("sync; sysctl vm.dirty_writeback_centisecs=0; systemctl stop enroot-lifecycle-sweep.timer")
    lost = start_job(guest, image)
    [entry] = guest.out(f"dirname $(grep -l {image} {STORE}/v2/images/*/meta.json)").split()
    # Linux 5.10 can have no cover, so the store is then reached where it lies.
    uncovered = f"{PLACE}/v2/{entry.partition('/v2/')[2]}"
    # A real controller is on another host, and would not forget the job.
    guest.run("systemctl stop slurmctld")
    # This commits the journal, and so the names of the entry's files, but not their contents.
    guest.run(f"sync {entry}/meta.json {entry}/index")
    guest.cut_power()
    guest.boot("5.10")
    assert guest.out("uname -r").startswith("5.10.")
    assert guest.out(f"stat -c %s {uncovered}/private/tree/.container/bin/busybox") == "0"
    with guest.job_on(image) as anas, guest.job_on(image, BEN) as bens:
        for job in (anas, bens):
            script = f"cd {job.container()}; mv etc moved; bin/stat -c %u bin/busybox"
            assert job.out(script) == str(job.user.uid)
            assert "for this user alone" in job.made()[0]["reason"], job.made()
    assert_recovers(guest, lost)
    assert not guest.succeeds(f"test -e {uncovered}")
