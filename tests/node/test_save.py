"""`enroot export` through the wrapper, beside the real enroot's own."""

import os
import shutil
import signal
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from enroot_lifecycle.linux.files import PARTIAL
from enroot_lifecycle.linux.replacement import SILENT_SECONDS
from enroot_lifecycle.state import fallbacks
from harness.product import WRAPPER_DIRECTORY
from harness.service import Service, until
from harness.site import PATH, age, run
from lab import installed, linux
from lab.users import ANA

pytestmark = pytest.mark.pyxis

JOB, NAME, OLD = 77, "pyxis_box", "the old image"
# It packs, and then stays until the test lets it end.
HELD = """#!/bin/sh
/usr/bin/mksquashfs "$@" || exit
[ "$1" = /dev/null ] || { touch {signs}/packed; until [ -e {signs}/go ]; do sleep 0.02; done; }
"""


class Saves:
    def __init__(self, site, service):
        self.site, self.service = site, service
        self.wrapper, self.out = (
            service.wrapper_path,
            self.directory(site.add_ram("saves", "size=8M") / "out"),
        )
        site.call("prolog", JOB)
        self.box = site.container(NAME)

    def directory(self, path):
        run("install", "-d", f"-o{ANA.uid}", f"-g{ANA.gid}", path)
        return path

    def sh(self, script, cwd=None):
        return run("sh", "-ec", script, user=ANA, cwd=cwd or self.out).stdout

    def environment(self, **more):
        path = f"{self.site.bin}:{PATH}"
        return {"PATH": path, "HOME": "/nonexistent", "SLURM_JOB_ID": str(JOB), **more}

    def export(self, *arguments, program=None, umask=0o022, **variables):
        options = {"user": ANA, "check": False, "cwd": self.out, "umask": umask}
        return run(
            program or self.wrapper, "export", *arguments, env=self.environment(**variables), **options
        )

    def over_the_old(self, **options):
        self.sh(f"printf '{OLD}' >x.sqsh")
        return self.export("-f", "-o", "x.sqsh", NAME, **options)

    def held(self):
        """A save over the old file, in a process group of its own, with all written and nothing published."""
        signs = self.directory(self.site.root / "signs")
        self.tool("mksquashfs", HELD.replace("{signs}", str(signs)))
        self.sh(f"printf '{OLD}' >x.sqsh")
        command = [self.wrapper, "export", "-f", "-o", self.out / "x.sqsh", NAME]
        process = self.site.spawn(*command, user=ANA, env=self.environment(), start_new_session=True)
        until((signs / "packed").exists, "the packing")
        (self.site.bin / "mksquashfs").unlink()
        process.go = (signs / "go").touch
        return process

    def tool(self, name, script):
        (self.site.bin / name).write_text(script)
        (self.site.bin / name).chmod(0o755)

    def render(self, **sections):
        self.site.configure(**sections)
        out = self.site.root / "again"
        run(self.service.program, "render", "--cluster", self.site.cluster, "--out", out)
        self.wrapper = f"{out}{WRAPPER_DIRECTORY}/enroot"

    def files(self):
        """With the listing and the contents of each image, and nothing of how it was packed."""
        described = self.sh("find . -mindepth 1 -printf '%p %y %m %U %n %l\\n' | sort").splitlines()
        for path in sorted(path for path in self.out.rglob("*") if path.is_file()):
            if path.read_bytes().startswith(b"hsqs"):
                described += run("unsquashfs", "-lln", path).stdout.splitlines()
                described.append(run("unsquashfs", "-cat", path, "etc/payload").stdout)
            else:
                described.append(path.read_text())
        return described

    def compression(self):
        return run("unsquashfs", "-stat", self.out / "x.sqsh").stdout.split("Compression ")[1].split()[0]

    def only_the_old_is_there(self):
        return (os.listdir(self.out), (self.out / "x.sqsh").read_text()) == (["x.sqsh"], OLD)

    def logged(self):
        """Once the job has ended."""
        self.site.call("epilog", JOB)
        return [(e["action"], e["reason"]) for e in self.site.events() if e["source"] == "job"]


@pytest.fixture
def saves(site, product):
    with closing(Service(site, product)) as service:
        yield Saves(site, service)


@pytest.fixture
def like_nfs(saves):
    """A file system with no O_TMPFILE."""
    (point := saves.site.root / "remote").mkdir()
    run("bindfs", saves.out, point)
    saves.out = point
    with pytest.raises(OSError, match="not supported"):
        os.open(point, os.O_TMPFILE | os.O_RDWR)
    yield saves
    linux.detach(point)


def kill(process, number):
    """As Slurm does: every process of the step."""
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    for each in (signal.SIGSTOP, number, signal.SIGCONT):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(each)
    process.communicate()
    until(lambda: not any(Path(f"/proc/{member.pid}/exe").exists() for member in family), "the save to end")


