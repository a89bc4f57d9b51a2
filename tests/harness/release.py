"""An earlier release, taken from the history and run on a Site."""

import shutil
import subprocess
import sys

import pytest

from enroot_lifecycle.config.resources import PACKAGE
from harness.product import CHECKOUT
from harness.site import PATH, run


class Release:
    """The released package, installed on a site, and the hooks that it rendered."""

    def __init__(self, site, source):
        self.site, self.top = site, shutil.copytree(source, site.root / "release")
        self.environment = {"PATH": PATH, "PYTHONPATH": str(self.top / "src")}
        self.render()

    def cli(self, *arguments):
        command = [sys.executable, "-m", "enroot_lifecycle", *arguments, "--cluster", self.site.cluster]
        return run(*command, env=self.environment)

    def render(self):
        self.cli("render", "--out", self.top / "out")

    def start(self, hook, *arguments):
        path = self.top / f"out/etc/slurm/{hook}.d/50-enroot-lifecycle"
        return self.site.spawn(path, env=self.site.environment(*arguments), stderr=subprocess.STDOUT)

    def prolog(self, *arguments):
        self.site.wait(self.start("prolog", *arguments))

    def epilog(self, *arguments):
        self.site.wait(self.start("epilog", *arguments))

    def sweep(self):
        self.cli("sweep", "--node", "n1")

    def upgrade(self):
        """As a package manager does it: new code in the old place, and the hooks as they were."""
        shutil.rmtree(package := self.top / "src/enroot_lifecycle")
        shutil.copytree(PACKAGE, package)


def checked_out(commit, top):
    if not shutil.which("git"):
        pytest.skip("git is not installed, and the released source comes from the history")
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
    if run(*git, "cat-file", "-e", f"{commit}^{{commit}}", check=False).returncode:
        pytest.skip(f"commit {commit} is not here: this is a shallow clone, or no clone")
    run(*git, "archive", "--output", top / "tar", commit)
    (tree := top / "tree").mkdir()
    run("tar", "--extract", "--no-same-permissions", "--file", top / "tar", "--directory", tree)
    run(sys.executable, "-m", "compileall", "-q", tree / "src")
    return tree
