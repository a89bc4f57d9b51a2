"""Homes and images on an NFS server that squashes root."""

import pytest

from lab.users import ANA, BEN, CY, ROOT
from vm import registry
from vm.guest import ROOT_TYPE, STORE
from vm.site_files import IMAGE


def test_a_private_image_in_a_home_that_root_cannot_enter(guest):
    image = guest.new_image(ANA.home, ANA, "600")
    assert "Permission denied" in guest.run(f"cat {image}", check=False).stderr
    with guest.job_on(image) as job:
        assert job.out(f"{job.container()}/bin/echo mine") == "mine"
        assert job.strategies() == ["store"]
    with guest.job_on(image, user=BEN) as job:
        assert "permission denied" in guest.events("refused", job=job.id)[0]["reason"]


@pytest.mark.pyxis
def test_two_users_steps_share_an_entry_until_the_server_has_another_file(guest):
    image = guest.new_image("/srv/site").removeprefix("/srv")
    for user, mount, how in ((ANA, "home", "unpacked into the store"), (BEN, "site", "in the store")):
        # Both are of one export, and an automounter makes them in any order.
        guest.run(f"systemctl restart {mount}.mount")
        with guest.job(user=user) as job:
            assert job.out(ROOT_TYPE, f"--container-image={image}") == "overlay"
            assert job.made()[0]["reason"] == f"overlay on {image}, {how}"
    # As from another client: this one has the old file's size and times in its cache.
    guest.run(f"mksquashfs /etc/slurm /srv{image} -quiet -no-progress -no-recovery -keep-as-directory")
    with guest.job() as job:
        assert job.out("ls /slurm/slurm.conf", f"--container-image={image}") == "/slurm/slurm.conf"


@pytest.mark.pyxis
@pytest.mark.parametrize(
    ("first_use", "strategy"), [("unpack", "store"), pytest.param("lazy", "lazy", marks=pytest.mark.lazy)]
)
def test_a_step_on_a_private_image_in_its_home(guest, first_use, strategy):
    guest.configure(precreate={"first_use": first_use})
    image = guest.new_image(ANA.home, ANA, "600")
    with guest.job() as job:
        options = (f"--container-image={image}", "--container-mount-home", "--no-container-remap-root")
        assert job.out(f"test -r {image}; {ROOT_TYPE}", *options) == "overlay"
        assert job.strategies() == [strategy], job.made()


def test_the_server_goes_away_and_comes_back(guest):
    image = guest.new_image("/srv/site").removeprefix("/srv")
    with guest.job_on(image) as running, guest.without_file_server():
        assert running.out(f"{running.container()}/bin/echo goes on") == "goes on"
        with guest.job(f"--comment=enroot:main={image}") as stuck:
            with guest.job_on(IMAGE) as local:
                assert local.out(f"{local.container()}/bin/echo local") == "local"
            assert not guest.succeeds(f"test -L {local.container()}")
            guest.run("timeout 30 enroot-lifecycle sweep")
            stuck.wait_for_request()
            assert f"timed out while opening {image}" in guest.events("refused", job=stuck.id)[0]["reason"]
        guest.run("timeout 30 systemctl restart enroot-lifecycle")
    with guest.job_on(image) as job:
        assert job.made()[0]["reason"] == f"overlay on {image}, in the store"
    assert guest.out(f"ls -A {STORE}/v2/images | grep -v ^image || :") == ""


@pytest.mark.pyxis
def test_the_sites_cache_is_filled_by_its_owner_and_missed_by_no_local_image(guest):
    cache = "/site/cache"
    guest.run(f"install -d -o {CY.name} /srv{cache}")
    guest.configure(images={"shared": cache, "shared_owner": CY.name})
    with registry.serving(guest) as reference:
        file = guest.out(f"enroot-lifecycle pull --shared '{reference}'")
        assert guest.out(f"stat -c '%U %a' {file}") == f"{CY.name} 644"
        with guest.job_on(reference) as job:
            assert job.out(f"{job.container()}/bin/echo shared") == "shared"
            [made] = job.made()
            assert made["strategy"] == "store" and "from the site's cache" in made["reason"]
            assert guest.out(f"find /srv{cache} -path '*/leases/*' -printf %u") == ANA.name
            assert guest.out(f"find /var/cache/enroot/user-{ANA.uid} -name '*.sqsh'") == ""
            with guest.without_file_server():
                assert job.out(f"{job.container()}/bin/echo goes on") == "goes on"
                with guest.job_on(IMAGE) as local:
                    [made] = local.made()
                    assert (
                        made["reason"].startswith(f"overlay on {IMAGE}") and "timed out" not in made["reason"]
                    )


def test_reports_and_requests_need_no_root_there_and_a_lost_server_stops_no_sweep(guest):
    top, container = "/site/fast", f"/var/lib/enroot/user-{ANA.uid}/pyxis_dev"
    refused = guest.run(f"enroot-lifecycle init --shared {top}", check=False)
    assert refused.returncode == 1 and "--shared-owner" in refused.stderr
    guest.run(f"install -d -o {CY.name} /srv{top}")
    guest.run(f"enroot-lifecycle init --shared {top} --shared-owner {CY.name}")
    guest.configure(paths={"reports": f"{top}/reports"}, cleanup={"min_age": "0s", "idle_after": "0s"})
    with guest.job() as job:
        job.out(f"mkdir {container} {container}-other")
    guest.run(f"enroot-lifecycle keep dev --nodes {guest.out('sinfo -ho %N')}", ANA)
    with guest.without_file_server():
        assert "timed out" in guest.run("timeout 100 enroot-lifecycle sweep", check=False).stderr
    guest.run(f"test -d {container}-other; ls {top}; enroot-lifecycle sweep; test ! -e {container}-other")
    assert guest.out(f"cd /srv{top}/reports; stat -c '%U %a' 0 {ANA.uid}") == f"nobody 700\n{ANA.name} 700"
    for user, sees in ((ROOT, True), (ANA, True), (BEN, False)):
        assert ("its owner keeps it" in guest.out("enroot-lifecycle status --reports", user)) == sees
    guest.run(f"rm -r {container}")