# What is there before; the arguments; and the status.
CALLS = [
    ("", [NAME], 0),
    ("", ["-o", "a b\t$(c)*.sqsh", "--", NAME], 0),
    ("echo old >x", ["--output=x", NAME], 1),
    ("echo old >x; chmod 400 x; ln x twin", ["--force", "--output", "x", NAME], 0),
    ("mkdir d; echo old >d/x; ln -s d/x link", ["-f", "-o", "link", NAME], 0),
    ("ln -s absent link", ["-o", "link", NAME], 0),
    ("mkfifo x", ["-o", "x", NAME], 1),
    ("mkfifo x", ["-f", "-o", "x", NAME], 0),
    ("mkdir x", ["-f", "-o", "x", NAME], 1),
    ("mkdir d; echo old >d/x; chmod 500 d", ["-f", "-o", "d/x", NAME], 1),
    ("mkdir -m 300 d", ["-o", "d/x", NAME], 0),
    ("", ["-f", "-o", "absent/x", NAME], 1),
    ("", ["-f", "-o", "/dev/stdout", NAME], 1),
    ("", ["-f", "-o", "/dev/null", NAME], 1),
    ("echo old >x", ["-f", "-o", "x", "pyxis_absent"], 1),
    ("", ["-o", "x", f"../{NAME}"], 1),
    ("", ["-o"], 1),
    ("", [NAME, "-f"], 1),
    ("", ["--help"], 0),
]


def test_every_call_has_the_status_the_output_and_the_files_of_stock(saves):
    left_out = "mkdir dev closed .enroot; touch dev/null empty .enroot/x; chmod 0 closed empty"
    saves.sh(f"{left_out}; ln etc/payload twin; ln -s etc link; mkfifo pipe", saves.box)
    for number, (before, arguments, status) in enumerate(CALLS):
        results = []
        for side, program in enumerate((installed.enroot(), saves.wrapper)):
            saves.out = saves.directory(saves.out.with_name(f"{number}.{side}"))
            saves.sh(before)
            ran = saves.export(*arguments, program=program, umask=(0o022, 0o077, 0o002)[number % 3])
            saves.sh("[ ! -d d ] || chmod 700 d")
            results.append((ran.returncode, ran.stdout, saves.files()))
        assert (results[1], results[0][0]) == (results[0], status), (arguments, ran.stderr)
    actions = [action for action, _ in saves.logged()]
    assert actions == ["failed" if status else "saved" for *_, status in CALLS[:-1]]


def test_an_old_file_inside_the_container_is_not_packed_into_the_new(saves):
    saves.out = saves.box
    assert saves.over_the_old().returncode == 0
    assert run("unsquashfs", "-l", "-d", "", saves.box / "x.sqsh").stdout.split() == ["/etc", "/etc/payload"]


def test_equal_files_are_saved_once_as_on_stock(saves):
    saves.sh("head -c 1M /dev/urandom | tee one two >three", cwd=saves.box)
    assert saves.over_the_old().returncode == 0
    assert 1 << 20 < (saves.out / "x.sqsh").stat().st_size < 2 << 20


def test_it_packs_with_our_options_unless_the_user_or_the_site_has_chosen(saves):
    def packed(**variables):
        assert saves.over_the_old(**variables).returncode == 0
        return saves.compression()

    assert packed() == "zstd"
    assert packed(ENROOT_SQUASH_OPTIONS="-comp lzo -noD -exit-on-error") == "lzo"
    saves.render(images={"squash_options": ["-comp", "lz4"]})
    assert packed() == "lz4"
    saves.render(images={"squash_options": ["-comp", "absent"]})
    assert packed() == "lzo"
    saves.render(images={"squash_options": ["-comp", "lz4"]})
    conf = installed.enroot_conf()
    text = conf.read_text()
    for options, compression in (("-comp gzip", "gzip"), ("-comp lzo -noD -exit-on-error", "lzo")):
        conf.write_text(f"{text}ENROOT_SQUASH_OPTIONS {options}\n")
        assert packed() == compression


def test_a_full_disk_leaves_the_old_file_and_is_logged(saves):
    saves.sh("head -c 12M /dev/urandom >big", saves.box)
    ran = saves.over_the_old()
    cause = f"cannot save to {saves.out}/x.sqsh: no space left on device; the old file is as it was"
    assert (ran.returncode, cause in ran.stderr, saves.only_the_old_is_there()) == (1, True, True), ran.stderr
    assert saves.logged() == [("failed", cause)]


