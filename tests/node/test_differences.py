"""What a program can notice of an overlay, held against the manual's list of it."""

import ctypes
import errno
import mmap
import os
import re
import shutil
import signal
import stat
from contextlib import suppress
from pathlib import Path

import pytest

from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from harness import squashfuse
from harness.site import run
from lab import linux
from lab.images import squash
from lab.users import ANA

MANUAL = Path(__file__).resolve().parents[2] / "docs/jobs.md"
LARGE = 32 << 20
DEEP = "/".join(["d" * 60] * 5)
LIBC = ctypes.CDLL(None, use_errno=True)


def count_links():
    os.mkdir("var/new")
    return os.stat("var").st_nlink


def change_every_mode():
    before = shutil.disk_usage(".").free
    run("chmod", "-R", "g+w", "data", cwd=".")
    return "copied" if before - shutil.disk_usage(".").free >= LARGE else "not copied"


def measure_one_file_system():
    return run("du", "-x", "--inodes", "bin", cwd=".").stdout


def read_directly():
    with mmap.mmap(-1, 4096) as aligned:
        return os.readv(os.open("data/large", os.O_RDONLY | os.O_DIRECT), [aligned])


def open_under_signals():
    """Through libc, since Python would try again."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    opened, number = LIBC.open(b"data/large", os.O_WRONLY), ctypes.get_errno()
    signal.setitimer(signal.ITIMER_REAL, 0)
    if opened < 0:
        raise OSError(number, "")


def make_a_whiteout():
    os.mknod("whiteout", stat.S_IFCHR, 0)


def nest(lower, upper):
    for directory in (f"{upper}/upper", f"{upper}/work"):
        os.makedirs(directory)
    options = f"userxattr,lowerdir={lower},upperdir={upper}/upper,workdir={upper}/work"
    mounted = run("unshare", "-Urm", "mount", "-toverlay", "-o", options, "x", "mnt", cwd=".", check=False)
    return "EINVAL" if "wrong fs type" in mounted.stderr else mounted.returncode


def delete_on_a_full_disk():
    with open("tmp/filler", "wb", buffering=0) as filler:
        for size in (1 << 24, 1 << 18, 1 << 12):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, size)
    try:
        os.unlink("var/spool/inner/file")
    finally:
        # What the job wrote itself can always go.
        os.unlink("tmp/filler")


# By the words that begin a row of the manual. One that has no row must be as in a directory.
TRIALS = {
    "Count a directory's links": count_links,
    "Change every mode": change_every_mode,
    "Stay on one file system": measure_one_file_system,
    "Read a file of the image with `O_DIRECT`": read_directly,
    "Get a signal": open_under_signals,
    "Make a character device 0/0": make_a_whiteout,
    "Mount an overlay whose upper directory": lambda: nest("etc", "tmp/nested"),
    "Mount an overlay whose lower directory": lambda: nest("etc", os.environ["ELSEWHERE"]),
    "Rename a deep directory in place": lambda: os.rename(f"{DEEP}/one", f"{DEEP}/renamed"),
    "Move a directory of the image": lambda: os.rename(f"{DEEP}/two", "moved"),
    "Move a deep directory with mv": lambda: run("mv", f"{DEEP}/three", "by-mv", cwd=".").returncode,
    "Move a shallow directory": lambda: os.rename("var/lock", "lock"),
    "Delete a file of the image": delete_on_a_full_disk,
}


def outcomes(container, elsewhere):
    def attempt(trial):
        try:
            return trial()
        except OSError as error:
            return errno.errorcode[error.errno]

    def attempt_all():
        os.chdir(container)
        os.environ["ELSEWHERE"] = f"{elsewhere}/{container.name}"
        return {name: attempt(trial) for name, trial in TRIALS.items()}

    return as_user(Account(uid=ANA.uid, gid=ANA.gid), attempt_all, Deadline(120), "trying")


def listed(way):
    """What the manual says that each action gives, of those that differ for this strategy."""
    section = MANUAL.read_text().partition("## How an overlay differs")[2].partition("\n#")[0]
    found = {}
    for action, result, ways, _ in re.findall(r"^\| (.+) \| (.+) \| (.+) \| (.+) \|$", section, re.MULTILINE)[
        1:
    ]:
        [name] = filter(action.startswith, TRIALS)
        if ways == "All" or f"`{way}`" in ways:
            found[name] = result.strip("`")
    return found


@pytest.mark.parametrize("way", ["store", "trusted", pytest.param("lazy", marks=pytest.mark.lazy)])
def test_the_manual_lists_every_difference_and_no_other(site, rootfs, way, request):
    tree = shutil.copytree(rootfs, site.root / "tree", symlinks=True)
    for directory in ("data", "var/spool/inner", *(f"{DEEP}/{name}" for name in ("one", "two", "three"))):
        (tree / directory).mkdir(parents=True)
        (tree / directory / "file").write_text("x")
    (tree / "data/large").write_bytes(b"x" * LARGE)
    image = squash(tree, site.images / "x.sqsh", "-comp", "lz4")
    if way == "lazy":
        run("mount", "--bind", programs := site.add_ram("programs"), "/usr/local/sbin")
        request.addfinalizer(lambda: linux.detach("/usr/local/sbin"))
        (programs / "squashfuse_ll").symlink_to(squashfuse.copy_to(site.root / "squashfuse"))
    rules = {"store": {}, "trusted": {"trusted_owners": ["*"]}, "lazy": {"first_use": "lazy"}}[way]
    for job, precreate in enumerate((rules, {"strategy": "extract"}), 1):
        site.configure(precreate=precreate)
        site.prolog(job, comment=f"enroot:main={image}")
    assert [event["strategy"] for event in site.events("made")] == [way, "extract"]
    elsewhere = site.add_ram("elsewhere", "mode=1777")
    ours, plain = (outcomes(site.data() / f"pyxis_main_{job}", elsewhere) for job in (1, 2))
    site.epilog(1)
    assert {name: str(ours[name]) for name in TRIALS if ours[name] != plain[name]} == listed(way)
