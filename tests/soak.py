"""`make soak`: hundreds of real jobs, with jobs, hooks and daemons cut off, under a constant sweep."""

import json
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil

from harness.product import deploy, installed_product, leftovers
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import USERS

AT_ONCE = 16
SCRIPT = """
cd /var/lib/enroot/user-$(id -u) || exit
own=pyxis_$SLURM_JOB_ID.4294967291
# If the prolog was killed before it wrote the record, a sweep would take these for named containers.
if ls /var/lib/enroot-lifecycle/users/$(id -u)/$SLURM_JOB_ID.*.live; then
    own="$own pyxis_llm_$SLURM_JOB_ID pyxis_$SLURM_JOB_ID.0"
fi
for name in $own; do mkdir -p $name/etc && touch $name/etc/passwd $name/.lock; done
cd {shared}
if [ -e /var/lib/enroot/user-$(id -u)/pyxis_main_$SLURM_JOB_ID ]; then
    own="$own pyxis_main_$SLURM_JOB_ID"
    echo made
    {step}
fi
for turn in $(seq {turns}); do
    sleep 0.2
    for name in $own; do [ -e /var/lib/enroot/user-$(id -u)/$name/etc/passwd ] || echo "LOST $name"; done
done
"""


def kill_a_hook(product):
    """Slurm drains a node whose hook it sees die, so this kills what does the work: the hook's Python."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[:3] == [str(product / "python"), "-I", "-S"]:
                process.send_signal(signal.SIGKILL)
                return True
    return False


def restart_slurmd(lab, node):
    """Between launches: whatever the hooks do, Slurm drains a node that misses its request for a prolog."""
    lab.run(["scontrol", "update", "PartitionName=main", "State=DOWN"])
    lab.until(lambda: "Prolog" not in lab.run(["squeue", "-h", "-o", "%r"]).stdout, "the prologs to end")
    lab.restart_slurmd(node)
    lab.run(["scontrol", "update", "PartitionName=main", "State=UP"])


def soak(lab, product, total):
    chance, done, stop = random.Random(1), Counter(), threading.Event()
    deploy(
        lab,
        product,
        cleanup={"min_age": "0s"},
        precreate={"trusted_image_dirs": ["/opt/images"]},
        store={"idle_after": "5s"},
    )
    image = squash(busybox_tree(lab.shared / "tree"), lab.shared / "image.sqsh")
    lab.run(["install", "-D", "-m644", image, "/opt/images/image.sqsh"])

    def sweep(node):
        report = json.loads(lab.run(["enroot-lifecycle", "sweep", "--json"], node, check=False).stdout)
        done.update(sweeps=1, swept=sum(entry["kind"] == "container" for entry in report["removed"]))

    def sweep_throughout():
        while not stop.is_set():
            for node in lab.nodes:
                sweep(node)

    def queue(*options):
        return lab.run(["squeue", "-h", "-o", "%A", *options]).stdout.split()

    sweeper = threading.Thread(target=sweep_throughout)
    sweeper.start()
    jobs, requeued = [], set()
    try:
        while (len(jobs) < total or queue()) and "drain" not in str(lab.node_states()):
            # Slurm holds a requeued job back for two minutes.
            for job in requeued.intersection(queue("--states=PD")):
                lab.run(["scontrol", "update", f"JobId={job}", "StartTime=now+2"], check=False)
                requeued.remove(job)
            if len(jobs) == total or len(queue()) >= AT_ONCE:
                time.sleep(0.1)
                continue
            step = "srun -N1 --container-name=main_$SLURM_JOB_ID:no_exec true" * (
                lab.pyxis and chance.random() < 0.2
            )
            request = chance.choice(["none", f"enroot:main={image}", "enroot:main=/opt/images/image.sqsh"])
            script = SCRIPT.format(shared=lab.shared, step=step, turns=chance.randint(1, 10))
            options = [f"--nodes={chance.choice([1, 1, 2])}", f"--comment={request}", "--open-mode=append"]
            jobs.append(lab.sbatch(script, *options, user=chance.choice(USERS)))
            mishap = chance.random()
            if mishap < 0.15 and (running := queue("--states=R")):
                what, job = (
                    ("cancels", chance.choice(running))
                    if mishap < 0.08
                    else ("requeues", chance.choice(running))
                )
                command = ["scancel"] if what == "cancels" else ["scontrol", "requeue"]
                if lab.run([*command, job], check=False).returncode == 0:
                    done[what] += 1
                    requeued |= {job} if what == "requeues" else set()
            elif mishap < 0.17:
                restart_slurmd(lab, chance.choice(lab.nodes))
                done["slurmd restarts"] += 1
            elif mishap < 0.5:
                done["killed hooks"] += kill_a_hook(product)
    finally:
        stop.set()
        sweeper.join()
    for node in lab.nodes:
        sweep(node)
    done.update(jobs=len(jobs), pre_created=sum("made\n" in lab.output(job) for job in jobs))
    print(", ".join(f"{count} {what.replace('_', '-')}" for what, count in sorted(done.items())))
    return {
        "lost": [line for job in jobs for line in lab.output(job).splitlines() if "LOST" in line],
        "leaked": [name for node in lab.nodes for name in leftovers(lab, node)],
        "not idle": [node for node, state in lab.node_states().items() if state != "idle"],
        "bugs": [line for node in lab.nodes for line in lab.syslog(node) if "internal error" in line],
    }


if __name__ == "__main__":
    os.umask(0o022)
    with installed_product() as product, Lab() as lab:
        faults = soak(lab, product, int(sys.argv[1]) if sys.argv[1:] else 500)
    for kind, found in faults.items():
        print(f"{kind}: {len(found)}", *found[:20])
    sys.exit(any(faults.values()))
