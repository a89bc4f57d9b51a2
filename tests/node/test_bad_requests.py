"""Whatever a job asks for, the hook exits 0, says why, and leaves no partial container."""

import os
import shutil
import sys

import pytest

from harness.site import run
from lab import linux
from lab.images import squash
from lab.users import ANA, BEN

NAME = "SPANK__SLURM_SPANK_OPTION_pyxis_container_name"
IMAGE = "SPANK__SLURM_SPANK_OPTION_pyxis_container_image"


@pytest.fixture(params=["extract", "auto"])
def any_strategy(site, request):
    site.configure(precreate={"strategy": request.param})


def assert_refused(site, cause):
    assert (site.names(), site.store(), site.overlays()) == ([], [], [])
    assert cause in site.reasons("refused")


def spoil_data(image):
    content = bytearray(image.read_bytes())
    content[200:20000] = bytes(19800)
    image.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda image: image.unlink(), "no such file"),
        (lambda image: image.chmod(0o600), "permission denied for uid 1500"),
        (lambda image: os.truncate(image, 5000), "is truncated"),
        (lambda image: os.truncate(image, 0), "not a squashfs image"),
        (lambda image: image.write_text("<html>" * 100), "not a squashfs image"),
        (spoil_data, "unsquashfs failed"),
        (lambda image: (image.unlink(), os.mkfifo(image)), "not a regular file"),
        (lambda image: (image.unlink(), image.mkdir()), "not a regular file"),
        (lambda image: (image.unlink(), image.symlink_to("/dev/zero")), "not a regular file"),
    ],
)
def test_a_bad_image(site, any_strategy, rootfs, spoil, cause):
    image = squash(rootfs, site.images / "bad.sqsh")
    spoil(image)
    site.prolog(7, comment=f"enroot:main={image}")
    assert_refused(site, cause)


