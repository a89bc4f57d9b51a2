"""The prolog makes containers: the three ways of asking, and the extract strategy."""

import os

import psutil
import pytest

from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.stack.requests import PYXIS_OPTION
from enroot_lifecycle.store import idmap
from harness.site import run, snapshot
from lab.images import busybox_tree, squash
from lab.users import ANA, BEN

NAME = "SPANK__SLURM_SPANK_OPTION_pyxis_container_name"
IMAGE = "SPANK__SLURM_SPANK_OPTION_pyxis_container_image"


@pytest.fixture(autouse=True)
def extracting(site):
    site.configure(precreate={"strategy": "extract"})


@pytest.mark.parametrize(
    ("scope", "made", "after"),
    [
        ("global", ["pyxis_a_7", "pyxis_b_7", "pyxis_mine", "pyxis_site_7"], ["pyxis_mine"]),
        ("job", ["pyxis_7_a_7", "pyxis_7_b_7", "pyxis_7_mine", "pyxis_7_site_7"], []),
    ],
)
def test_all_three_ways_under_both_scopes(site, image, scope, made, after):
    entries = [
        {"label": "site", "image": image, "partitions": ["gpu"]},
        {"label": "no", "image": image, "partitions": ["cpu"]},
    ]
    site.configure(pyxis={"container_scope": scope}, precreate={"containers": entries, "strategy": "auto"})
    ways = {
        "SLURM_JOB_EXTRA": f"enroot:b={image}",
        "SLURM_JOB_PARTITION": "gpu",
        NAME: "mine:no_exec",
        IMAGE: image,
    }
    site.prolog(7, comment="run 12 enroot:a=./image.sqsh thanks", **ways)
    assert site.names() == made
    assert all((site.data() / name / "etc/release").read_text() == "one\n" for name in made)
    links = [name for name in made if (site.data() / name).is_symlink()]
    assert links == [name for name in made if scope == "global" and name != "pyxis_mine"]
    site.epilog(7)
    assert site.leftovers() == after


@pytest.fixture
def awkward_image(site):
    tree = busybox_tree(site.root / "awkward")
    (tree / "etc/shadow").touch(0o000)
    (tree / "etc/others-run").touch(0o001)
    os.chmod(tree / "etc/passwd", 0o666)
    os.chmod(tree / "bin/busybox", 0o4755)
    os.link(tree / "etc/group", tree / "etc/group-twin")
    os.mkfifo(tree / "etc/fifo")
    os.setxattr(tree / "etc/group", "user.note", b"kept")
    os.chown(tree / "etc/group", 33, 33)
    for directory, mode in (("bin", 0o555), ("mnt", 0o000), (".", 0o555)):
        os.chmod(tree / directory, mode)
    return squash(tree, site.images / "awkward.sqsh", all_root=False)


def test_the_owner_can_read_every_file_and_write_every_directory(site, awkward_image):
    site.prolog(7, comment=f"enroot:main={awkward_image}")
    made = site.data() / "pyxis_main_7"
    run("cat", made / "etc/shadow", user=ANA)
    run("touch", made / "new", made / "bin/new", made / "mnt/new", user=ANA)
    assert run("find", made, "!", "-uid", ANA.uid).stdout == ""


@pytest.mark.pyxis
@pytest.mark.parametrize("strategy", ["extract", "overlay"])
@pytest.mark.parametrize("which", ["image", "awkward_image"])
def test_the_result_equals_what_enroot_create_makes(site, request, strategy, which):
    image = request.getfixturevalue(which)
    site.configure(precreate={"strategy": strategy})
    site.prolog(7, comment=f"enroot:main={image}")
    site.enroot("create", "--name", "theirs", image)
    assert snapshot(site.data() / "pyxis_main_7", times=False) == snapshot(
        site.data() / "theirs", times=False
    )


def test_nothing_bears_the_name_until_it_is_whole(site, image):
    prolog = site.trace("prolog", 7, comment=f"enroot:main={image}").run_to("renameat2")
    assert [name for name in site.names() if not name.startswith(".")] == []
    prolog.finish()
    assert site.names() == ["pyxis_main_7"]


def test_the_rename_never_replaces(site, image):
    prolog = site.trace("prolog", 7, **{NAME: "mine", IMAGE: image}).run_to("renameat2")
    run("mkdir", site.data() / "pyxis_mine", user=ANA)
    prolog.finish()
    assert (site.names(), os.listdir(site.data() / "pyxis_mine")) == (["pyxis_mine"], [])


def test_two_jobs_that_ask_for_one_name_unpack_it_once(site, image):
    first = site.trace("prolog", 7, **{NAME: "mine", IMAGE: image}).run_to("Popen", "-dest")
    second = site.trace("prolog", 8, **{NAME: "mine", IMAGE: image}).run_to("take", "slot")
    first.finish()
    assert not any("-dest" in step for step in iter(second.step, None))
    second.close()
    assert [(event["job"], event["action"]) for event in site.events()] == [(7, "made"), (8, "found")]
    assert site.names() == ["pyxis_mine"]


