"""Process 1 of a host. It builds the host's file systems, then lives until its standard input ends.

Usage: python -m lab.init HOSTNAME SCRATCH [PID_OF_THE_LOGIN_HOST [NAMESPACE DISK...]]

After a reboot, NAMESPACE is a descriptor of the last boot's mounts, and each DISK is taken from there.
"""

import os
import signal
import socket
import sys
from pathlib import Path

from lab import installed, linux, sandbox
from lab.users import USERS

OVERLAID = (Path("/usr/share"), Path("/usr/local"), Path("/usr/libexec"), Path("/opt"))
# Not overlays: an overlay cannot hold the upper layer of another, and containers here need one.
NODE_LOCAL = ("/var/lib", "/var/cache", "/var/spool", "/var/log", "/mnt", "/mnt/local")
RANDOM = Path("/proc/sys/kernel/random")
DAEMON_DIRECTORIES = ("/run/munge", "/var/lib/munge", "/var/log/munge", "/var/log/slurm", "/var/spool/slurm")


def mount_cluster_wide(scratch: Path) -> None:
    sandbox.replace_etc(scratch)
    for directory in filter(Path.is_dir, OVERLAID):
        sandbox.overlay(directory, scratch)
    enroot_settings = installed.enroot_conf().parent
    if not any(enroot_settings.is_relative_to(directory) for directory in ("/etc", *OVERLAID)):
        sandbox.overlay(enroot_settings, scratch)
    linux.mount_tmpfs("/home")
    for user in USERS:
        user.home.mkdir(0o700)
        os.chown(user.home, user.uid, user.gid)


def mount_node_local(kept: dict[str, int]) -> None:
    linux.mount("proc", "/proc", "proc")
    sandbox.replace_run()
    sandbox.replace_dev()
    linux.mount_tmpfs("/tmp", 0o1777)
    for directory in sorted({*NODE_LOCAL, *kept}):
        if directory in kept:
            linux.attach(kept[directory], directory)
        else:
            linux.mount_tmpfs(directory)
    for directory in DAEMON_DIRECTORIES:
        os.makedirs(directory, exist_ok=True)
    if kept:
        Path("/run/boot_id").write_text((RANDOM / "uuid").read_text())
        linux.mount("/run/boot_id", RANDOM / "boot_id", flags=linux.MS_BIND)


def main(hostname: str, scratch: str, login_pid: str | None = None, last_boot: str = "", *disks: str) -> None:
    os.umask(0o022)
    kept = {}
    if last_boot:
        kept = linux.copy_mounts(int(last_boot), {*NODE_LOCAL, *disks})
        os.close(int(last_boot))
    os.chdir("/")
    if login_pid is None:
        linux.unshare("net")
    else:
        linux.join(int(login_pid), "net", "mnt")
    linux.unshare("uts", "ipc")
    socket.sethostname(hostname)
    with sandbox.new_mount_namespace():
        if login_pid is None:
            mount_cluster_wide(Path(scratch))
        mount_node_local(kept)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the orphans for us
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
