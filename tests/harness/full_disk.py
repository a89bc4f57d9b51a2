"""Another user's process that takes each block of a lab node's disk as soon as it is free."""

from lab.users import CY

# fallocate stops short of the last few blocks, which only small files get.
FILLER = """
import itertools, os, sys, time
def fill():
    for size in (1 << 26, 1 << 22, 1 << 18, 1 << 12):
        try:
            while True:
                with open(str(next(numbers)), "wb") as file:
                    os.posix_fallocate(file.fileno(), 0, size)
        except OSError:
            pass
numbers = itertools.count()
fill()
print("full", flush=True)
while True:
    time.sleep(0.02)
    if os.statvfs(".").f_bavail:
        fill()
"""


class FullDisk:
    """The disk that holds `directory` is full from now until `free`."""

    def __init__(self, lab, node, directory="/var/lib/enroot"):
        self._lab, self._node, self._place = lab, node, f"{directory}/filler"
        lab.run(["install", "-d", f"--owner={CY.uid}", self._place], node)
        self._process = lab.popen(["/usr/bin/python3", "-c", FILLER], node, CY, cwd=self._place)
        assert self._process.stdout.readline() == "full\n", self._process.stderr.read()

    def free(self):
        self._process.kill()
        self._process.wait()
        self._lab.run(["rm", "-r", self._place], self._node)
