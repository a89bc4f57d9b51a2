"""Lazy images, and what they share with trusted ones: a container with nothing unpacked."""

import json
import os
import shutil
import signal
import stat
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from enroot_lifecycle.config import file
from enroot_lifecycle.doctor import node
from enroot_lifecycle.doctor.facts import Facts
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import modes
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.store import slots
from enroot_lifecycle.store.idmap import BUILDER
from enroot_lifecycle.store.layout import MOUNTS
from harness import squashfuse
from harness.service import Service, until
from harness.site import PATH, run
from lab import linux
from lab.images import squash
from lab.users import ANA, BEN

RELEASE, CHECKOUT = "4e156c7", Path(__file__).resolve().parents[2]
# Work at idle priority gets next to no time while other tests keep the cores busy.
IDLE_SECONDS = 900
BOTH_WAYS = ["trusted", pytest.param("lazy", marks=pytest.mark.lazy)]


@pytest.fixture
def programs(site):
    """A directory that comes first wherever we look for a program."""
    run("mount", "--bind", site.add_ram("programs"), "/usr/local/sbin")
    yield site.root / "programs"
    linux.detach("/usr/local/sbin")


@pytest.fixture
def way(request, site, programs):
    if (name := getattr(request, "param", "lazy")) == "lazy":
        (programs / "squashfuse_ll").symlink_to(squashfuse.copy_to(site.root / "squashfuse"))
    site.configure(precreate={"first_use": "lazy"} if name == "lazy" else {"trusted_owners": ["*"]})
    yield name
    for reader in readers():
        with suppress(psutil.NoSuchProcess):
            reader.kill()


@pytest.fixture
def tree(site, rootfs):
    return shutil.copytree(rootfs, site.root / "tree", symlinks=True)


def readers():
    named = (each for each in psutil.process_iter(["name"]) if each.info["name"] == "squashfuse_ll")
    return list(filter(is_ours, named))


def is_ours(process):
    """A zombie has no arguments."""
    with suppress(psutil.NoSuchProcess):
        words = process.cmdline()
        return f"-ouid={ANA.uid},gid={ANA.gid}" in words and words[-1].startswith("/dev/fd")
    return False


def strategies(site, user=ANA):
    return [event["strategy"] for event in site.events("made", user) if event.get("strategy")]


def lock(site, name):
    return State(str(site.state)).lock(name, Deadline(60))


def as_enroot_starts(container, script):
    return run("flock", "-w30", ".lock", "sh", "-ec", script, user=ANA, cwd=container).stdout


def modes_in(container):
    return sorted(run("find", ".", "-printf", r"%p %y %m %U\0", user=ANA, cwd=container).stdout.split("\0"))


@pytest.mark.pyxis
@pytest.mark.parametrize("way", BOTH_WAYS, indirect=True)
def test_the_modes_are_those_that_enroot_gives(site, way, tree):
    for kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFIFO, stat.S_IFSOCK):
        for mode in (0, 0o011, 0o020, 0o411, 0o555, 0o664, 0o777, 0o1666, 0o2775, 0o4010, 0o4755):
            if kind == stat.S_IFDIR:
                (path := tree / f"var/{kind} {mode:o}").mkdir()
                os.mknod(path / "inner", 0o4000)
            else:
                os.mknod(path := tree / f"var/{kind} {mode:o}", kind)
            path.chmod(mode)
    (deep := tree.joinpath(*"d" * 17)).mkdir(parents=True)
    for directory in (deep, *list(deep.parents)[:3]):
        directory.chmod(0o555)
    for odd in ("two\nlines", "line\n", "a -> b", "\udcff", "x\n-rw-r--r-- 0 1 2020-01-01 00:00 y"):
        (tree / odd).mkdir(0o500)
        os.mknod(tree / odd / odd, 0o4000)
    (tree / "etc/release").chmod(0o666)
    tree.chmod(0o2575)
    image = squash(tree, site.images / "x.sqsh")
    for job in (1, 2):
        with lock(site, slots.idle_slot(ANA.uid)):
            site.prolog(job, comment=f"enroot:main={image}")
    site.enroot("create", "--name", "stock", image)
    assert strategies(site) == [way] * 2
    for job in (1, 2):
        assert modes_in(site.data() / f"pyxis_main_{job}") == modes_in(site.data() / "stock")


