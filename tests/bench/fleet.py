"""Many simulated nodes: folding their answers, and the whole command with a stand-in for ssh.

Times are CPU time, since the stand-ins share this machine and real nodes would not.
"""

import cProfile
import io
import json
import pstats
import random
import resource
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from bench.tools import medians, result
from enroot_lifecycle.cleanup import savings
from enroot_lifecycle.cli.common import print_table
from enroot_lifecycle.fleet import hosts, log, publish, ssh, status
from enroot_lifecycle.fleet.answers import contents, understand
from enroot_lifecycle.state import events, reports
from harness.site import PATH, run

RACK, IMAGES, CONTAINERS = 18, 40, 10
# Ten times the nodes, with a fifth to spare for noise.
LINEAR = 12
REPORTS_SECONDS = 2


def names(count):
    return [f"rack{number // RACK:03}-n{number % RACK:02}" for number in range(count)]


def sent(**content):
    return ssh.MARK + json.dumps({"format": 1, **content}).encode()


def status_of(node, containers=CONTAINERS):
    """Each holds a random quarter of the images, so that the node sets are ragged."""
    chance = random.Random(node)
    item = {
        "name": "pyxis_dev",
        "path": "/raid/enroot/user-1500/pyxis_dev",
        "uid": 1500,
        "job": None,
        "reason": "unused for 2d; goes after 7d",
        "scope": "named",
        "overlay": True,
        "source": None,
        "bytes": 1 << 30,
        "layers": None,
        "last_use": time.time(),
        "goes": False,
        "waits_for": [],
        "kept_until": None,
        "held_back": False,
        "held_by": "idle",
    }
    images = [
        item | {"kind": "image", "source": f"/images/{n}.sqsh"}
        for n in chance.sample(range(IMAGES), IMAGES // 4)
    ]
    used = chance.randrange(100)
    return sent(
        items=[
            each
            | {"owner": f"user{chance.randrange(300)}", "due": time.time() + chance.uniform(60, 7 * 86400)}
            for each in images + [item | {"kind": "container"}] * containers
        ],
        filesystems=[
            {
                "mount": "/raid",
                "used_bytes": used,
                "free_bytes": 100 - used,
                "used_inodes": 1,
                "free_inodes": 99,
                "full": False,
            }
        ],
        time=time.time(),
        ram_bytes=0,
        last_good_sweep=time.time(),
        disabled=False,
        warnings=[],
        mode="enforce",
        versions={},
        cluster_sha256="0" * 64,
        enforce=None,
        version=chance.choices(["2", "1"], [99, 1])[0],
    )


def log_of(node):
    """One job's ten steps, and a line that no other node has."""
    chance = random.Random(node)
    made = [
        events.entry("service", 1, 7, "made", f"pyxis_7.{step}", "overlay", chance.random())
        for step in range(10)
    ]
    return sent(events=[*made, events.entry("sweep", 1, None, "removed", f"pyxis_{node}", "idle", 0)])


def folding(count, simulate, read, show):
    replies = {node: ssh.Capture(0, bytearray(simulate(node))) for node in names(count)}

    def work():
        began = time.process_time()
        found = contents(understand(node, reply, read) for node, reply in replies.items())
        with redirect_stdout(io.StringIO()):
            show(found)
        assert len(found) == count
        return time.process_time() - began

    return work


def calls(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def asking(count, directory):
    command = [sys.executable, "-m", "enroot_lifecycle", "status", "--nodes", hosts.fold(names(count))]

    def work():
        began = children_seconds()
        printed = run(*command, env={"PATH": PATH, "CLUSTERSHELL_CFGDIR": directory}).stdout
        assert f"{count} of {count} nodes answered, containers {count * CONTAINERS}," in printed
        return children_seconds() - began

    return work


def many_nodes():
    for what, *way in (
        (
            "status",
            status_of,
            status.read,
            lambda seen: print_table([*status.rows(seen)]) or print_table(status.containers(seen)),
        ),
        ("log", log_of, log.read, lambda logs: print(*log.lines(logs))),
    ):
        works = [folding(count, *way) for count in (100, 1000, 10_000)]
        hundred, thousand, more = medians(5, *works)
        result(f"Folding `{what}` of 1,000 nodes", thousand, "100 nodes", hundred, LINEAR)
        # At this size the time also depends on the processor's caches, so the target is on the work done.
        result(f"Folding `{what}` of 10,000 nodes", more, "1,000 nodes", thousand, 0)
        result("Function calls for that", calls(works[2]), "1,000 nodes", calls(works[1]), LINEAR, "")
    with tempfile.TemporaryDirectory() as directory:
        for node in names(1000):
            Path(directory, node).write_bytes(status_of(node))
        # The host is ssh's last argument but one.
        Path(directory, "ssh").write_text(f'shift $(($# - 2)); read -r _; exec cat {directory}/"$1"\n')
        Path(directory, "clush.conf").write_text(f"[Main]\nssh_path: /bin/sh {directory}/ssh\n")
        hundred, thousand = medians(3, asking(100, directory), asking(1000, directory))
        result("`status --nodes` whole, 1,000 nodes", thousand, "100 nodes", hundred, LINEAR)


def from_reports():
    """Root's part at its largest: full logs, a year of savings, and a job that ran on every node."""
    now, chance = time.time(), random.Random(0)
    hours = range(int(now) - savings.KEPT_SECONDS, int(now), 3600)
    rows = savings.merged(
        ([t, 9, 8, 0, chance.random(), chance.random(), 1 << 35, 1 << 30] for t in hours), now
    )
    logged = [
        events.entry("service", 1500, job, action, f"pyxis_{job}.{step}", "overlay on /images/a.sqsh", 0.1)
        for job in range(1, 300)
        for step in range(10)
        for action in ("made", "removed", "emptied")
    ]
    with tempfile.TemporaryDirectory() as directory:
        # One copy in memory serves for all.
        (log_file := Path(directory, "log")).write_bytes(reports.encode() + publish._last_lines(logged))
        Path(cluster := f"{directory}/cluster.toml").write_text(f'[paths]\nreports = "{directory}"\n')
        for node in names(1000):
            (part := Path(directory, "0", node)).mkdir(parents=True)
            (part / reports.STATUS).write_bytes(status_of(node, 40).removeprefix(ssh.MARK))
            (part / reports.SAVINGS).write_bytes(reports.encode(rows=rows))
            (part / reports.LOG).hardlink_to(log_file)

        def reading(words, expected):
            def work():
                began = children_seconds()
                command = [
                    sys.executable,
                    "-m",
                    "enroot_lifecycle",
                    *words,
                    "--reports",
                    "--cluster",
                    cluster,
                ]
                assert (
                    expected in run(*command, env={"PATH": f"{directory}:{PATH}", "SLURM_CONF": conf}).stdout
                )
                return children_seconds() - began

            return work

        # scontrol folds the names, for which it calls no controller. The job is one that Slurm has forgotten.
        Path(conf := f"{directory}/slurm.conf").write_text("ClusterName=bench\nSlurmctldHost=localhost\n")
        for name in ("squeue", "sacct"):
            Path(directory, name).symlink_to("/bin/false")
        for words, expected in (
            (["status"], "1000 of 1000 nodes answered, containers 40000,"),
            (["savings", "--since=366d"], "89%"),
            (["log", "--job=290"], "pyxis_290.9 on rack000-n[00-17],"),
        ):
            [seconds] = medians(3, reading(words, expected))
            result(
                f"CPU for `{words[0]}` from 1,000 nodes' reports", seconds, "the limit", REPORTS_SECONDS, 1
            )
