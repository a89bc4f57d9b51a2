"""The three tiers: unit (any user), node (root) and cluster (the lab)."""

import compileall
import gc
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hypothesis import settings

from harness import squashfuse
from harness.once import built_once, keeping_builds
from harness.product import CHECKOUT, install_product
from lab import features
from lab.cluster import missing, pyxis_plugin

# The shell stays as process 1, to reap orphans.
OWN_PROCESSES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit', "sh"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def skip_unless_required(reason, variable):
    if os.environ.get(variable) == "1":
        pytest.fail(f"{reason}, and {variable}=1", pytrace=False)
    pytest.skip(reason)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.add_cleanup((cleanup := ExitStack()).close)
        cleanup.enter_context(keeping_builds())
        # Ordinary users and the lab's hosts write no bytecode, and would compile all of this at every start.
        for directory in ("src", "tests/lab", "tests/harness"):
            compileall.compile_dir(CHECKOUT / directory, quiet=2)


def pytest_collection_modifyitems(items):
    """A file whose tests share a lab stays on one worker, in order. Any worker takes any other test."""
    sharing = {
        item.path
        for item in items
        for definitions in item._fixtureinfo.name2fixturedefs.values()
        if definitions[-1].scope == "module"
    }
    for item in items:
        if item.path in sharing:
            item.add_marker(pytest.mark.xdist_group(str(item.path)))


def pytest_collection_finish():
    """Spares every test, and every fork of this process, the search of what is loaded by now."""
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """The product looks at every process that it can see, so no worker may see another's."""
    if not missing() and subprocess.run([*OWN_PROCESSES, "true"], capture_output=True).returncode == 0:
        for spec in specs:
            spec.python = shlex.join([*OWN_PROCESSES, sys.executable])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.path.parent.name in ("node", "cluster") and (reason := missing()):
        skip_unless_required(reason, "REQUIRE_TIERS")
    if item.get_closest_marker("pyxis") and not pyxis_plugin():
        skip_unless_required("enroot and Pyxis are not installed", "REQUIRE_PYXIS")
    # An older release is no broken installation, so REQUIRE_PYXIS does not make these failures.
    for feature in (feature for marker in item.iter_markers("pyxis") for feature in marker.args):
        if reason := features.lacking(feature):
            pytest.skip(reason)
    if item.get_closest_marker("lazy") and not squashfuse.find():
        skip_unless_required("squashfuse_ll is missing or too old", "REQUIRE_PYXIS")
    for marker in item.iter_markers("needs"):
        if not shutil.which(marker.args[0]):
            skip_unless_required(f"{marker.args[0]} is not installed", "REQUIRE_TIERS")


@pytest.fixture(scope="session")
def product():
    return built_once("product", install_product) / "bin"