@pytest.mark.parametrize("way", BOTH_WAYS, indirect=True)
def test_a_newline_and_a_link_change_no_mode_outside(site, way, tree, canary):
    for name, target in (("out", canary / "pyxis_7.0/locked"), ("in", canary)):
        (tree / name).symlink_to(target)
        (tree / f"{name}\nside").mkdir(0o000)
    (tree / "forged").symlink_to("x\nd--------- 0/0 3 2020-01-01 00:00 squashfs-root/in/file")
    site.prolog(1, comment=f"enroot:main={squash(tree, site.images / 'x.sqsh')}")
    assert strategies(site) == [way]
    assert stat.S_IMODE((site.data() / "pyxis_main_1/out\nside").stat().st_mode) == 0o700


def test_a_survey_that_no_longer_fits_the_image_changes_nothing_outside(tmp_path, monkeypatch):
    (top := tmp_path / "top").mkdir()
    (outside := tmp_path / "outside").touch(0o000)
    (top / "file").symlink_to(outside)
    (top / "directory").symlink_to(tmp_path)
    monkeypatch.chdir(top)
    modes.apply(modes.Fixes(wrong={"": ["file"]}))
    for wrong in ({"/directory": ["outside"]}, {"/..": ["outside"]}, {"": ["../outside"]}):
        with pytest.raises((OSError, Failure)):
            modes.apply(modes.Fixes(wrong=wrong))
    assert stat.S_IMODE(outside.stat().st_mode) == 0


@pytest.mark.parametrize("way", BOTH_WAYS, indirect=True)
@pytest.mark.parametrize(("place", "device"), [("null", (1, 3)), ("etc/whiteout", (0, 0))])
def test_an_image_with_a_device_node_is_refused_as_enroot_refuses_it(site, way, tree, place, device):
    os.mknod(tree / place, stat.S_IFCHR, os.makedev(*device))
    site.prolog(1, comment=f"enroot:main={squash(tree, site.images / 'x.sqsh')}")
    assert (site.names(), run("find", site.disk, "-type", "c").stdout) == ([], "")
    assert "could not create character device" in str(site.events())


@pytest.mark.pyxis
@pytest.mark.parametrize("way", BOTH_WAYS, indirect=True)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("security.capability", bytes.fromhex("0100000200200000" + "00" * 12)),
        ("trusted.overlay.metacopy", b""),
    ],
)
def test_an_image_with_attributes_that_enroot_drops_is_saved_over_itself(site, way, tree, name, value):
    run("chown", "-hR", "33:33", tree)
    for attribute in ((name, value), ("user.kept", b"yes")):
        os.setxattr(tree / "etc/release", *attribute)
    os.chown(site.images, ANA.uid, ANA.gid)
    image = squash(tree, site.images / "x.sqsh", all_root=False)
    site.prolog(1, comment=f"enroot:main={image}")
    site.enroot("export", "--force", "--output", image, "pyxis_main_1")
    run("unsquashfs", "-d", saved := site.root / "saved", image)
    assert ((saved / "etc/release").read_text(), os.listxattr(saved / "etc/release")) == (
        "one\n",
        ["user.kept"],
    )
    assert "it has extended attributes" in site.reasons("made")


@pytest.mark.parametrize("way", ["trusted"], indirect=True)
def test_an_image_is_listed_only_once(site, way, tree, programs):
    (tree / "etc/release").chmod(0o4666)
    site.prolog(1, comment=f"enroot:main={squash(tree, site.images / 'x.sqsh')}")
    (programs / "unsquashfs").symlink_to("/bin/false")
    site.prolog(2, comment=f"enroot:main={site.images}/x.sqsh")
    assert stat.S_IMODE((site.data() / "pyxis_main_2/etc/release").stat().st_mode) == 0o644


@pytest.mark.parametrize("way", ["trusted"], indirect=True)
def test_a_trusted_image_with_many_modes_to_correct_moves_to_the_store(site, way, tree, monkeypatch):
    monkeypatch.setattr("enroot_lifecycle.store.backends.trusted.MANY_MODES", 2)
    run("chmod", "-R", "a+w", tree / "etc")
    image = squash(tree, site.images / "x.sqsh")
    for job in (1, 2):
        site.call("prolog", job, comment=f"enroot:main={image}")
    until(lambda: "in the background" in site.reasons("made"), "the unpacking", IDLE_SECONDS)
    site.call("prolog", 3, comment=f"enroot:main={image}")
    assert strategies(site) == ["trusted", "trusted", "store"]
    assert modes_in(site.data() / "pyxis_main_1") == modes_in(site.data() / "pyxis_main_3")


