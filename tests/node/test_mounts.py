"""Our mounts are in nobody's way, and nobody waits for their end."""

import os
import re
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from enroot_lifecycle.linux import children, projects
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.store import idmap
from harness.service import Service
from harness.site import run, snapshot
from lab.images import squash
from lab.users import ANA, BEN

JOB = 77


@pytest.fixture
def enroot_files():
    """Adds a file to enroot's settings, for the length of the test."""
    added = []

    def add(name, text):
        added.append(path := Path("/etc/enroot", name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())

    yield add
    for path in added:
        path.unlink(missing_ok=True)


@contextmanager
def serving(site, product):
    site.configure(cleanup={"named": "keep"})
    with closing(Service(site, product)) as service:
        site.call("prolog", JOB)
        service.start()
        yield service


def can_bind(directory):
    """As enroot does it, for another user."""
    return not run("unshare", "-Urm", "mount", "--bind", directory, "/mnt", user=BEN, check=False).returncode


@pytest.mark.parametrize(
    ("file", "line", "hinders"),
    [
        ("mounts.d/site.fstab", "{disk} /scratch none x-create=dir,bind,rw 0 -1", True),
        ("mounts.d/site.fstab", "\ufeff  {disk}/\t/scratch\tbind\r", True),
        ("mounts.d/site.fstab", "{disk}/data/user-${{UID}} /scratch none bind", True),
        ("mounts.d/site.fstab", "{root}/link /scratch none bind", True),
        ("mounts.d/site.fstab", "{root}/twin/data /scratch none bind", True),
        ("hooks.d/60-site.sh", 'echo "{disk} /scratch none x-create=dir,bind" >>"$ENROOT_MOUNTS"', True),
        ("hooks.d/60-site.sh", "[ -d '/mnt' ] && echo '{disk} /scratch none bind'; :", True),
        ("hooks.d/60-site.sh", r'printf "{disk}/%s /scratch none bind\n" "$PART"', True),
        ("hooks.d/60-site.sh", 'echo "{disk} /scratch none ${{OPTIONS:-ro,bind}}"', True),
        ("mounts.d/site.fstab", "{disk} bindings none rbind", False),
        ("mounts.d/site.fstab", "{disk} /scratch#1 none bind # for scratch files", True),
        ("mounts.d/site.fstab", "{disk} /scratch none rbind\t# not bind", False),
        ("mounts.d/site.fstab", "{disk} /scratch none x-create=dir,rbind", False),
        ("mounts.d/site.fstab", "{disk} /bind", False),
        ("mounts.d/site.fstab", "# {disk} /scratch none bind", False),
        ("mounts.d/site.fstab", "{disk}/other {disk} none bind", False),
        ("mounts.d/site.fstab.bak", "{disk} /scratch none bind", False),
    ],
)
def test_a_sites_binds_are_found(site, enroot_files, file, line, hinders):
    for directory in (data := site.disk / "data/user-1500", site.disk / "other", site.root / "twin"):
        directory.mkdir(parents=True)
    (site.root / "link").symlink_to(site.disk)
    run("mount", "--bind", site.disk, site.root / "twin")
    enroot_files(file, line.format(disk=site.disk, root=site.root) + "\n")
    assert bool(Binds(None, MountTable()).above(str(data))) == hinders


@pytest.mark.pyxis
@pytest.mark.parametrize("where", ["/dev/shm", "a disk that enroot binds"])
def test_no_mount_of_ours_breaks_a_bind(site, product, image, enroot_files, where):
    top = site.disk
    if where == "/dev/shm":
        site.add_shm()
        site.configure(paths={"data": f"{(top := Path(where))}/$(id -un)/enrootdata"})
        run("install", "-d", "-o", ANA.uid, top / ANA.name)
    else:
        enroot_files("mounts.d/site.fstab", f"{top} {top} none x-create=dir,bind\n")
    with serving(site, product) as service:
        for name in (f"pyxis_{JOB}.0", "pyxis_dev"):
            service.wrapper(JOB, "create", "--name", name, image)
        site.call_sweep(lambda _: {JOB: ANA.uid})
        assert (len(site.overlays()), (site.data() / f"pyxis_{JOB}.0").is_symlink()) == (1, True)
        assert (site.data() / "pyxis_dev/etc/release").exists()
        assert "without recursion" in site.cli("log").stdout
        assert can_bind(top)


def test_our_mounts_give_way_to_a_bind_that_the_site_adds_later(site, product, image, enroot_files):
    container = site.data() / "pyxis_dev"
    with serving(site, product) as service:
        service.wrapper(JOB, "create", "--name", container.name, image)
    run("sh", "-c", "echo mine >etc/work", user=ANA, cwd=container)
    before = snapshot(container, times=False)
    assert not can_bind(site.disk)
    enroot_files("mounts.d/site.fstab", f"{site.disk} /scratch none x-create=dir,bind\n")
    site.call_sweep(lambda _: {JOB: ANA.uid})
    assert (can_bind(site.disk), snapshot(container, times=False)) == (True, before)
    site.call("epilog", JOB)
    site.sweep()
    assert (container.is_symlink(), snapshot(container, times=False), site.overlays()) == (False, before, [])


def test_no_mount_of_ours_trips_node_exporter(site, product, image):
    """It passes over these types, and the usual alerts fire on what is read-only or cannot be measured."""
    before = set(Path("/proc/self/mounts").read_text().splitlines())
    with serving(site, product) as service:
        for name in (f"pyxis_{JOB}.0", "pyxis_dev"):
            service.wrapper(JOB, "create", "--name", name, image)
        ours = [line.split() for line in set(Path("/proc/self/mounts").read_text().splitlines()) - before]
    [(_, point, _, options, *_)] = [
        row for row in ours if row[2] not in ("overlay", "squashfs") and "/etc/" not in row[1]
    ]
    assert options.startswith("rw,") and run("stat", "-f", point, user=BEN).stdout


CLEANERS = {
    "find": "find {top} ! -type d -delete",
    "systemd-tmpfiles": "echo 'e {top} - - - 0' | systemd-tmpfiles --clean -",
}


@pytest.mark.needs("systemd-tmpfiles")
@pytest.mark.parametrize("cleaner", CLEANERS)
@pytest.mark.parametrize("use", ["in use", "idle"])
def test_a_cleaner_finds_nothing_in_the_store(site, image, cleaner, use):
    site.prolog(1, comment=f"enroot:main={image}")
    if use == "idle":
        site.epilog(1)
    before = snapshot(site.store_path() / "v2")
    run("sh", "-c", CLEANERS[cleaner].format(top=site.store_place()), check=False)
    assert snapshot(site.store_path() / "v2") == before


@pytest.mark.parametrize("cover", ["there can be none", "it was off for a while"])
def test_an_entry_that_lay_open_is_checked_in_full(site, enroot_files, cover):
    if cover == "there can be none":
        enroot_files("mounts.d/site.fstab", f"{site.disk} /scratch none bind\n")
    for number in range(3000):
        (site.root / f"tree/{number // 50}/directory-{number}").mkdir(parents=True)
    (site.root / (file := "tree/59/directory-2999/file")).touch()
    image = squash(site.root / "tree", site.images / "large")
    site.cli("warm", image)
    run("umount", site.store_place() / "v2", check=False)
    [lost] = site.store_place().glob(f"v2/images/*/private/{file.replace('/', '/.container/', 1)}")
    lost.unlink()
    site.call("prolog", 1, comment=f"enroot:main={image}")
    assert (site.data() / "pyxis_main_1/59/directory-2999/file").exists()


def test_the_mounts_of_a_store_that_was_wiped_go_with_a_sweep(site, image, enroot_files):
    enroot_files("mounts.d/site.fstab", f"{site.disk} /scratch none bind\n")
    site.prolog(9001, comment=f"enroot:main={image}")
    run("rm", "-rf", site.disk / "data")
    site.call_sweep(lambda _: {})
    assert site.leftovers() == []


def test_an_overlays_end_which_syncs_the_disk_is_left_to_another_process(site, image, monkeypatch):
    site.prolog(1, comment=f"enroot:main={image}")
    device, (stop, go_on), detach = os.stat(*site.overlays()).st_dev, os.pipe(), children.detach

    def stopped_before(work, keep):
        detach(lambda: os.read(stop, 1) and work(), [stop, *keep])

    def devices_held_by(process):
        return {os.stat(fd).st_dev for fd in Path(f"/proc/{process.pid}/fd").iterdir() if fd.exists()}

    monkeypatch.setattr(children, "detach", stopped_before)
    site.call("epilog", 1)
    site.prolog(2)
    holders = [process for process in psutil.Process().children() if device in devices_held_by(process)]
    assert (len(holders), site.overlays(), site.store(kind="overlay."), site.events("failed")) == (
        1,
        [],
        [],
        [],
    )
    assert device not in devices_held_by(psutil.Process())
    os.write(go_on, b".")
    assert holders[0].wait(60) == 0 and not site.is_syncing()


def test_anothers_write_back_error_fails_no_container(site, image):
    """The disk's own file lies on a file system that runs full for a moment."""
    below = site.add_ram("below", "size=64M")
    (disk := site.root / "failing").mkdir()
    run(
        "mkfs.ext4",
        "-q",
        "-O",
        "^has_journal",
        "-e",
        "continue",
        "-Elazy_itable_init=0,nodiscard",
        below / "disk",
        "128M",
    )
    run("mount", "-o", "loop", below / "disk", disk)
    site.configure(paths={"data": f"{disk}/$UID"})
    site.prolog(1, comment=f"enroot:main={image}")
    run("sync", "-f", disk)
    site.fill(below)
    failed = run("dd", "if=/dev/urandom", f"of={disk}/other", "bs=1M", "count=8", "conv=fsync", check=False)
    assert failed.returncode
    (below / "ballast").unlink()
    site.prolog(2, comment=f"enroot:main={image}")
    assert len(site.overlays()) == 2
    for job in (1, 2):
        run("sh", "-ec", "echo x >new; sync new", cwd=site.data() / f"pyxis_main_{job}", user=ANA)


@pytest.mark.needs("mkfs.xfs")
def test_an_overlays_writes_belong_to_the_project_of_the_data_directory(site, image):
    (disk := site.root / "xfs").mkdir()
    run("mkfs.xfs", "-q", "-dfile,size=300m", f"-dname={disk}.img")
    run("mount", "-o", "loop", f"{disk}.img", disk)
    site.configure(paths={"data": f"{disk}/$UID"})
    site.prolog(1)
    projects.assign(str(site.data()), 42)
    site.prolog(2, comment=f"enroot:main={image}")
    run("sh", "-ec", "echo x >new; echo x >>etc/release", cwd=site.data() / "pyxis_main_2", user=ANA)
    [overlay] = site.store(kind="overlay.")
    written = [next(overlay.rglob(name)) for name in ("new", "release")]
    assert re.findall(r"(?m)^ *(\d+) ", run("lsattr", "-p", *written).stdout) == ["42", "42"]

    site.configure(paths={"store": site.disk / "store"})
    site.prolog(3, comment=f"enroot:main={image}")
    assert not (site.data() / "pyxis_main_3").is_symlink() and "has a project quota" in site.reasons("made")


def test_a_user_with_a_file_system_of_their_own_keeps_to_its_limit(site, image):
    site.prolog(1)
    run("mount", "-t", "tmpfs", "-o", f"size=32M,mode=700,uid={ANA.uid}", "tmpfs", site.data())
    site.prolog(2, comment=f"enroot:main={image}")
    assert (site.data() / "pyxis_main_2/etc").stat().st_dev == site.data().stat().st_dev


def test_the_builders_id_is_in_none_of_systemds_ranges():
    ranges = [range(65536), range(524288, 1879048192), range(2147352576, 2147418112), range(2**31, 2**32)]
    assert not any(idmap.BUILDER.uid in each or idmap.BUILDER.gid in each for each in ranges)


@pytest.mark.parametrize("step", [("os.mkdir", "/v2'"), ("os.mkdir", "/v2/images'"), ("take", "cover")])
def test_a_job_gets_its_overlay_if_another_covers_the_store_under_it(site, image, step):
    first = site.trace("prolog", 7, comment=f"enroot:main={image}").run_to(*step)
    site.prolog(8, comment=f"enroot:main={image}")
    first.finish()
    assert [(event["job"], event["strategy"]) for event in site.events("made")] == [
        (8, "store"),
        (7, "store"),
    ]


def test_a_named_container_is_removed_though_the_wrappers_python_is_killed(site, product, image):
    with serving(site, product) as service:
        service.wrapper(JOB, "create", "--name", "pyxis_dev", image)
        (python := site.root / "python").write_text(
            f"#!/bin/sh\nfor n in 1 2 3; do ! mkdir {site.data()}/.killed$n || kill -KILL $$; done\n"
            f'exec {product}/python "$@"\n'
        )
        python.chmod(0o755)
        (wrapper := site.root / "enroot").write_text(
            Path(service.wrapper_path).read_text().replace(str(product / "python"), str(python))
        )
        wrapper.chmod(0o755)
        environment = {"PATH": "/usr/bin", "HOME": "/nonexistent"}
        assert run(wrapper, "remove", "-f", "pyxis_dev", user=ANA, env=environment).stderr == ""
        assert sorted(os.listdir(site.data())) == [".killed1", ".killed2", ".killed3"]
