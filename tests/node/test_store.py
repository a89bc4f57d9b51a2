"""The store, the overlays on it, and the life of its entries."""

import json
import os
import shutil

import pytest

from enroot_lifecycle.cleanup.observe import Observer
from enroot_lifecycle.linux import removal
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.space import Amount, space_at
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.collector import Collector
from enroot_lifecycle.store.idmap import BUILDER
from harness.site import age, run, snapshot
from lab.images import squash
from lab.users import ANA, BEN, CY


def sources(site, user=ANA):
    return sorted(
        os.path.basename(json.loads((e / "meta.json").read_text())["source"])
        for e in site.store(user, "image.")
    )


def use_note(site, user=ANA):
    [note] = site.store_path().glob(f"v2/{user.uid}/use.*")
    return note


@pytest.fixture
def sized(site):
    """Makes an image that unpacks to 10 MiB."""

    def make(name):
        (tree := site.root / f"tree-{name}").mkdir()
        (tree / "payload").write_bytes(os.urandom(10 << 20))
        return squash(tree, site.images / name, "-noD")

    return make


def run_job(site, job, image, user=ANA):
    site.prolog(job, user, f"enroot:main={image}")
    assert f"pyxis_main_{job}" in site.names(user)
    site.epilog(job, user)


def test_an_image_is_unpacked_once_and_outlives_its_jobs(site, image):
    for job in (1, 2):
        run_job(site, job, image)
    assert [event["reason"].rpartition(", ")[2] for event in site.events("made")] == [
        "unpacked into the store",
        "in the store",
    ]
    assert (sources(site), site.leftovers()) == (["image.sqsh"], [])


def test_prologs_that_come_together_wait_for_one_unpacking(site, image):
    first = site.trace("prolog", 1, comment=f"enroot:main={image}").run_to("Popen", "-dest")
    others = [site.start("prolog", job, comment=f"enroot:main={image}") for job in range(2, 10)]
    first.finish()
    for other in others:
        site.wait(other)
    assert site.reasons("made").count("unpacked into the store") == 1
    assert [(site.data() / f"pyxis_main_{job}/etc/release").read_text() for job in range(1, 10)] == [
        "one\n"
    ] * 9


@pytest.mark.parametrize("replace", [os.rename, shutil.copyfile])
def test_a_new_image_is_a_new_entry_and_running_jobs_keep_the_old(site, image, rootfs, replace):
    site.prolog(1, comment=f"enroot:main={image}")
    tree = shutil.copytree(rootfs, site.root / "two", symlinks=True)
    (tree / "etc/release").write_text("two\n")
    modified = image.stat().st_mtime_ns
    replace(squash(tree, site.images / "new", "-noI", "-noD", "-noF"), image)
    os.utime(image, ns=(modified, modified))
    site.prolog(2, comment=f"enroot:main={image}")
    assert [(site.data() / f"pyxis_main_{job}/etc/release").read_text() for job in (1, 2)] == [
        "one\n",
        "two\n",
    ]


def test_each_job_checks_that_its_owner_can_still_read_the_image(site, image):
    run_job(site, 1, image)
    site.images.chmod(0o700)
    site.prolog(2, comment=f"enroot:main={image}")
    assert site.names() == []
    assert "permission denied" in site.reasons("refused")


def test_writes_reach_neither_the_store_nor_another_job(site, image):
    for job in (1, 2):
        site.prolog(job, comment=f"enroot:main={image}")
    [entry] = site.store(kind="image.")
    before = snapshot(entry / "private/tree"), snapshot(site.data() / "pyxis_main_2")
    run(
        "sh",
        "-ec",
        "echo two >etc/release; rm -r bin; mv etc moved",
        user=ANA,
        cwd=site.data() / "pyxis_main_1",
    )
    assert (snapshot(entry / "private/tree"), snapshot(site.data() / "pyxis_main_2")) == before
    assert (site.data() / "pyxis_main_1/moved/release-twin").read_text() == "two\n"
    assert run("ls", entry / "private", user=ANA, check=False).returncode != 0


def test_no_user_sees_anothers_entries_or_containers(site, image):
    site.prolog(1, comment=f"enroot:main={image}")
    for path in (
        site.store()[0].parent,
        site.store()[1].parent,
        site.store()[0] / "meta.json",
        os.readlink(site.data() / "pyxis_main_1"),
    ):
        assert "Permission denied" in run("ls", "-d", f"{path}/.", user=BEN, check=False).stderr


def test_an_overlay_honours_no_setuid_bit_or_device(site, image):
    site.prolog(1, comment=f"enroot:main={image}")
    flags = os.statvfs(site.data() / "pyxis_main_1").f_flag
    assert flags & os.ST_NOSUID and flags & os.ST_NODEV


def test_a_store_path_with_commas_and_colons(site, image):
    site.configure(paths={"store": site.disk / "a,b:c \\d"})
    run_job(site, 1, image)
    assert (site.events("made")[0]["strategy"], site.leftovers()) == ("store", [])