@pytest.mark.parametrize("way", BOTH_WAYS, indirect=True)
def test_no_mount_of_the_image_stays_in_the_nodes_table(site, way, image):
    with lock(site, slots.idle_slot(ANA.uid)):
        for job in (1, 2):
            site.prolog(job, comment=f"enroot:main={image}")
    assert strategies(site) == [way] * 2
    ours = [mount for mount in MountTable().mounts if "/overlay." in mount.point]
    assert [(mount.kind, mount.point.startswith(MOUNTS)) for mount in ours] == [("overlay", True)] * 2


@pytest.mark.lazy
def test_a_reader_is_joined_after_its_first_container_has_gone(site, way, image):
    site.prolog(9)
    with lock(site, slots.idle_slot(ANA.uid)):
        for job in (1, 2):
            site.prolog(job, comment=f"enroot:main={image}")
        [reader] = readers()
        site.epilog(1)
        site.prolog(3, comment=f"enroot:main={image}")
        site.epilog(2)
    assert (readers(), (site.data() / "pyxis_main_3/etc/release").read_text()) == ([reader], "one\n")


@pytest.mark.lazy
def test_a_reader_goes_though_the_epilog_is_killed_before_it_ends_it(site, way, image):
    site.prolog(1, comment=f"enroot:main={image}")
    site.trace("epilog", 1).run_to("os.rmdir", "lower").kill()
    assert len(readers()) == 1
    site.epilog(1)
    until(lambda: not readers(), "the reader to end")


@pytest.mark.lazy
@pytest.mark.parametrize(("mode", "uid"), [(0o644, BUILDER.uid), (0o600, ANA.uid)])
def test_one_reader_without_privilege_serves_a_users_containers_and_goes_with_the_last(
    site, way, image, mode, uid
):
    os.chown(image, ANA.uid, ANA.gid)
    image.chmod(mode)
    site.prolog(9)
    with lock(site, slots.idle_slot(ANA.uid)):
        for job in (1, 2):
            site.prolog(job, comment=f"enroot:main={image}")
    [reader] = readers()
    assert (strategies(site), set(reader.uids()), site.store(kind="image.")) == (["lazy"] * 2, {uid}, [])
    assert run("readlink", f"/proc/{reader.pid}/fd/0", user=ANA, check=False).returncode != 0
    image.unlink()
    site.epilog(1)
    script = "echo two >>etc/release; mv bin sbin; cat etc/release"
    assert as_enroot_starts(site.data() / "pyxis_main_2", script) == "one\ntwo\n"
    site.epilog(2)
    site.epilog(9)
    until(lambda: not readers(), "the reader to end")
    assert site.leftovers() == []


@pytest.mark.lazy
def test_a_second_use_unpacks_at_idle_priority_and_later_containers_stand_on_that(site, way, image, programs):
    (spy := programs / "unsquashfs").write_text(
        f'#!/bin/sh\ncase "$*" in *-dest*) chrt -p $$ >{site.root}/seen/policy ;; esac\n'
        'exec /usr/bin/unsquashfs "$@"\n'
    )
    spy.chmod(0o755)
    run("install", "-d", "-m777", site.root / "seen")
    site.prolog(1, comment=f"enroot:main={image}")
    assert site.store(kind="image.") == []
    site.prolog(2, comment=f"enroot:main={image}")
    until(lambda: "in the background" in site.reasons("made"), "the unpacking", IDLE_SECONDS)
    site.prolog(3, BEN, f"enroot:main={image}")
    assert (strategies(site), strategies(site, BEN)) == (["lazy"] * 2, ["store"])
    assert "SCHED_IDLE" in (site.root / "seen/policy").read_text()


@pytest.mark.lazy
@pytest.mark.parametrize("mishap", [signal.SIGSTOP, signal.SIGKILL])
def test_a_stopped_or_dead_reader_hangs_no_hook_and_no_sweep(site, slurm, way, image, mishap):
    site.prolog(live := slurm.allocate(), comment=f"enroot:main={image}")
    as_enroot_starts(site.data() / f"pyxis_main_{live}", "true")
    [reader] = readers()
    reader.send_signal(mishap)
    if mishap == signal.SIGSTOP:
        until(lambda: reader.status() == psutil.STATUS_STOPPED, "the reader to stop")
    else:
        until(lambda: not readers(), "the reader to die")
    site.configure(sweep={"metrics_file": site.root / "metrics"})
    with lock(site, slots.idle_slot(ANA.uid)):
        site.prolog(9001, comment=f"enroot:main={image}")
    assert (site.data() / "pyxis_main_9001/etc/release").read_text() == "one\n"
    assert f"pyxis_main_{live}" in site.cli("status", "--json").stdout
    assert "pyxis_main_9001" in json.dumps(site.sweep()["removed"])
    site.epilog(live)
    until(lambda: not readers(), "the readers to end")
    assert site.leftovers() == []


