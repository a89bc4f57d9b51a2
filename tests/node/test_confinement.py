"""Work for a user outside their job is bounded, whatever program the user makes of it."""

import http.server
import multiprocessing
import os
import select
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from enroot_lifecycle.config import file
from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.doctor import node
from enroot_lifecycle.doctor.facts import Facts
from enroot_lifecycle.errors import BadInput, Failure, TimedOut
from enroot_lifecycle.images.fetch import leased_for
from enroot_lifecycle.linux import cgroups, children, programs
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.confine import Limits
from enroot_lifecycle.linux.mounts import MountTable
from harness.site import run
from harness.traced import _pidfd
from lab import installed, linux
from lab.images import squash
from lab.users import ANA

NOBODY = Account(uid=2147352576, gid=2147352576, groups=())
LIMITS = Limits(cpus=1, memory=64 << 20)
HOG = ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"]


def confined(work, seconds=30, **options):
    return as_user(NOBODY, work, Deadline(seconds), "testing", **{"limits": LIMITS, **options})


def shell(script):
    return subprocess.run(["bash", "-c", script], capture_output=True).stdout.decode()


def own_groups():
    """Where the groups that limit the calling process are."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_bytes().decode().splitlines()]
    return [f"{cgroups.TOP}/{names}{path}" for _, names, path in rows if cgroups.PREFIX in path]


class Daemon:
    """A process that leaves its session and its parent, and holds a lock for as long as it lives."""

    def __init__(self, directory):
        self.lock = directory / "daemon"
        self.lock.touch()
        self.lock.chmod(0o666)
        self.script = f"exec 9>>{self.lock}; flock 9; (setsid sleep 60 &>/dev/null &); echo started >&9"

    def is_gone(self):
        assert "started" in self.lock.read_text()
        return run("flock", "--nonblock", self.lock, "true", check=False).returncode == 0


@pytest.fixture
def ram(tmp_path):
    linux.mount_tmpfs(point := Path("/run", tmp_path.name), 0o777)
    yield point
    linux.detach(point)


@pytest.fixture
def gpu():
    os.mknod(path := Path("/dev/nvidia0"), stat.S_IFCHR, os.makedev(1, 5))
    path.chmod(0o666)
    yield path
    path.unlink()


@pytest.fixture
def no_cgroups():
    linux.mount("tmpfs", cgroups.TOP, "tmpfs")
    yield
    linux.detach(Path(cgroups.TOP))


def test_nothing_stays_after_the_end(ram):
    daemon = Daemon(ram)
    _, groups = confined(lambda: (shell(daemon.script), own_groups()))
    assert daemon.is_gone()
    assert groups and not any(map(os.path.exists, groups))


def test_nothing_stays_after_a_time_out(ram):
    daemon, groups = Daemon(ram), []
    with pytest.raises(TimedOut):
        as_user(
            NOBODY,
            lambda: (shell(daemon.script), children.report(own_groups()), time.sleep(60)),
            Deadline(60, lambda: not groups),
            "testing",
            on_progress=groups.extend,
            limits=LIMITS,
        )
    assert daemon.is_gone()
    assert groups and not any(map(os.path.exists, groups))


def test_nothing_stays_after_a_kill_and_a_later_run(ram):
    daemon, (ours, theirs) = Daemon(ram), multiprocessing.Pipe()

    def work():
        shell(daemon.script)
        children.report(own_groups())
        time.sleep(60)

    hook = multiprocessing.get_context("fork").Process(target=lambda: confined(work, on_progress=theirs.send))
    hook.start()
    assert ours.poll(30)
    groups, [init] = ours.recv(), psutil.Process(hook.pid).children()
    assert not daemon.is_gone()
    death = _pidfd(init.pid)
    hook.kill()
    hook.join()
    assert select.select([death], [], [], 10)[0]
    os.close(death)
    assert daemon.is_gone()
    confined(lambda: None)
    assert groups and not any(map(os.path.exists, groups))


def test_a_run_leaves_the_still_empty_groups_of_another():
    other = cgroups.Cgroups(1, 64 << 20)
    confined(lambda: None)
    kept = [os.path.exists(group) for group in other.limited.values()]
    other.remove()
    assert kept == [True] * 3


@pytest.mark.parametrize(
    "hog", [lambda: programs.run(HOG, Deadline(30)).status, lambda: len(b"x" * (200 << 20))]
)
def test_memory_is_capped(hog):
    confined(hog, limits=LIMITS.replace(memory=512 << 20))
    with pytest.raises(Failure, match="ran out of memory while testing") as caught:
        confined(hog)
    assert "precreate.memory" in caught.value.hint


def test_the_work_is_the_first_to_go_when_memory_is_short():
    assert confined(lambda: shell("cat /proc/self/oom_score_adj")) == "1000\n"


def test_cpu_is_capped():
    quotas = []

    # On a busy machine the spinning would get less than one CPU without any cap.
    def read_quotas(groups):
        files = [Path(group, name) for group in groups for name in ("cpu.max", "cpu.cfs_quota_us")]
        quotas.extend(each.read_text().split()[0] for each in files if each.exists())

    def spin():
        children.report(own_groups())
        began = time.monotonic()
        shell("for n in 1 2 3 4 5 6 7 8; do timeout 2 sh -c 'while :; do :; done' & done; wait")
        return sum(os.times()[2:4]) / (time.monotonic() - began)

    assert 0 < confined(spin, on_progress=read_quotas) < 1.1
    assert quotas == ["100000"]


def test_processes_are_capped(monkeypatch):
    monkeypatch.setattr(cgroups, "MAX_TASKS", 5)
    with pytest.raises(Failure, match="temporarily unavailable"):
        confined(lambda: len([subprocess.Popen(["sleep", "60"]) for _ in range(5)]))


def test_no_path_leads_to_a_gpu(gpu, ram):
    paths = f"{gpu} ../..{gpu} /dev/shm/..{gpu.as_posix()[4:]} /proc/self/root{gpu} /dev/zero"
    script = f"for path in {paths}; do head -c0 $path && echo $path; done"
    inside = os.open(ram, os.O_PATH)
    assert confined(lambda: shell(script), inside=inside, limits=None).split() == paths.split()
    assert confined(lambda: shell(script), inside=inside).split() == ["/dev/zero"]
    os.close(inside)


def test_the_work_keeps_what_it_needs(ram, syslog):
    (ram / "image").write_text("kept")
    Path("/dev/shm/enroot").write_text("shared")
    inside, image = os.open(ram, os.O_PATH), os.open(ram / "image", os.O_RDONLY)
    script = "cat /dev/shm/enroot; test -c /dev/fuse -a -S /dev/log && cat <(echo ' devices')"

    def work():
        words = []
        programs.run(["cat", f"/proc/self/fd/{image}"], Deadline(30), words.append, pass_fds=[image])
        pids = [name for name in os.listdir("/proc") if name.isdigit()]
        return [words[0].decode(), os.getcwd(), shell(script), os.getgroups(), pids]

    assert confined(work, inside=inside, keep=[image]) == ["kept", str(ram), "shared devices\n", [], ["1"]]
    os.close(inside)
    os.close(image)


def test_mounts_come_in_and_do_not_go_out(ram):
    before, (reading, writing) = MountTable().mounts, os.pipe()

    def automount(_):
        assert MountTable().mounts == before
        linux.mount_tmpfs(ram / "home")
        (ram / "home/file").touch()
        os.write(writing, b"x")

    def work():
        children.report(None)
        os.read(reading, 1)
        return os.listdir(ram / "home")

    assert confined(work, keep=[reading], on_progress=automount) == ["file"]


def test_without_cgroups_the_work_runs_under_affinity_and_rlimits(no_cgroups):
    assert confined(lambda: shell("nproc")) == "1\n"
    with pytest.raises(Failure, match="memory exhausted"):
        confined(lambda: programs.run(HOG, Deadline(30)))
    with pytest.raises(Failure, match="ran out of memory"):
        confined(lambda: len(b"x" * (200 << 20)))


def findings():
    cluster = file.Cluster(file.parse(""), "")
    return [finding.message for finding in node.confinement(Facts(None, cluster, "", MountTable()))]


def test_doctor_names_the_cgroups_that_are_lacking(request):
    assert findings() == []
    request.getfixturevalue("no_cgroups")
    [message] = findings()
    assert message.endswith("gets no cpu cgroup, no memory cgroup, no pids cgroup")


def test_doctor_names_the_namespaces_that_are_lacking():
    code = "import test_confinement; print(*test_confinement.findings())"
    here = Path(__file__).parent
    command = ["setpriv", "--bounding-set=-sys_admin", sys.executable, "-c", code]
    said = run(*command, env={"PATH": programs.PATH, "PYTHONPATH": f"{here}:{here.parent}"}).stdout
    assert said.endswith("gets no PID namespace, no private /dev, no private /proc\n")


def test_the_memory_setting():
    ram = int(Path("/proc/meminfo").read_text().split()[1]) << 10
    assert limits_of(file.parse('precreate.memory = "50%"')) == Limits(cpus=4, memory=ram // 2)
    for value in ("0", "0%", "4M"):
        with pytest.raises(BadInput, match="too little"):
            file.parse(f'precreate.memory = "{value}"')


@pytest.mark.parametrize("strategy", ["extract", "overlay"])
def test_an_image_larger_than_the_limit_unpacks_into_ram(site, strategy):
    (tree := site.root / "tree").mkdir()
    (tree / "big").write_bytes(b"x" * (700 << 20))
    image = squash(tree, site.images / "big.sqsh", "-noD", "-no-duplicates")
    (tree / "big").unlink()
    data = f"{site.add_ram('ram', 'size=2G')}/data/user-$(id -u)"
    site.configure(paths={"data": data}, precreate={"memory": "400M", "strategy": strategy})
    site.prolog(7, comment=f"enroot:main={image}")
    assert site.reasons("refused") == ""
    assert (site.data() / "pyxis_main_7/big").stat().st_size == 700 << 20


def test_an_import_packs_an_image_larger_than_the_limit(site):
    (tree := site.root / "tree").mkdir()
    (tree / "big").write_bytes(b"x" * (600 << 20))
    (enroot := site.bin / "enroot").write_text(
        "#!/bin/bash\nexport ENROOT_TEMP_PATH=/run/lock\n"
        f'[ $1 = version ] && echo 3.5 || mksquashfs {tree} "$3" -processors 2 $ENROOT_SQUASH_OPTIONS\n'
    )
    enroot.chmod(0o755)
    site.configure(
        enroot={"program": enroot},
        images={"squash_options": ["-no-duplicates"]},
        precreate={"memory": "128M"},
    )
    site.prolog(7)
    ana = Account(uid=ANA.uid, gid=ANA.gid)
    with leased_for(ana, site.settings, f"localhost#app@sha256:{64 * '0'}", None, Deadline(60)) as cached:
        assert "big" in run("unsquashfs", "-ls", cached.path).stdout


def test_only_ram_adds_to_the_limit(site):
    disk, ram = (os.open(path, os.O_PATH) for path in (site.disk, site.root))
    assert [LIMITS.writing(5, fd).memory - LIMITS.memory for fd in (disk, ram)] == [0, 5]
    os.close(disk)
    os.close(ram)


@pytest.fixture
def plain_http(ram):
    (ram / "enroot.conf").write_text("ENROOT_ALLOW_HTTP y\n")
    run("mount", "--bind", ram / "enroot.conf", installed.enroot_conf())
    yield
    linux.detach(installed.enroot_conf())


class AsksForAPassword(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        realm = f"http://127.0.0.1:{self.server.server_port}/token"
        self.send_header("WWW-Authenticate", f'Bearer realm="{realm}",service="test"')
        self.end_headers()

    do_HEAD = do_GET


@pytest.mark.pyxis
def test_a_password_that_is_shell_is_confined_in_the_prolog(site, ram, gpu, plain_http):
    daemon, config = Daemon(ram), site.root / "config"
    config.mkdir()
    (config / "password").write_text(
        f"{daemon.script}\nhead -c0 {gpu} && echo gpu >&9\n{' '.join(HOG)} && echo memory >&9\necho done >&9"
    )
    (config / ".credentials").write_text(f"machine 127.0.0.1 login ana password $(bash<{config}/password)\n")
    site.configure(paths={"config": config}, precreate={"memory": "128M"})
    with http.server.HTTPServer(("127.0.0.1", 0), AsksForAPassword) as registry:
        threading.Thread(target=registry.serve_forever).start()
        try:
            site.prolog(7, ANA, f"enroot:main=docker://ana@127.0.0.1:{registry.server_port}#app:1")
        finally:
            registry.shutdown()
    assert set(daemon.lock.read_text().split()) == {"started", "done"}, site.reasons("refused")
    assert daemon.is_gone()


def test_detached_work_outlives_a_kill_of_the_group_as_slurm_sends_after_a_hook():
    killed, note_the_kill = os.pipe()
    done, note_the_work = os.pipe()
    if (hook := os.fork()) == 0:
        try:
            os.setsid()
            # With one CPU and this policy, the child runs only once its parent waits.
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            children.detach(lambda: os.write(note_the_work, os.read(killed, 1)), [killed, note_the_work])
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)
    os.close(note_the_work)
    os.waitpid(hook, 0)
    os.write(note_the_kill, b".")
    assert os.read(done, 1) == b"."
    for fd in (killed, note_the_kill, done):
        os.close(fd)
