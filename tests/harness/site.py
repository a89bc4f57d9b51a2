"""One node without slurmd: real disks and users, and the rendered hooks run as Slurm runs them."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

from enroot_lifecycle.cleanup.sweep import sweep
from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import store_path
from enroot_lifecycle.hooks.epilog import epilog
from enroot_lifecycle.hooks.prolog import prolog
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.setup import tree
from enroot_lifecycle.stack.job import read_job
from enroot_lifecycle.stack.squeue import live_jobs
from enroot_lifecycle.state import events, locks
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import layout, unmounting
from harness.product import toml
from harness.traced import Traced
from lab import linux
from lab.users import ANA

PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
DISABLED = Path("/etc/enroot-lifecycle/disabled")


def rights_of(user):
    return {"user": user.uid, "group": user.gid, "extra_groups": list(user.groups)} if user else {}


def run(*command, user=None, check=True, **options):
    options = {"env": {"PATH": PATH}, "cwd": "/", "umask": 0o022, **rights_of(user), **options}
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", **options
    )
    assert not (check and result.returncode), (
        f"{command} exited {result.returncode}\n{result.stdout}{result.stderr}"
    )
    return result


def snapshot(top, times=True):
    """Everything about a tree that a change to it would show in."""
    fields = "%P|%y|%m|%U|%G|%l" + ("|%T@|%C@|%i" if times else "")
    listing = run(
        "find", "-H", top, "-printf", fields, "-type", "f", "-printf", "|%n|%s|%T@", ",", "-printf", r"\n"
    )
    small = ("-size", "-65M", "-exec", "cksum", "{}", "+")
    found = run("find", ".", "-type", "f", "(", *small, "-o", "-print", ")", cwd=top).stdout.splitlines()
    sums = [f"{_sum_around_holes(Path(top, line))} {line}" if line[:2] == "./" else line for line in found]
    return sorted(listing.stdout.splitlines() + sums)


def _sum_around_holes(path, block=4096):
    """The same for the same bytes, wherever the holes are. Reading a GiB of holes takes over a second."""
    checksum = offset = 0
    with open(path, "rb", buffering=0) as opened:
        while True:
            try:
                offset = os.lseek(opened.fileno(), offset, os.SEEK_DATA) // block * block
            except OSError as error:
                assert error.errno == errno.ENXIO
                return checksum
            if (data := os.pread(opened.fileno(), block, offset)).strip(b"\0"):
                checksum = zlib.crc32(b"%d %b" % (offset, data), checksum)
            offset += block


class Site:
    def __init__(self, squeue=None):
        self.root = Path(tempfile.mkdtemp(prefix="site-", dir="/run"))
        linux.mount_tmpfs(self.root)
        self.disk = self.add_disk("disk")
        self.state, self.images, self.bin = (self.root / name for name in ("state", "images", "bin"))
        self.images.mkdir()
        self.bin.mkdir()
        self._squeue, self._processes, self._numbers, self._reboots = squeue, [], itertools.count(), 0
        self._traces, self._more_mounts = [], []
        self.set_squeue(None)
        self.sections = {
            "paths": {
                "runtime": f"{self.root}/run/user-$(id -u)",
                "cache": f"{self.disk}/cache/user-$(id -u)",
                "data": f"{self.disk}/data/user-$(id -u)",
                "state": self.state,
            },
            "slurm": {"bin_dir": self.bin},
            "pyxis": {"runtime_path": self.root / "pyxis"},
            "cleanup": {"min_age": "0s"},
        }
        self.configure()

    def close(self):
        for traced in self._traces:
            if traced.process.is_alive():
                traced.kill()
        for process in self._processes:
            if process.poll() is None:
                process.kill()
                process.communicate()
        self.lose_mounts()
        for point in self._more_mounts:
            linux.detach(point)
        for _ in range(self._reboots):
            linux.detach(BOOT_ID)
        shutil.rmtree(DISABLED.parent, ignore_errors=True)
        linux.detach(self.root)
        self.root.rmdir()

    # Setting up

    def add_disk(self, name, size="512M", *options):
        point, backing = self.root / name, self.root / f"{name}.ext4"
        point.mkdir()
        run("mkfs.ext4", "-q", "-m0", "-b4096", "-O", "^has_journal", *options, backing, size)
        run("mount", "-o", "loop", backing, point)
        return point

    def add_ram(self, name, options="size=256M"):
        (point := self.root / name).mkdir()
        run("mount", "-t", "tmpfs", "-o", f"mode=755,{options}", "tmpfs", point)
        return point

    def add_shm(self):
        linux.mount_tmpfs("/dev/shm", 0o1777)
        self._more_mounts.append("/dev/shm")

    def fill(self, disk):
        run(
            "sh",
            "-c",
            f"cat /dev/zero >{disk}/ballast; sync -f {disk}; cat /dev/zero >>{disk}/ballast",
            check=False,
        )

    def configure(self, **sections):
        for name, keys in sections.items():
            self.sections.setdefault(name, {}).update(keys)
        self.cluster = self.root / "cluster.toml"
        self.cluster.write_text(toml(self.sections))
        loaded = file.load(str(self.cluster))
        self.settings = loaded.settings
        tree.write_tree(tree.render(loaded), self.root / "out")

    def set_squeue(self, failure):
        """The real squeue, or a shell command that fails in its place. Either way the calls are counted."""
        real = f'exec {self._squeue} "$@"' if self._squeue else "exit 1"
        (self.bin / "squeue").write_text(f"#!/bin/sh\necho >>{self.root}/calls\n{failure or real}\n")
        (self.bin / "squeue").chmod(0o755)

    def disable(self):
        DISABLED.parent.mkdir(exist_ok=True)
        DISABLED.touch()

    def reboot(self):
        """What a reboot does to us: the overlays are gone, and the boot id is new."""
        self.wait_for_syncs()
        self.lose_mounts()
        boot = self.root / f"boot-{next(self._numbers)}"
        boot.write_text(Path("/proc/sys/kernel/random/uuid").read_text())
        run("mount", "--no-canonicalize", "--bind", boot, BOOT_ID)
        self._reboots += 1

    def lose_mounts(self):
        known = self.mounts()
        while ours := [
            m.point
            for m in MountTable().visible.values()
            if m.source.startswith("enroot-lifecycle")
            or m.point.startswith(f"{layout.RUN}/")
            or m.point in known
        ]:
            linux.detach(ours[-1])
        for directory in (layout.MOUNTS, layout.BINDS, f"{layout.RUN}/checked"):
            shutil.rmtree(directory, ignore_errors=True)

    # Running

    def hook_path(self, hook):
        return self.root / f"out/etc/slurm/{hook}.d/50-enroot-lifecycle"

    def environment(self, job, user=ANA, comment=None, **more):
        return {
            "SLURM_JOB_ID": str(job),
            "SLURM_JOB_UID": str(user.uid),
            "SLURM_JOB_GID": str(user.gid),
            "SLURM_JOB_USER": user.name,
            "SLURM_JOB_WORK_DIR": str(self.images),
            "SLURMD_NODENAME": "n1",
            **({"SLURM_JOB_COMMENT": comment} if comment else {}),
            **{name: str(value) for name, value in more.items()},
        }

    def start(self, hook, job, user=ANA, comment=None, **more):
        environment = self.environment(job, user, comment, **more)
        return self.spawn(self.hook_path(hook), env=environment, stderr=subprocess.STDOUT)

    def wait(self, hook_process):
        # Not communicate(timeout=…), whose pauses would show in the benchmarks. A hook has its own limit.
        output = hook_process.communicate()[0]
        assert (hook_process.returncode, output) == (0, "")

    def prolog(self, *arguments, **more):
        self.wait(self.start("prolog", *arguments, **more))

    def epilog(self, *arguments, **more):
        self.wait(self.start("epilog", *arguments, **more))

    def call(self, hook, *arguments, **more):
        """The hook's code in this process, for tests that run it hundreds of times."""
        environment = self.environment(*arguments, **more)
        if hook == "prolog":
            prolog(self.settings, read_job(environment), environment, events.Journal(hook))
        else:
            epilog(self.settings, read_job(environment), events.Journal(hook))

    def call_sweep(self, ask=None, dry_run=False):
        node = Node(self.settings, events.Journal("sweep"), create=not dry_run)
        report = sweep(
            node,
            ask or partial(live_jobs, self.settings.slurm.bin_dir, self.settings.slurm.conf, "n1"),
            dry_run,
        )
        assert not report.failed
        return report

    def trace(self, what, *arguments, **more):
        address = self.root / f"tripwire-{next(self._numbers)}"
        if what in ("prolog", "epilog"):
            traced = Traced(address, [what, self.cluster], self.environment(*arguments, **more))
        else:
            traced = Traced(address, [what, *arguments, "--cluster", self.cluster])
        self._traces.append(traced)
        return traced

    def spawn(self, *command, user=None, **options):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": "/"}
        self._processes.append(
            subprocess.Popen(list(map(str, command)), **rights_of(user), **streams | options)
        )
        return self._processes[-1]

    def hold(self, script, user=None):
        """A shell that has run the script, and lives until `release`."""
        process = self.spawn("bash", "-c", script, user=user)
        process.stdin.write("echo ready\n")
        process.stdin.flush()
        assert process.stdout.readline() == "ready\n"
        return process

    def release(self, process):
        process.communicate()

    def cli(self, *arguments, check=True):
        return run(
            sys.executable, "-m", "enroot_lifecycle", *arguments, "--cluster", self.cluster, check=check
        )

    def sweep(self, *options, status=0):
        result = self.cli("sweep", "--json", "--node", "n1", *options, check=False)
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads(result.stdout)

    def enroot(self, *arguments, user=ANA, more=None, **options):
        paths = {
            f"ENROOT_{key.upper()}_PATH": str(self.path(key, user)) for key in ("runtime", "cache", "data")
        }
        return run(
            "enroot",
            *arguments,
            user=user,
            env={"PATH": PATH, "HOME": "/nonexistent", **paths, **(more or {})},
            **options,
        )

    # Looking

    def path(self, key, user=ANA):
        return Path(getattr(self.settings.paths, key).format(uid=user.uid, gid=user.gid, user=user.name))

    def data(self, user=ANA):
        return self.path("data", user)

    def names(self, user=ANA):
        return sorted(os.listdir(self.data(user)))

    def container(self, name, user=ANA, idle_days=None, megabytes=0):
        """A container as a step would leave it."""
        path = self.data(user) / name
        (path / "etc").mkdir(parents=True)
        (path / "etc/payload").write_bytes(b"x" * (megabytes << 20 or 1))
        (path / ".lock").touch()
        for each in (path.parent, path, *path.rglob("*")):
            if each != path.parent or not each.stat().st_mode & 0o1000:
                os.chown(each, user.uid, user.gid)
        if idle_days is not None:
            age(path / ".lock", idle_days)
        return path

    def store_place(self):
        return Path(store_path(self.settings.paths))

    def store_path(self, place=None):
        """Beneath its cover, if it has one."""
        place = place or self.store_place()
        bind = Path(layout.bind_of(place.stat())) if place.exists() else place
        return bind if bind.is_mount() else place

    def store(self, user=ANA, kind=""):
        """The user's overlays and trash, the entries that they have used, and what is nobody's."""
        top = self.store_path()

        def is_theirs(path):
            if path.parent.name != "images":
                return not (
                    path.name.startswith("use.") and (top / f"v2/images/image{path.name[3:]}").exists()
                )
            users = [note.parent.name for note in top.glob(f"v2/*/use.{path.name.removeprefix('image.')}")]
            return not users or str(user.uid) in users

        every = [*top.glob(f"v2/images/{kind}*"), *top.glob(f"v?/{user.uid}/{kind}*")]
        return sorted(filter(is_theirs, every), key=lambda path: path.name)

    def overlays(self):
        return [point for point in self.mounts() if "/overlay." in point]

    def mounts(self):
        """Those of overlays and entries, under /run or, from earlier releases, in the store."""
        ours = (m.point for m in MountTable().mounts if m.point.startswith((f"{self.root}/", layout.MOUNTS)))
        return [point for point in ours if "/overlay." in point or "/image." in point]

    def is_syncing(self):
        """Whether an overlay's end, or a named container's entry, still waits for its disk."""
        state = State(str(self.state), create=False)
        pools = (locks.slots(f"{uid} syncing", unmounting.SYNCS_OF_A_USER) for uid in {0, *state.users()})
        return any(state.is_locked(slot) for pool in pools for slot in pool)

    def wait_for_syncs(self):
        while self.is_syncing():
            time.sleep(0.005)

    def loop_devices(self, directory=None):
        self.wait_for_syncs()
        backing = run("losetup", "--list", "--noheadings", "--output=BACK-FILE").stdout.split("\n")
        return [path for path in backing if path.startswith(f"{directory or self.images}/")]

    def records(self):
        return sorted(
            path.name for suffix in ("live", "ended") for path in self.state.glob(f"users/*/*.{suffix}")
        )

    def events(self, action=None, user=ANA):
        found = events.read(State(str(self.state)), user.uid)
        return [event for event in found if action in (None, event["action"])]

    def reasons(self, action, user=ANA):
        return " | ".join(event["reason"] for event in self.events(action, user))

    def squeue_calls(self):
        calls = self.root / "calls"
        return len(calls.read_text()) if calls.exists() else 0

    def leftovers(self, user=ANA):
        """All that is there of jobs; the store's entries outlive them."""
        stored = [path.name for path in self.store(user) if not path.name.startswith("image.")]
        names = self.names(user) if self.data(user).exists() else []
        unfinished = [
            path.name for path in self.state.glob("users/*/[.0-9]*") if path.name not in self.records()
        ]
        unfinished += [path.name for path in self.state.glob(".tmp.*")]
        unfinished += [path.name for path in Path(layout.MOUNTS).glob("*")]
        return names + stored + self.records() + self.mounts() + self.loop_devices() + unfinished


def age(path, days):
    moment = os.stat(path).st_mtime - days * 86400
    os.utime(path, (moment, moment))
