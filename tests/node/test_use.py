"""What counts as using a container, and who bears it when that cannot be found out."""

import os
import subprocess
import sys

import pytest

from enroot_lifecycle.cleanup import planner as survey
from enroot_lifecycle.linux import processes
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from harness.site import run
from lab import linux
from lab.users import ANA, BEN, CY, ROOT

HOLDER = """
import ctypes, mmap, os, resource, sys
path, kept, libc = sys.argv[1], [], ctypes.CDLL(None)
resource.setrlimit(resource.RLIMIT_NOFILE, (16_000, 16_000))

def map_only(times=1):
    fd = os.open(path, os.O_RDONLY)
    for _ in range(times):
        assert libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0)) != -1
    os.close(fd)

def open_many(count):
    kept.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(count))

def unshare():
    assert libc.unshare(0x20000) == libc.mount(None, b"/", None, 0x44000, None) == 0

def bind(source, point):
    assert libc.mount(os.fsencode(source), os.fsencode(point), None, 0x1000, None) == 0

exec(sys.argv[2])
os.setresuid(*map(int, sys.argv[3:]))
print("ready", flush=True)
sys.stdin.read()
"""
MAPPINGS = {
    "here": "map_only()",
    "in a namespace": "unshare(); map_only()",
    "before a chroot": "map_only(); unshare(); os.chroot('/proc')",
}
EXCESSES = {
    "files": "open_many(6000)",
    "maps": "map_only(20_000)",
    "mounts": "unshare(); [bind(path, path) for _ in range(2000)]",
}


def hold(site, user, code, path=os.devnull, effective=None):
    """The user's process, which has run the code with root's rights."""
    uids = user.uid, (effective or user).uid, user.uid
    process = site.spawn(sys.executable, "-c", HOLDER, path, code, *uids)
    assert process.stdout.readline() == "ready\n"
    return process


def reason(usage, path, user=ANA):
    return usage.reason(MountTable().locate(str(path)), user.uid, path=str(path))


@pytest.fixture
def containers(site):
    """One for each user, in a directory that is theirs alone."""
    made = {user: site.container("pyxis_old", user, idle_days=30) for user in (ANA, BEN, CY)}
    for container in made.values():
        container.parent.chmod(0o700)
    return made


@pytest.fixture
def small_allowance(monkeypatch):
    monkeypatch.setattr(processes, "WORK_OF_A_STRANGER", 5000, raising=False)


@pytest.mark.parametrize("how", MAPPINGS)
@pytest.mark.parametrize("strategy", ["overlay", "extract"])
def test_a_mapped_file_keeps_its_container(site, image, strategy, how):
    site.configure(precreate={"strategy": strategy})
    site.prolog(7, comment=f"enroot:main={image}")
    process = hold(site, ANA, MAPPINGS[how], site.data() / "pyxis_main_7/etc/release")
    site.epilog(7)
    assert site.names() == ["pyxis_main_7"]
    assert f"process {process.pid} uses it" in site.reasons("kept")
    site.release(process)
    site.sweep()
    assert site.leftovers() == []


@pytest.mark.parametrize("name", ["pyxis_a b", "pyxis_a\nb", "pyxis_a\\012b", "pyxis_\udcff"])
def test_a_dry_run_and_a_sweep_agree_on_a_mapped_file(site, name):
    mapped, idle = (site.container(each, idle_days=30) for each in (name, name + "2"))
    hold(site, ANA, "map_only()", mapped / "etc/payload")
    for dry_run in (True, False):
        removed = site.call_sweep(lambda _: {}, dry_run).removed
        assert [decision.item.path for decision in removed] == [str(idle)]


def test_maps_are_read_only_when_something_would_go(site, monkeypatch):
    looks = []

    def counted(*arguments, mapped=True, **more):
        looks.append(mapped)
        return processes.Usage(*arguments, mapped=mapped, **more)

    monkeypatch.setattr(survey, "Usage", counted)
    site.container("pyxis_new", idle_days=1)
    site.call_sweep(lambda _: {}, dry_run=True)
    assert looks == [False]
    site.container("pyxis_old", idle_days=30)
    site.call_sweep(lambda _: {}, dry_run=True)
    assert looks == [False, False, True]


def test_a_stranger_with_many_open_files_is_read_to_the_end(site, containers, monkeypatch):
    monkeypatch.setattr(processes, "SECONDS_OF_A_STRANGER", 600)
    for _ in range(8):
        hold(site, BEN, "open_many(15_000)")
    last = hold(site, BEN, "open_many(15_000); kept.append(open(path))", containers[ANA] / "etc/payload")
    site.call_sweep(lambda _: {})
    assert [user for user, container in containers.items() if container.exists()] == [ANA]
    assert f"process {last.pid} uses it" in site.reasons("kept")


@pytest.mark.parametrize("excess", EXCESSES)
def test_a_user_with_too_much_fails_alone(site, containers, small_allowance, excess):
    (file := site.root / "file").touch()
    hold(site, BEN, EXCESSES[excess], file)
    site.call_sweep(lambda _: {})
    assert [user for user, container in containers.items() if container.exists()] == [BEN]
    assert "too many open files, maps or mounts" in site.reasons("kept", BEN)