@pytest.mark.parametrize(
    ("comment", "cause"),
    [
        ("enroot:a/b=./image.sqsh", "not a valid label"),
        ("enroot:..=./image.sqsh", "not a valid label"),
        ("enroot:$(reboot)=./image.sqsh", "not a valid label"),
        ("enroot:main", "names no image"),
        (" ".join(f"enroot:c{n}=./image.sqsh" for n in range(9)), "9 requests"),
        ("enroot:main=./image.sqsh ".ljust(128 * 1024 - 32, "x"), "longer than 16 KiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_comment(site, image, comment, cause):
    site.prolog(7, comment=comment)
    assert_refused(site, cause)


def test_a_name_that_leaves_the_data_directory(site, image):
    site.prolog(7, **{NAME: "x/../../escape", IMAGE: image})
    assert_refused(site, "not a usable container name")


def test_one_bad_request_does_not_stop_the_next(site, image):
    site.prolog(7, comment=f"enroot:a=./missing.sqsh enroot:/=x enroot:b={image}")
    assert site.names() == ["pyxis_b_7"]


@pytest.mark.parametrize("limit", ["size=16M", "nr_inodes=100"])
def test_an_image_that_would_fill_the_disk(site, any_strategy, limit):
    (tree := site.root / "big").mkdir()
    for number in range(200):
        (tree / str(number)).write_bytes(b"x" * 100_000)
    site.configure(paths={"data": f"{site.add_ram('small', limit)}/user-$UID"})
    site.prolog(7, comment=f"enroot:main={squash(tree, site.images / 'big.sqsh')}")
    assert_refused(site, "would fill the disk")


def test_an_unpacking_stops_when_others_fill_the_disk(site, any_strategy, image):
    small = site.add_ram("small", "size=200M")
    site.configure(paths={"data": f"{small}/user-$UID"})
    prolog = site.trace("prolog", 7, comment=f"enroot:main={image}").run_to("Popen", "-dest")
    run("fallocate", "-l", "192M", small / "theirs")
    prolog.finish()
    assert_refused(site, "would fill the disk")


def test_an_image_on_a_hung_mount(site, any_strategy, hung):
    site.configure(precreate={"timeout": "4s"})
    site.prolog(7, comment=f"enroot:main={hung}/image.sqsh")
    assert_refused(site, "timed out while opening")


def test_a_hung_directory_does_not_cost_the_job_its_others(site, hung, image):
    site.configure(paths={"runtime": f"{hung}/run/user-$UID"}, precreate={"timeout": "12s"})
    site.prolog(7, comment=f"enroot:main={image}")
    assert site.names() == ["pyxis_main_7"]
    assert [event["name"] for event in site.events("failed")] == ["the runtime directory"]


def test_a_time_out_in_mid_unpacking(site, any_strategy, image):
    stalls = site.bin / "unsquashfs"
    real = shutil.copy("/usr/bin/unsquashfs", site.bin / "real")
    stalls.write_text(f'#!/bin/sh\n{real} "$@"\ncase "$*" in *-dest*) exec tail -f {real}; esac\n')
    stalls.chmod(0o755)
    run("mount", "--bind", stalls, "/usr/bin/unsquashfs")
    try:
        site.configure(precreate={"timeout": "4s"})
        site.prolog(7, comment=f"enroot:main={image}")
    finally:
        linux.detach("/usr/bin/unsquashfs")
    assert_refused(site, "timed out")
    assert run("pgrep", "-f", real, check=False).stdout == ""


@pytest.mark.parametrize(
    ("strategy", "users_step"), [("extract", ["-dest"]), ("overlay", ["os.symlink", "/root/"])]
)
def test_a_user_who_stalls_their_own_hook_stalls_nobody_else(site, image, strategy, users_step):
    site.configure(precreate={"strategy": strategy})
    stalled = site.trace("prolog", 7, comment=f"enroot:main={image}").run_to(*users_step)
    site.prolog(8, BEN, f"enroot:main={image}")
    assert site.names(BEN) == ["pyxis_main_8"]
    site.epilog(8, BEN)
    stalled.finish()
    assert (site.names(ANA), site.names(BEN)) == (["pyxis_main_7"], [])


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
@pytest.mark.parametrize(("python", "status"), [("/no/such/python", 127), ("/bin/false", 1)])
def test_a_broken_interpreter_drains_nothing(site, syslog, hook, python, status):
    site.configure(hooks={"python": python})
    site.wait(site.start(hook, 7))
    assert f"job 7: failed the {hook}: {python} ended with status {status}" in syslog.lines()[0]


def test_another_interpreter_finds_its_own_package(site, product):
    site.configure(hooks={"python": product / "python"})
    site.prolog(7)
    assert len(site.records()) == 1


def test_no_job_in_the_environment(site, syslog):
    site.wait(site.spawn(site.hook_path("prolog"), env={}))
    assert "SLURM_JOB_ID is not set" in syslog.lines()[0]


def test_the_directories_are_made_even_without_a_state_directory(site, syslog):
    site.state.mkdir()
    site.state.chmod(0o777)
    site.prolog(7)
    assert site.names() == []
    assert "someone other than root can change" in syslog.lines()[0]


def imported_by(site, hooks, environment):
    """The modules of the standard library that they load."""
    script = (
        "import os, sys; sys.path.append(sys.argv[1]); before = set(sys.modules)\n"
        "from enroot_lifecycle.hooks.main import main\n"
        "for hook in sys.argv[3:]: main(hook, sys.argv[2])\n"
        # The prolog's child loads these.
        "if os.environ.get('SLURM_JOB_COMMENT'):\n"
        "    from enroot_lifecycle.store.backends import lazy, store, trusted\n"
        "print(*(n for n in set(sys.modules) - before if not n.startswith('enroot_lifecycle')))"
    )
    packages = os.path.dirname(sys.modules["enroot_lifecycle"].__path__[0])
    python = [sys.executable, "-I", "-S", "-c", script, packages, site.settings.to_json()]
    return set(run(*python, *hooks, env=environment).stdout.split())


def test_a_warm_prolog_loads_nothing_that_only_an_unpacking_needs(site, image):
    request = f"enroot:main={image}"
    site.prolog(6, comment=request)
    loaded = imported_by(site, ["prolog"], site.environment(7, comment=request))
    assert [event["strategy"] for event in site.events("made")] == ["store", "store"]
    assert "ctypes" in loaded and not loaded & {"json", "re", "shutil", "subprocess", "typing"}


def test_a_job_with_no_container_imports_little_and_runs_nothing(site):
    site.prolog(6)
    site.epilog(6)
    run("mkdir", site.data() / "pyxis_dev_2", user=ANA)
    assert imported_by(site, ["prolog", "epilog"], site.environment(7)) <= {
        "__future__",
        "_json",
        "_struct",
        "errno",
        "fcntl",
        "pwd",
        "select",
        "struct",
    }
    (site.data() / "pyxis_dev_2").rmdir()
    assert (site.squeue_calls(), site.events(), site.leftovers()) == (0, [], [])


@pytest.mark.parametrize(
    ("opted_in", "read_only", "status"), [(True, True, 1), (True, False, 0), (False, True, 0)]
)
def test_only_a_site_that_asks_for_it_drains_a_node_with_a_failed_disk(site, opted_in, read_only, status):
    site.configure(hooks={"drain_on_node_fault": opted_in})
    run("mount", "-o", "remount,ro" if read_only else "remount,rw", site.disk)
    assert site.start("prolog", 7, comment="enroot:main=./missing.sqsh").wait() == status