@pytest.mark.parametrize(
    "what", ["rm pyxis_main_1", "mv pyxis_main_1 pyxis_mine", "rm -r $(readlink pyxis_main_1)"]
)
def test_whatever_the_user_does_to_the_link_nothing_is_left(site, image, what):
    site.prolog(1, comment=f"enroot:main={image}")
    run("sh", "-ec", what, user=ANA, cwd=site.data())
    site.epilog(1)
    assert site.leftovers() == []


@pytest.fixture
def no_overlays(site):
    """A data path on which the kernel refuses an upper directory."""
    for name in ("lower", "upper", "work", "merged"):
        (site.root / name).mkdir()
    layers = f"lowerdir={site.root}/lower,upperdir={site.root}/upper,workdir={site.root}/work"
    run("mount", "-t", "overlay", "-o", layers, "overlay", site.root / "merged")
    site.configure(paths={"data": f"{site.root}/merged/user-$UID"})


def test_auto_falls_back_before_it_unpacks_and_says_why(site, image, no_overlays):
    prolog = site.trace("prolog", 1, comment=f"enroot:main={image}")
    assert sum("-dest" in step for step in iter(prolog.step, None)) == 1
    prolog.close()
    [made] = site.events("made")
    assert (made["strategy"], site.store()) == ("extract", [])
    assert "no overlay here: mounting overlay: invalid argument" in made["reason"]


def test_overlay_by_name_does_not_fall_back(site, image, no_overlays):
    site.configure(precreate={"strategy": "overlay"})
    site.prolog(1, comment=f"enroot:main={image}")
    assert (site.names(), site.store()) == ([], [])
    assert "mounting overlay" in site.reasons("refused")


def test_a_store_that_a_user_could_change_is_not_used(site, image):
    run("install", "-d", "-o", BEN.uid, site.disk / "store")
    site.configure(paths={"store": site.disk / "store"})
    run_job(site, 1, image)
    assert (site.events("made")[0]["strategy"], os.listdir(site.disk / "store")) == ("extract", [])


def test_cold_false_takes_only_what_is_warm(site, image):
    site.configure(precreate={"cold": False})
    site.prolog(1, comment=f"enroot:main={image}")
    assert (site.names(), site.store()) == ([], [])
    assert "precreate.cold is false" in site.reasons("refused")
    assert site.cli("warm", image).stdout == f"{image} is now in the store\n"
    assert site.cli("warm", image, "--user", "ana,1501").stdout.count("is already in the store") == 2
    for job, user in ((2, ANA), (3, BEN), (4, CY)):
        run_job(site, job, image, user)


def test_warm_shows_progress_on_a_terminal(site, image, product):
    command = f"{product}/enroot-lifecycle warm {image} --user ana --cluster {site.cluster}"
    assert (
        "[####################################]  100%" in run("script", "-qec", command, "/dev/null").stdout
    )


def test_warm_refuses_what_it_cannot_do(site, image, product):
    def refusal(*arguments, user=None):
        result = run(
            product / "enroot-lifecycle",
            "warm",
            *arguments,
            "--cluster",
            site.cluster,
            user=user,
            check=False,
        )
        return result.returncode, result.stderr.splitlines()[-2]

    assert refusal(image, "--user", "ana", user=ANA) == (1, "enroot-lifecycle: only root can warm the store")
    assert refusal(image, "--user", "zed") == (2, "enroot-lifecycle: cannot look up the user 'zed'")
    site.configure(store={"budget": "1K"})
    assert "does not fit" in refusal(image, "--user", "ana")[1]
    image.chmod(0o600)
    assert "permission denied for uid 1500" in refusal(image, "--user", "ana")[1]
    site.configure(store={"budget": None}, paths={"store": site.add_ram("ram") / "store"})
    assert "the store is in RAM" in refusal(image, "--user", "ana")[1]


def test_over_budget_the_least_recently_used_goes_and_never_one_in_use(site, slurm, sized):
    site.configure(store={"budget": "35M"})
    a, b, c, d = map(sized, "abcd")
    site.prolog(live := slurm.allocate(), comment=f"enroot:main={a}")
    for job, image in enumerate((b, c, b, d), start=9001):
        run_job(site, job, image)
    assert sources(site) == ["a", "b", "d"]
    site.configure(store={"budget": "0"})
    site.sweep()
    assert sources(site) == ["a"]
    site.epilog(live)
    assert site.store() == []


def test_an_idle_entry_goes_with_no_call_to_the_controller(site, sized):
    for job, name in enumerate("ab", start=1):
        run_job(site, job, sized(name))
        if name == "a":
            age(use_note(site), days=8)
    site.sweep()
    assert (sources(site), site.squeue_calls()) == (["b"], 0)


@pytest.mark.parametrize(("budget", "after"), [(None, []), ("50%", ["image.sqsh"])])
def test_in_ram_an_entry_goes_with_its_last_job_unless_there_is_a_budget(site, image, budget, after):
    site.configure(paths={"data": f"{site.add_ram('ram')}/user-$UID"}, store={"budget": budget})
    site.prolog(1, comment=f"enroot:main={image}")
    run_job(site, 2, image)
    assert sources(site) == ["image.sqsh"]
    site.epilog(1)
    assert (sources(site), site.leftovers()) == (after, [])