@pytest.mark.lazy
def test_a_lazy_container_outlives_the_service_and_a_named_one_stands_on_the_store(site, way, image, product):
    with closing(Service(site, product)) as service:
        service.start()
        site.prolog(7)
        service.wrapper(7, "create", "--name", "pyxis_7.0", image)
        as_enroot_starts(site.data() / "pyxis_7.0", "true")
        service.wrapper(7, "create", "--name", "pyxis_dev", image)
        service.settle()
    assert strategies(site) == ["lazy", "store"]
    assert as_enroot_starts(site.data() / "pyxis_7.0", "cat etc/release") == "one\n"


@pytest.mark.parametrize(("program", "why"), [("/bin/false", "is too old"), (None, "is not installed")])
def test_without_a_suitable_squashfuse_the_image_is_unpacked(
    site, image, programs, monkeypatch, program, why
):
    site.configure(precreate={"first_use": "lazy"})
    if program:
        (programs / "squashfuse_ll").symlink_to(program)
    else:
        monkeypatch.setattr("enroot_lifecycle.store.fuse.PROGRAM", "squashfuse_absent")
    site.call("prolog", 1, comment=f"enroot:main={image}")
    assert strategies(site) == ["store"] and why in site.reasons("made")
    site.epilog(1)
    assert site.leftovers() == []
    if program:
        cluster = file.load(str(site.cluster))
        [finding] = node.lazy_reader(Facts(None, cluster, "", MountTable()))
        assert why in finding.message


@pytest.mark.pyxis
@pytest.mark.parametrize("way", BOTH_WAYS, indirect=True)
def test_pyxiss_epilog_can_remove_a_container_whose_image_was_overwritten(site, way, image, product):
    site.configure(pyxis={"container_scope": "job"})
    with closing(Service(site, product)) as service:
        shutil.copy(service.wrapper_path, public := site.add_ram("public"))
        run("mount", "--bind", public, "/usr/local/bin")
        try:
            service.start()
            site.prolog(7)
            service.wrapper(7, "create", "--name", "pyxis_7_dev", image)
            service.settle()
            image.write_bytes(b"")
            site.enroot("remove", "-f", "pyxis_7_dev")
        finally:
            linux.detach("/usr/local/bin")
    assert (strategies(site), site.names()) == ([way], [])


@pytest.fixture
def released_prolog(site, way):
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT, "archive", "-o", site.root / "tar"]
    parts = ["pyproject.toml", "src", "templates", "deploy"]
    if not shutil.which("git") or run(*git, RELEASE, *parts, check=False).returncode:
        pytest.skip(f"commit {RELEASE} is not here: this is a shallow clone, or no clone")
    (top := site.root / "release").mkdir()
    run("tar", "--extract", "--no-same-permissions", "--file", site.root / "tar", "--directory", top)
    render = [
        sys.executable,
        "-m",
        "enroot_lifecycle",
        "render",
        "--cluster",
        site.cluster,
        "--out",
        top / "out",
    ]
    run(*render, env={"PATH": PATH, "PYTHONPATH": str(top / "src")})
    return top / "out/etc/slurm/prolog.d/50-enroot-lifecycle"


@pytest.mark.lazy
def test_the_reader_and_mounts_of_the_last_release_go_with_their_jobs(site, image, released_prolog):
    comment = f"enroot:main={image}"
    site.state.mkdir()
    # Neither release may unpack it in the background, and each has its own name for that slot.
    with lock(site, slots.idle_slot(ANA.uid)), lock(site, f"unpacking {ANA.uid} idle"):
        for job in (1, 2):
            run(released_prolog, env=site.environment(job, comment=comment))
            as_enroot_starts(site.data() / f"pyxis_main_{job}", "true")
        [old] = readers()
        assert sum(point.endswith("/private/lower") for point in site.mounts()) == 2
        site.prolog(3, comment=comment)
        site.epilog(1)
        run("cmp", site.data() / "pyxis_main_2/bin/busybox", shutil.which("busybox"), user=ANA)
        site.epilog(2)
        until(lambda: old not in readers(), "the old reader to end")
        run("cmp", site.data() / "pyxis_main_3/bin/busybox", shutil.which("busybox"), user=ANA)
        site.epilog(3)
        until(lambda: not readers(), "the new reader to end")
        assert (strategies(site), site.leftovers()) == (["lazy"] * 3, [])