@pytest.mark.needs("bindfs")
def test_a_file_that_cannot_be_read_fails_the_save_as_on_stock(like_nfs):
    like_nfs.sh("echo secret >closed; chmod 200 closed", like_nfs.box)
    status = like_nfs.over_the_old(program=installed.enroot()).returncode
    if not status:
        pytest.skip("this enroot goes on past such a file")
    assert (like_nfs.over_the_old().returncode, like_nfs.only_the_old_is_there()) == (status, True)
    [(action, reason)] = like_nfs.logged()
    assert action == "failed" and f"{like_nfs.box}/closed" in reason


def test_a_missing_directory_is_logged_with_its_cause(saves):
    saves.export("-f", "-o", "/absent/x.sqsh", NAME)
    assert saves.logged() == [("failed", "No such file or directory: /absent/x.sqsh")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_save_leaves_the_old_file_alone_and_is_logged(saves, number):
    process = saves.held()
    assert saves.only_the_old_is_there()
    assert [event["action"] for event in fallbacks.read(str(saves.site.data()), ANA.uid, JOB)] == ["saving"]
    kill(process, number)
    assert saves.only_the_old_is_there()
    command = f"enroot export -f -o {saves.out}/x.sqsh {NAME}"
    assert saves.logged() == [("failed", f"the save was killed before it ended: {command}")]


@pytest.mark.needs("bindfs")
@pytest.mark.parametrize("cleared_by", ["itself", "the epilog", "the next save"])
def test_with_no_nameless_files_a_killed_saves_file_is_cleared(like_nfs, cleared_by):
    kill(like_nfs.held(), signal.SIGTERM if cleared_by == "itself" else signal.SIGKILL)
    assert len(list(like_nfs.out.glob(f"{PARTIAL}*"))) == (cleared_by != "itself")
    if cleared_by == "the epilog":
        like_nfs.logged()
        assert "a save that was killed left it" in like_nfs.site.reasons("removed")
    elif cleared_by == "the next save":
        assert like_nfs.export("-o", "other.sqsh", NAME).returncode == 0
        (like_nfs.out / "other.sqsh").unlink()
    until(like_nfs.only_the_old_is_there, "FUSE to let go of the open file")


@pytest.mark.needs("bindfs")
def test_saves_of_one_file_at_once_all_succeed_and_spare_another_hosts(like_nfs):
    live, dead = (f"{PARTIAL}another-host.{each}" for each in "12")
    like_nfs.sh(f"echo >{live}; echo >{dead}")
    age(like_nfs.out / dead, SILENT_SECONDS / 86400 + 1)
    first = like_nfs.held()
    assert like_nfs.export("-f", "-o", "x.sqsh", NAME).returncode == 0
    first.go()
    assert first.wait() == 0
    assert (sorted(os.listdir(like_nfs.out)), like_nfs.compression()) == ([live, "x.sqsh"], "zstd")


def test_the_epilog_removes_nothing_else_that_a_note_names(saves):
    saves.sh(f"printf '{OLD}' >x.sqsh")
    (roots := saves.site.root / f"{PARTIAL}roots").touch()
    notes = "".join(
        f"saving\t{pid}\tx\t0\t\t\npartial\t{pid}\t\t0\t{path}\t\nfailed\t{pid}\tx\t0\t\t\n"
        for pid, path in enumerate((saves.out / "x.sqsh", roots), 1)
    )
    run("tee", saves.site.data() / f"{fallbacks.PREFIX}{JOB}", user=ANA, input=notes)
    saves.logged()
    assert saves.only_the_old_is_there() and roots.exists()
    assert "permission denied" in saves.site.reasons("failed")


def test_with_a_broken_package_it_is_enroots_own_save(saves):
    saves.render(hooks={"python": "/nonexistent/python"})
    ran = saves.over_the_old()
    assert (ran.returncode, saves.compression(), "nonexistent" in ran.stderr) == (0, "lzo", False)


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_sites_own_script_and_a_users_bash_env_keep_their_effect(saves, shell):
    script = f'#!{shutil.which(shell)}\n{installed.enroot()} "$@" && chmod 640 x.sqsh && rm gone\n'
    saves.tool("enroot", script)
    saves.sh("touch gone; echo 'echo read >&2' >env")
    ran = saves.over_the_old(BASH_ENV=f"{saves.out}/env")
    assert (ran.returncode, saves.compression()) == (0, "zstd"), ran.stderr
    assert ran.stderr.startswith("read\n") and not (saves.out / "gone").exists()
    assert (saves.out / "x.sqsh").stat().st_mode & 0o777 == 0o640


def test_a_closed_output_does_not_fail_a_save(saves):
    saves.tool("closed", f'#!/bin/sh\nexec {saves.wrapper} "$@" >&-\n')
    assert (saves.over_the_old(program=saves.site.bin / "closed").returncode, saves.compression()) == (
        0,
        "zstd",
    )