@pytest.mark.parametrize("strategy", ["extract", "overlay"])
def test_a_pre_create_makes_room_from_idle_entries(site, sized, strategy):
    site.configure(paths={"data": f"{site.add_ram('ram', 'size=28M')}/user-$UID"}, store={"budget": "100%"})
    run_job(site, 1, sized("a"), BEN)
    run_job(site, 2, sized("b"))
    site.configure(precreate={"strategy": strategy})
    run_job(site, 3, sized("c"))
    assert (sources(site, BEN), "b" in sources(site)) == (["a"], False)
    assert "a new container needs the room" in site.reasons("removed")


def test_an_entry_that_another_collector_has_just_taken_makes_room_too(site, sized, monkeypatch):
    site.configure(paths={"data": f"{site.add_ram('ram', 'size=28M')}/user-$UID"}, store={"budget": "100%"})
    run_job(site, 1, sized("a"), BEN)
    run_job(site, 2, sized("b"))
    node = Node(site.settings, Journal("test"))
    [store], [entry] = Observer(node).stores, site.store(kind="image.")

    def judge_after_the_other(collector, real=Collector.judge):
        removal.to_trash(str(entry), Deadline(60))
        use_note(site).unlink()
        return real(collector)

    monkeypatch.setattr(Collector, "judge", judge_after_the_other)
    assert Collector(node, store).collect(Deadline(60), Amount(size=space_at(store.top).free))
    assert sources(site, BEN) == ["a"]


def test_an_entry_that_a_prolog_takes_up_in_mid_sweep_stays(site, image):
    run_job(site, 1, image)
    age(use_note(site), days=8)
    sweep = site.trace("sweep").run_to("take", "image")
    site.prolog(2, comment=f"enroot:main={image}")
    sweep.finish()
    assert (sources(site), (site.data() / "pyxis_main_2/etc/release").read_text()) == (
        ["image.sqsh"],
        "one\n",
    )


@pytest.mark.parametrize(("swept", "again"), [(True, "in the store"), (False, "unpacked into the store")])
def test_after_a_reboot_only_an_entry_that_reached_the_disk_is_trusted(site, image, swept, again):
    site.prolog(1, comment=f"enroot:main={image}")
    if swept:
        site.configure(cleanup={"min_age": "10m"})
        site.sweep()
        site.configure(cleanup={"min_age": "0s"})
    site.reboot()
    site.sweep()
    assert site.leftovers() == []
    run_job(site, 2, image)
    assert site.events("made")[1]["reason"].endswith(f", {again}")


def test_an_entry_of_a_newer_format_is_left_alone(site, image):
    run_job(site, 1, image)
    [entry] = site.store()
    (entry / "meta.json").write_text('{"format": 99}')
    site.configure(store={"budget": "0", "idle_after": "0s"})
    before = snapshot(entry)
    site.prolog(2, comment=f"enroot:main={image}")
    site.sweep()
    assert snapshot(entry) == before
    assert not MountTable().holds_mount(str(entry.parent))
    assert site.events("made")[1]["strategy"] == "extract"


def test_an_entry_that_a_sites_script_has_emptied_is_unpacked_again(site, image):
    run_job(site, 1, image)
    run("find", site.store()[0], "-uid", BUILDER.uid, "-delete")
    site.prolog(2, comment=f"enroot:main={image}")
    assert site.reasons("made").count("unpacked into the store") == 2


@pytest.mark.parametrize("trusted", [False, True])
def test_a_job_cannot_use_the_blocks_that_are_reserved_for_root(site, image, trusted):
    disk = site.add_disk("reserved", "64M", "-m20")
    site.configure(paths={"data": f"{disk}/$UID"}, precreate={"trusted_image_dirs": [site.images] * trusted})
    site.prolog(1, comment=f"enroot:main={image}")
    run("dd", "if=/dev/zero", "of=full", "bs=1M", user=ANA, cwd=site.data() / "pyxis_main_1", check=False)
    assert os.statvfs(disk).f_bavail < 256 and os.statvfs(disk).f_bfree * 4096 > 12 << 20


def test_holes_and_hard_links_count_for_what_they_take(site):
    (tree := site.root / "tree").mkdir()
    run(
        "sh",
        "-ec",
        "truncate -s 1G lastlog; head -c 2M /dev/urandom >0; for n in $(seq 300); do ln 0 $n; done",
        cwd=tree,
    )
    run_job(site, 1, squash(tree, site.images / "sparse"))
    assert json.loads((site.store()[0] / "meta.json").read_text())["size"] >> 20 == 2


def test_a_store_that_has_moved_is_emptied_as_its_jobs_end(site, slurm, image):
    site.prolog(job := slurm.allocate(), comment=f"enroot:main={image}")
    former = site.store_path()
    site.configure(paths={"store": site.disk / "elsewhere"})
    site.sweep()
    assert (site.data() / f"pyxis_main_{job}/etc/release").exists()
    site.epilog(job)
    assert (list(former.glob("v2/*/*")), site.leftovers()) == ([], [])
