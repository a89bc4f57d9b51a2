"""Caches that several users share: what keeps an image there, and what an outsider can lay in the way."""

import os
import shutil

import pytest

from enroot_lifecycle.config.settings import Images
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import leases
from enroot_lifecycle.images.cache import Cache
from enroot_lifecycle.images.fetch import cache_of
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State
from harness.service import until
from lab.users import ANA, BEN, CY, ROOT


@pytest.mark.parametrize(("place", "strategy"), [(".", "trusted"), ("leases", "store")])
def test_a_file_among_the_leases_of_the_sites_cache_is_not_trusted(site, image, place, strategy):
    (held := site.images / "v1/image.x/leases").mkdir(parents=True)
    held.chmod(0o1777)
    site.configure(images={"shared": site.images})
    site.prolog(1, comment=f"enroot:main={shutil.move(image, held.parent / place)}")
    assert [event["strategy"] for event in site.events("made")] == [strategy]


@pytest.mark.parametrize("maker", [ROOT, BEN, CY], ids=lambda user: user.name)
def test_a_teams_cache_may_be_a_link_of_roots_or_a_members_alone(site, maker):
    (real := site.images / "real").mkdir()
    os.chown(real, BEN.uid, BEN.gid)
    real.chmod(0o2770)
    (link := site.images / "team").symlink_to(real)
    os.lchown(link, maker.uid, maker.gid)
    cache = Cache(f"{link}/v1", Images(cache="/team-{gid}"))

    def make():
        as_user(Account(uid=ANA.uid, gid=ANA.gid), cache.make_directory, Deadline(60), "making it")

    if maker == CY:
        with pytest.raises(Failure, match="others can change"):
            make()
    else:
        make()
    assert os.listdir(real) == ["v1"] * (maker != CY)


@pytest.mark.parametrize(("kind", "ender"), [("site", "epilog"), ("own", "epilog"), ("own", "sweep")])
def test_a_job_that_names_a_cached_file_by_its_path_has_a_lease_until_its_end(site, image, kind, ender):
    entry = site.images / "ana/v1/image.x"
    (held := entry / "leases" if kind == "site" else entry).mkdir(parents=True)
    if kind == "site":
        held.chmod(0o1777)
        site.configure(images={"shared": site.images / "ana"})
    else:
        os.chown(held, ANA.uid, ANA.gid)
        site.configure(images={"cache": site.images / "$USER"}, precreate={"trusted_owners": ["*"]})
    site.prolog(job := 900_001, comment=f"enroot:main={shutil.move(image, entry / 'image.sqsh')}")
    until(lambda: leases.any_runs(str(held)), "the lease")
    if ender == "epilog":
        site.epilog(job)
    else:
        until(lambda: not State(str(site.state)).is_locked(locks.job(job)), "the lease's taker to end")
        site.sweep()
    assert (list(held.glob("lease.*")), site.events("failed"), site.leftovers()) == ([], [], [])


def test_a_sweep_leaves_the_lease_of_a_job_that_runs_again_with_no_record(site, slurm):
    site.configure(images={"cache": site.images / "$USER"})
    site.prolog(job := slurm.allocate())
    site.reboot()
    (entry := site.images / "ana/v1/image.x").mkdir(parents=True)
    os.chown(entry, ANA.uid, ANA.gid)
    account = Account(uid=ANA.uid, gid=ANA.gid)
    cache = cache_of(site.settings, account)
    as_user(account, lambda: cache.hold(str(entry), job), Deadline(60), "leasing it")
    site.sweep()
    assert site.records() == [] and leases.any_runs(str(entry))
