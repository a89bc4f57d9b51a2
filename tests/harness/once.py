"""What is costly to build and the same for every test: one worker builds it, and all use it."""

import fcntl
import os
import shutil
from contextlib import closing, contextmanager
from pathlib import Path

from lab.images import busybox_tree, squash
from lab.workspace import Workspace

VARIABLE = "ENROOT_LIFECYCLE_TEST_BUILDS"


@contextmanager
def keeping_builds():
    """Gives this process, and the workers that it starts, a directory that every lab's users can see."""
    with closing(Workspace()) as workspace:
        os.environ[VARIABLE] = str(workspace.path)
        yield


def built_once(name, build):
    """The directory that `build(directory)` has filled in this run."""
    top = Path(os.environ[VARIABLE])
    directory, done = top / name, top / f"{name}.done"
    with open(top / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            directory.chmod(0o755)
            build(directory)
            done.touch()
    return directory


def copy_of_busybox(image):
    """The image of an unchanged `busybox_tree`."""
    built = built_once("busybox", lambda top: squash(busybox_tree(top / "tree"), top / "image.sqsh"))
    return Path(shutil.copy(built / "image.sqsh", image))