def test_unpacking_runs_as_the_user_on_few_cpus(site, image):
    site.configure(precreate={"cpus": 3})
    prolog = site.trace("prolog", 7, comment=f"enroot:main={image}")
    step = next(step for step in iter(prolog.step, None) if "-dest" in step)
    last = psutil.Process(prolog.process.pid).children(recursive=True)[-1]
    child = run("ps", "-o", "ruid,euid,suid,rgid,supgid", "--no-headers", "--pid", last.pid).stdout
    prolog.finish()
    assert "'-processors', '3'" in step
    assert child.split() == ["1500", "1500", "1500", "600", "600,700"]


@pytest.mark.parametrize("strategy", ["extract", "overlay"])
def test_an_image_that_only_a_supplementary_group_can_read(site, image, strategy):
    # Root's privileges do not reach a file whose owner is not mapped, just as under root squashing.
    os.chown(image, 5, 0)
    image.chmod(0o040)
    run("mount", "--bind", site.images, site.images)
    idmap.mount(str(site.images), str(site.images), Account(uid=0, gid=0), Account(uid=9, gid=700))
    with pytest.raises(PermissionError):
        image.read_bytes()
    site.configure(precreate={"strategy": strategy})
    for job, user in ((7, ANA), (8, BEN)):
        site.prolog(job, user, f"enroot:main={image}")
    assert (site.names(ANA), site.names(BEN)) == (["pyxis_main_7"], [])
    assert "permission denied for uid 1501" in site.reasons("refused", BEN)


@pytest.mark.parametrize("strategy", ["extract", "overlay"])
def test_a_second_prolog_changes_nothing(site, image, strategy):
    site.configure(precreate={"strategy": strategy})
    site.prolog(7, comment=f"enroot:main={image}")
    run("touch", site.data() / "pyxis_main_7/work", user=ANA)
    site.container("pyxis_7.4294967291")
    site.prolog(7, comment=f"enroot:main={image}")
    assert (site.data() / "pyxis_main_7/work").exists()
    assert (site.names(), len(site.records())) == (["pyxis_7.4294967291", "pyxis_main_7"], 1)
    site.epilog(7)
    assert site.leftovers() == []


@pytest.mark.parametrize("strategy", ["extract", "overlay"])
@pytest.mark.parametrize("rebooted", [False, True])
def test_a_requeued_job_starts_afresh(site, image, strategy, rebooted):
    site.configure(precreate={"strategy": strategy})
    site.prolog(7, comment=f"enroot:main={image}")
    run("touch", site.data() / "pyxis_main_7/stale", user=ANA)
    for name in ("pyxis_7.4294967291", "pyxis_7.0", "pyxis_llm_7", "pyxis_mine"):
        site.container(name)
    if rebooted:
        site.reboot()
    site.prolog(7, comment=f"enroot:main={image}", SLURM_JOB_RESTART_COUNT=1)
    assert site.names() == ["pyxis_main_7", "pyxis_mine"]
    assert "stale" not in os.listdir(site.data() / "pyxis_main_7")
    site.epilog(7, SLURM_JOB_RESTART_COUNT=2)
    assert site.leftovers() == ["pyxis_mine"]


@pytest.mark.parametrize(("restarts", "stays"), [(0, ["pyxis_7.0"]), (1, [])])
def test_leftovers_from_before_the_hooks_are_cleared(site, restarts, stays):
    site.container("pyxis_7.4294967291")
    site.container("pyxis_7.0")
    site.prolog(7, SLURM_JOB_RESTART_COUNT=restarts)
    assert site.names() == stays


def test_a_container_from_before_the_job_is_neither_replaced_nor_claimed(site, image):
    theirs = site.container("pyxis_main_7")
    site.prolog(7, comment=f"enroot:main={image}")
    site.epilog(7)
    assert (theirs / "etc/payload").exists()
    assert "was there before the job" in site.reasons("refused")


@pytest.mark.parametrize(("strategy", "step"), [("extract", "renameat2"), ("overlay", "os.symlink")])
def test_a_prolog_that_the_epilog_overtakes_leaves_nothing(site, image, strategy, step):
    site.configure(precreate={"strategy": strategy})
    prolog = site.trace("prolog", 7, comment=f"enroot:main={image}").run_to(step, "pyxis_main_7")
    site.epilog(7)
    prolog.finish()
    assert site.leftovers() == []


def test_the_disabled_file_leaves_only_directories_and_records(site, image):
    site.disable()
    site.prolog(7, comment=f"enroot:main={image}")
    assert (site.names(), len(site.records())) == ([], 1)
    assert "disabled" in site.reasons("refused")


def test_an_image_that_an_existing_name_hides_is_logged(site, image):
    def job_naming(job, named):
        options = {f"{PYXIS_OPTION}name": "dev", f"{PYXIS_OPTION}image": named}
        site.call("prolog", job, **options)
        site.call("epilog", job)
        event = site.events()[-1]
        return event["image"], event["reason"].partition("Pyxis ignores ")[2].partition(";")[0]

    (link := site.images / "latest.sqsh").symlink_to(image)
    job_naming(1, image)
    assert job_naming(2, "./latest.sqsh") == (str(image), "")
    assert job_naming(3, "ubuntu:24.04") == (str(image), "ubuntu:24.04")
    # As when the log has rotated.
    log = site.state / f"users/{ANA.uid}/events.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[-1])
    assert job_naming(4, "/absent/new.sqsh") == (str(image), "/absent/new.sqsh")
    image.touch()
    assert job_naming(5, link) == (str(image), f"that {link} has changed since")
