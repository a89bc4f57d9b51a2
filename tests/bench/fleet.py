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
from enroot_lifecycle.cli.common import print_table
from enroot_lifecycle.fleet import hosts, log, ssh, status
from enroot_lifecycle.fleet.answers import contents, understand
from enroot_lifecycle.state import events
from harness.site import PATH, run

RACK, IMAGES, CONTAINERS = 18, 40, 10
# Ten times the nodes, with a fifth to spare for noise.
LINEAR = 12


def names(count):
    return [f"rack{number // RACK:03}-n{number % RACK:02}" for number in range(count)]


def sent(**content):
    return ssh.MARK + json.dumps({"format": 1, **content}).encode()


def status_of(node):
    """Each holds a random quarter of the images, so that the node sets are ragged."""
    chance = random.Random(node)
    item = {"name": "pyxis_dev", "bytes": 1 << 30, "goes": False, "reason": "unused for 2d; goes after 7d"}
    images = [
        item | {"kind": "image", "source": f"/images/{n}.sqsh"}
        for n in chance.sample(range(IMAGES), IMAGES // 4)
    ]
    used = chance.randrange(100)
    return sent(
        items=images + [item | {"kind": "container"}] * CONTAINERS,
        filesystems=[
            {
                "mount": "/raid",
                "used_bytes": used,
                "free_bytes": 100 - used,
                "used_inodes": 1,
                "free_inodes": 99,
            }
        ],
        ram_bytes=0,
        last_good_sweep=time.time(),
        disabled=False,
        warnings=[],
        mode="enforce",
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
        ("status", status_of, status.read, lambda seen: print_table(list(status.rows(seen)))),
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
