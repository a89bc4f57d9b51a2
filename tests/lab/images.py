"""Small container images that enroot and Pyxis can start."""

import shutil
import subprocess
from pathlib import Path

DIRECTORIES = ("bin", "dev", "etc", "home", "mnt", "proc", "root", "run", "sys", "tmp", "var")
# enroot makes a missing mount point at mode 000, and with findutils 4.10 it then cannot save the container.
DIRECTORIES += ("var/lock", "var/run")
FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/sh\n",
    "etc/group": "root:x:0:\n",
    "etc/fstab": "",
    "etc/environment": "PATH=/bin\n",
    "etc/rc": '[ $# -gt 0 ] || set -- /bin/sh\nexec "$@"\n',
}


def busybox_tree(path: Path) -> Path:
    """Make a root file system at `path` from the machine's busybox, which must be a static build."""
    busybox = shutil.which("busybox")
    if busybox is None:
        raise FileNotFoundError("busybox is not installed")
    for directory in (path, *(path / name for name in DIRECTORIES)):
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o755)
    (path / "tmp").chmod(0o1777)
    for name, text in FILES.items():
        (path / name).write_text(text)
        (path / name).chmod(0o644)
    shutil.copy(busybox, path / "bin/busybox")
    for applet in subprocess.check_output([busybox, "--list"], text=True).split():
        if applet != "busybox":
            (path / "bin" / applet).symlink_to("busybox")
    return path


def squash(tree: Path, image: Path, *options: str, all_root: bool = True) -> Path:
    """Pack `tree` as `image`. An image that is already there is overwritten in place."""
    owner = ["-all-root"] if all_root else []
    options = options or ("-Xcompression-level", "1")  # the default level takes five times as long
    command = ["mksquashfs", str(tree), str(image), "-noappend", "-quiet", "-no-progress", *owner, *options]
    subprocess.run(command, check=True)
    image.chmod(0o644)
    return image
