"""The store when room is short, a cleaner is about, or users share an entry."""

import os

import pytest

from enroot_lifecycle.setup import purge
from harness.site import run
from lab.images import squash
from lab.users import ANA, BEN


def entries(site):
    return sorted(site.store_path().glob("v2/images/image.*"))


def random_image(site, name, megabytes):
    (tree := site.root / f"tree-{name}").mkdir()
    (tree / "payload").write_bytes(os.urandom(megabytes << 20))
    return squash(tree, site.images / name, "-noD")


def on_a_small_disk(site, megabytes, budget):
    site.configure(
        paths={"data": f"{site.add_ram('ram', f'size={megabytes}M')}/$UID"}, store={"budget": budget}
    )


@pytest.mark.parametrize("mode", [0o644, 0o600])
@pytest.mark.parametrize(("megabytes", "idle"), [(16, 0), (26, 2)])
def test_an_image_that_fits_is_unpacked_whoever_may_read_it(site, mode, megabytes, idle):
    on_a_small_disk(site, megabytes, "100M")
    for number in range(idle):
        site.cli("warm", random_image(site, f"idle-{number}", 10))
    os.chown(image := random_image(site, "wanted", 10), ANA.uid, ANA.gid)
    image.chmod(mode)
    site.prolog(1, ANA, f"enroot:main={image}")
    assert site.names() == ["pyxis_main_1"], site.reasons("refused")


@pytest.mark.parametrize(("megabytes", "spared"), [(16, True), (22, False)])
def test_a_share_yields_only_to_a_job_that_would_otherwise_find_the_disk_full(site, megabytes, spared):
    on_a_small_disk(site, 26, "10M")
    site.prolog(1, BEN, f"enroot:main={random_image(site, 'small', 4)}")
    site.epilog(1, BEN)
    [bens] = entries(site)
    site.prolog(2, ANA, f"enroot:main={random_image(site, 'large', megabytes)}")
    assert (site.names(), bens.exists()) == (["pyxis_main_2"], spared)


def test_an_entry_that_a_sweep_found_damaged_is_not_handed_out(site, slurm, monkeypatch):
    for number in range(3000):
        (site.root / f"tree/{number // 50}/directory-{number}").mkdir(parents=True)
    (site.root / "tree" / (lost := "59/directory-2999/deep/file")).parent.mkdir()
    (site.root / "tree" / lost).touch()
    comment = f"enroot:main={squash(site.root / 'tree', site.images / 'large')}"
    site.prolog(slurm.allocate(), ANA, comment)
    [entry] = entries(site)
    (entry / "private/tree/.container" / lost).unlink()
    site.sweep()
    # The part of the index that a use checks at random is then its start.
    monkeypatch.setattr(os, "urandom", bytes)
    site.call("prolog", 9001, BEN, comment)
    assert (site.data(BEN) / "pyxis_main_9001" / lost).exists()


def test_a_cleaner_of_old_empty_directories_costs_a_new_job_nothing(site):
    (tree := site.root / "tree").mkdir()
    (tree / "file").touch()
    os.utime(tree, (1, 1))
    site.prolog(1, ANA, f"enroot:main={squash(tree, site.images / 'old')}")
    run("find", site.disk, "-xdev", "-type", "d", "-empty", "-mtime", "+10", "-delete", check=False)
    assert run("ls", f"{site.data()}/pyxis_main_1/", check=False).stdout == "file\n"


def test_a_sweep_removes_the_entry_that_its_dry_run_named(site, image):
    site.configure(paths={"store": site.add_ram("ram") / "store"})
    site.prolog(9001, ANA, f"enroot:main={image}")
    promised, done = ({each["path"] for each in site.sweep(*o)["removed"]} for o in (["--dry-run"], []))
    assert done == promised


def test_one_purge_frees_a_dead_jobs_overlay_and_its_entry(site, image):
    site.prolog(9001, ANA, f"enroot:main={image}")
    purge.free(site.settings, "n1", dry_run=False)
    assert purge.inventory(site.settings) == {}


def test_each_user_reads_of_an_entrys_removal_under_the_path_that_they_gave(site, image):
    run("install", "-d", "-m", "700", "-o", ANA.uid, private := site.images / "private")
    os.link(image, private / "project.sqsh")
    site.configure(store={"idle_after": "0s"})
    paths = {ANA: str(private / "project.sqsh"), BEN: str(image)}
    for job, (user, path) in enumerate(paths.items(), start=1):
        site.prolog(job, user, f"enroot:main={path}")
        site.epilog(job, user)
    site.sweep()
    for user, path in paths.items():
        assert [event["name"] for event in site.events("removed", user) if event["kind"] == "image"] == [path]
