"""What makes Debian a cluster of one node, with its own file server."""

import shutil
import subprocess

from harness import squashfuse
from lab import config, installed
from lab.images import busybox_tree, squash
from lab.users import GROUPS, USERS

VENV = "/opt/enroot-lifecycle/venv"
# An address of its own, so that the server can vanish as one does whose cable is pulled.
SERVER = "192.0.2.2"
WORK = "/work"
IMAGE = "/images/busybox.sqsh"
# Two of enroot's programs need theirs for an import.
CAPABILITIES = "--xattrs-include=security.capability"
SLURM_CONF = config.SLURM_CONF | {
    "SlurmctldHost": "node(127.0.0.1)",
    "StateSaveLocation": "/var/lib/slurm/slurmctld",
    "SlurmdSpoolDir": "/var/lib/slurm/slurmd",
    "ProctrackType": "proctrack/cgroup",
    "TaskPlugin": "task/cgroup",
    "SelectTypeParameters": "CR_CPU_Memory",
    "DefMemPerCPU": 128,
    "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
    "SchedulerType": "sched/builtin",
    "PrologFlags": "Alloc,DeferBatch,Contain",
    "MessageTimeout": 10,
    "JobRequeue": 0,
    "NodeName": "node NodeAddr=127.0.0.1 CPUs=16 RealMemory=4096",
    "PartitionName": "main Nodes=ALL Default=YES",
}
MOUNT_OPTIONS = "vers=4.2,hard,x-systemd.requires=nfs-server.service,x-systemd.requires=site-network.service"
FILES = {
    "etc/hostname": "node\n",
    "etc/hosts": "127.0.0.1 localhost node\n",
    "etc/resolv.conf": "",
    "etc/exports": "/srv 192.0.2.0/24(rw,root_squash,no_subtree_check)\n",
    "etc/nfs.conf.d/site.conf": "[nfsd]\nthreads=2\ngrace-time=10\n",
    "etc/fstab": "".join(f"{SERVER}:/srv/{name} /{name} nfs {MOUNT_OPTIONS}\n" for name in ("home", "site")),
    "etc/slurm/slurm.conf": "".join(f"{key}={value}\n" for key, value in SLURM_CONF.items()),
    "etc/slurm/cgroup.conf": "ConstrainRAMSpace=yes\nConstrainSwapSpace=yes\nConstrainDevices=yes\n",
    "etc/slurm/job_container.conf": "AutoBasePath=true\nBasePath=/var/lib/slurm/jobs\n",
    # slurmstepd ignores the request to stop, so a reboot under a live job waits this long.
    "etc/systemd/system.conf.d/site.conf": "[Manager]\nDefaultTimeoutStopSec=15s\n",
    "etc/systemd/system/site-network.service": f"""\
[Unit]
DefaultDependencies=no
Before=network.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=ip link add lab0 up type dummy
ExecStart=ip address add 192.0.2.1/24 dev lab0
ExecStart=ip address add {SERVER}/32 dev lab0
""",
}
SET_UP = "\n".join(
    [
        f"tar -xf /dev/vdb -C / --no-overwrite-dir --no-same-owner {CAPABILITIES}",
        f"mkdir -p /srv/home /srv/site /site /etc/slurm/prolog.d /etc/slurm/epilog.d; mkdir -m 1777 {WORK}",
        *(f"groupadd --gid {gid} {name}" for name, gid in GROUPS.items()),
        *(
            f"useradd --uid {u.uid} --gid {u.gid} --groups '{','.join(map(str, u.groups))}' {u.name}\n"
            f"install -d -o {u.uid} -g {u.gid} -m 700 /srv{u.home}"
            for u in USERS
        ),
        "systemctl daemon-reload",
        "systemctl restart nfs-server",
        "systemctl start home.mount site.mount slurmctld",
        "systemctl start slurmd",
    ]
)


def write_archive(archive, product):
    """`product` is the `bin` directory of a virtual environment, whose bytecode pip has compiled."""
    root = archive.with_suffix("")

    def place(path):
        (file := root / str(path).lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        return file

    shutil.copytree(product.parent, place(VENV), symlinks=True)
    command = place(f"{VENV}/bin/enroot-lifecycle")
    command.write_text(command.read_text().replace(str(product.parent), VENV))
    place("/usr/local/bin/enroot-lifecycle").symlink_to(f"{VENV}/bin/enroot-lifecycle")
    squash(busybox_tree(place("/images/tree")), place(IMAGE), "-noD", "-noF")
    if plugin := installed.pyxis_plugin():
        for path in (*_enroots_files(), plugin):
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, place(path))
        place("/etc/slurm/plugstack.conf").write_text(f"required {plugin} {config.PLUGSTACK}\n")
    place(installed.enroot_conf()).write_text(
        f"{config.ENROOT_CONF}ENROOT_ALLOW_HTTP y\nENROOT_ROOTFS_WRITABLE y\n"
    )
    if squashfuse.find():
        squashfuse.copy_to(root / "opt/squashfuse")
        place("/usr/local/bin/squashfuse_ll").symlink_to("/opt/squashfuse/bin/squashfuse_ll")
    for path, text in FILES.items():
        place(path).write_text(text)
    subprocess.run(["tar", "-cf", archive, "--mode=go-w", CAPABILITIES, "-C", root, "."], check=True)
    shutil.rmtree(root)


def _enroots_files():
    enroot = installed.enroot()
    helpers = (path for path in enroot.parent.glob("enroot-*") if "lifecycle" not in path.name)
    return [enroot, *helpers, enroot.parent.parent / "lib/enroot", installed.enroot_conf().parent]
