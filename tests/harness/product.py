"""The product as an admin gets it: built into a wheel, and installed outside the checkout."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from enroot_lifecycle.config import file
from enroot_lifecycle.setup import tree
from enroot_lifecycle.store import layout
from lab import installed

WRAPPER_DIRECTORY = "/usr/libexec/enroot-lifecycle/bin"
PUBLIC_WRAPPER = "/usr/local/bin/enroot"
STORE = "/var/lib/enroot/.enroot-lifecycle-store"
CHECKOUT = Path(__file__).resolve().parents[2]
# Ordinary users must be able to run it, and the lab's nodes to see it.
SYSTEM_PYTHON = "/usr/bin/python3"


def install_product(venv, *more):
    make_venv(venv, CHECKOUT, *more)


def make_venv(venv, *wanted):
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", venv], check=True, umask=0o022)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    result = subprocess.run(
        [*pip, "install", "--quiet", "--disable-pip-version-check", *wanted],
        capture_output=True,
        text=True,
        umask=0o022,
    )
    assert result.returncode == 0, result.stderr


@contextmanager
def installed_product(*more):
    """Yields the `bin` directory of a throwaway virtual environment."""
    with tempfile.TemporaryDirectory(prefix="enroot-lifecycle-", dir="/var/tmp") as directory:
        venv = Path(directory)
        venv.chmod(0o755)
        install_product(venv, *more)
        yield venv / "bin"


def toml(sections):
    def value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{key} = {value(inner)}" for key, inner in item.items()) + "}"
        if isinstance(item, list):
            return "[" + ", ".join(map(value, item)) + "]"
        return json.dumps(str(item) if isinstance(item, Path) else item, ensure_ascii=False)

    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {value(item)}\n" for key, item in keys.items() if item is not None)
        for name, keys in sections.items()
    )


def deploy(lab, product, **sections):
    """Render the hooks and put them in place."""
    (cluster := lab.path(None, "/run/cluster.toml")).write_text(toml(sections))
    tree.write_tree(rendered_by(product, cluster), lab.path(None, "/"))
    lab.run(["ln", "-sf", product / "enroot-lifecycle", "/usr/local/bin/"])


def rendered_by(product, cluster):
    """What the installed `render` gives. Starting it would take half as long as starting a lab."""
    [package] = product.parent.glob("lib/*/site-packages/enroot_lifecycle")
    with patch.object(sys, "executable", str(product / "python")), patch.object(tree, "PACKAGE", package):
        return tree.render(file.load(str(cluster)))


def serve(lab, product, **sections):
    """Also put the wrapper where `install` does, and start the service on every node."""
    deploy(lab, product, **sections | {"enroot": {"wrapper": True}})
    place_wrapper(lab)
    for node in lab.nodes:
        lab.start_service(node)


def place_wrapper(lab):
    if installed.enroot() == Path(PUBLIC_WRAPPER):
        lab.set_slurmd_path(f"{WRAPPER_DIRECTORY}:{installed.PATH}")
    else:
        lab.run(["install", f"{WRAPPER_DIRECTORY}/enroot", PUBLIC_WRAPPER])


def remove_wrapper(lab):
    """From slurmd's sight, so that steps run as on stock."""
    if installed.enroot() == Path(PUBLIC_WRAPPER):
        lab.set_slurmd_path(installed.PATH)
    else:
        lab.run(["rm", "-f", PUBLIC_WRAPPER])


def network_directory(lab):
    """`lab.shared` looks like a node's own disk. This one does not, and each host has its own mount of it."""
    if not (exported := lab.shared / "exported").exists():
        exported.mkdir()
        exported.chmod(0o1777)
        # The hosts have one boot id, so each expects to see the others' locks.
        bindfs = "bindfs --multithreaded --enable-lock-forwarding"
        for node in (None, *lab.nodes):
            lab.run(["sh", "-c", f"mkdir -p /mnt/nfs && {bindfs} {exported} /mnt/nfs >/dev/null 2>&1"], node)
    return "/mnt/nfs"


def store_on(lab, node, place=STORE):
    """The path by which root reaches the node's store: beneath its cover, if it has one."""
    if not (seen := lab.path(node, place)).exists():
        return place
    bind = layout.bind_of(seen.stat())
    return bind if lab.path(node, f"{bind}/v2").exists() else place


def entries_on(lab, node):
    return sorted(lab.path(node, store_on(lab, node)).glob("v2/images/image.*"))


def leftovers(lab, node):
    """What is left of jobs on a node with the default paths; the store's entries outlive them."""
    patterns = [
        "/var/lib/enroot/user-*/*",
        f"{store_on(lab, node)}/*/*/[!iu]*",
        f"{layout.MOUNTS}/*",
        "/var/lib/enroot-lifecycle/users/*/[0-9]*",
    ]
    found = [path.name for pattern in patterns for path in lab.path(node, "/").glob(pattern[1:])]
    mounted = lab.run(["findmnt", "-rno", "TARGET"], node).stdout.split()
    return found + [point for point in mounted if "/overlay." in point or "/image." in point]


def logged(lab, node, job, action):
    log = lab.run(["enroot-lifecycle", "log", "--json", "--job", job], node).stdout
    return [event for event in json.loads(log)["events"] if event["action"] == action]


def once_made(script):
    """The prolog waits only a second for the service. A step would wait for the rest, and so must this."""
    marker = "/var/lib/enroot-lifecycle/users/$(id -u)/$SLURM_JOB_ID.pending"
    return f"for _ in $(seq 300); do [ -e {marker} ] || break; sleep 0.1; done; {script}"


def start_job(lab, script, *options, **who):
    """Submit a job that runs the script and then waits for `finish_job`."""
    waiting = "touch ready-$SLURM_JOB_ID\nuntil [ -e finish-$SLURM_JOB_ID ]; do sleep 0.1; done\n"
    job = lab.sbatch(f"set -e\n{script}\n{waiting}", *options, **who)
    ready = lab.shared / f"ready-{job}"
    lab.until(
        lambda: ready.exists() or (not lab.has_steps(job) and lab.state(job) == "FAILED"),
        f"job {job} to start",
    )
    assert lab.state(job) == "RUNNING", lab.output(job)
    return job


def finish_job(lab, job):
    (lab.shared / f"finish-{job}").touch()
    assert lab.wait(job) == "COMPLETED", (lab.output(job), lab.syslog("n1"), lab.slurmd_log("n1"))