def test_many_namespaces_share_one_allowance(site, containers, small_allowance):
    (file := site.root / "file").touch()
    for _ in range(12):
        hold(site, BEN, "unshare(); [bind(path, path) for _ in range(200)]", file)
    site.call_sweep(lambda _: {})
    assert [user for user, container in containers.items() if container.exists()] == [BEN]


def test_a_set_uid_program_spends_its_callers_allowance(site, containers, small_allowance):
    hold(site, BEN, EXCESSES["files"], effective=ROOT)
    site.call_sweep(lambda _: {})
    assert [user for user, container in containers.items() if container.exists()] == [BEN]


def test_a_user_whose_proc_files_block_fails_alone(site, containers, monkeypatch):
    monkeypatch.setattr(processes, "SECONDS_OF_A_STRANGER", 2, raising=False)
    table = f"/proc/{hold(site, BEN, 'unshare()').pid}/mountinfo"
    later = hold(site, CY, "kept.append(open(path))", containers[CY] / "etc/payload")
    os.mkfifo(site.root / "fifo")
    run("mount", "--no-canonicalize", "--bind", site.root / "fifo", table)
    try:
        usage = processes.Usage(Deadline(20), ANA.uid)
    finally:
        linux.detach(table)
    assert reason(usage, containers[ANA]) == ""
    assert "could not be read in time" in reason(usage, containers[BEN], BEN)
    assert reason(usage, containers[CY], CY) == f"process {later.pid} uses it"


def test_a_skipped_stranger_stays_in_doubt(site, containers):
    for user in (ANA, BEN):
        hold(site, user, "")
    usage = processes.Usage(Deadline(60), ANA.uid, skip=[ANA.uid, BEN.uid])
    assert [user for user in containers if reason(usage, containers[user], user)] == [BEN]


def test_doubt_about_root_holds_for_everybody(site, containers):
    deep = "d" * 200
    site.hold(f"cd {site.root}; for n in {{1..30}}; do mkdir {deep}; cd {deep}; done; exec bash")
    site.call_sweep(lambda _: {})
    assert all(container.exists() for container in containers.values())
    assert "cannot tell what process" in site.reasons("kept")


def test_a_hidden_process_of_roots_keeps_only_what_it_mounts_and_roots_own(site, containers):
    roots = site.container("pyxis_roots", ROOT, idle_days=30)
    roots.parent.chmod(0o700)
    site.set_squeue("exit 0")
    # Without this right, root cannot look at a process that has it, nor at any user's.
    blind = "setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"
    sweep = sys.executable, "-m", "enroot_lifecycle", "sweep", "--node", "n1", "--cluster", site.cluster
    # Outside the sweep's namespace, a process of Ana's, like any that earlier tests left, is no doubt.
    hold(site, ANA, "")
    with linux.children_in_pid_namespace(None):
        hold(site, ROOT, "unshare(); bind(path, '/mnt')", containers[BEN])
        users = hold(site, CY, "")
        try:
            run("unshare", "--mount-proc", *blind, *sweep)
        finally:
            # The namespace's first process cannot end before the others are reaped.
            site.release(users)
    assert [user for user in containers if containers[user].exists()] == [BEN, CY]
    assert roots.exists()
    assert "the kernel hides it from root" in site.reasons("kept", ROOT)


@pytest.mark.parametrize("mode", [0o1777, 0o750, 0o701])
def test_doubt_about_a_stranger_holds_for_what_strangers_can_reach(site, containers, small_allowance, mode):
    site.data().chmod(mode)
    site.container("pyxis_closed", idle_days=30).chmod(0o700)
    hold(site, BEN, EXCESSES["files"])
    site.call_sweep(lambda _: {})
    assert (site.names(), site.names(CY)) == (["pyxis_old"], [])
    assert "other users can reach it" in site.reasons("kept")


@pytest.mark.parametrize("opened", [False, True])
def test_an_overlay_is_out_of_reach_unless_its_owner_opens_it(site, image, small_allowance, opened):
    site.prolog(7, comment=f"enroot:main={image}")
    [overlay] = site.overlays()
    if opened:
        run("chmod", "755", overlay, user=ANA)
    hold(site, BEN, EXCESSES["files"])
    site.call("epilog", 7)
    assert site.overlays() == [overlay] * opened


def test_a_mount_table_of_very_deep_points_fits_in_little_memory():
    script = """
import resource
from enroot_lifecycle.linux.mounts import MountTable
rows = [f"{n} 1 0:{n} / /{n}{'/d' * 2000} rw - tmpfs none rw" for n in range(2, 2000)]
resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20))
print(len(MountTable(text="\\n".join(rows).encode()).visible))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1998\n"


def test_a_mount_hides_what_is_below_it_and_not_its_namesakes():
    points = ["/a/b", "/a-b", "/a", "/ab", "/a\\040b"]
    rows = [f"{n} 1 0:{n} / {point} rw shared:1 - tmpfs none rw" for n, point in enumerate(points, start=2)]
    table = MountTable(text="\n".join(["1 0 8:1 / / rw - ext4 disk rw", *rows]).encode())
    assert sorted(table.visible) == ["/", "/a", "/a b", "/a-b", "/ab"]
    assert (table.locate("/a/b/c"), table.locate("/b")) == (("0:4", "/b/c"), ("8:1", "/b"))
