"""Usage: make bench [ONLY="PART ..."], where the parts are named below."""

import os
import sys
import tempfile
from functools import cache
from pathlib import Path

from bench import (
    fleet,
    hooks,
    large_image,
    real_files,
    real_layers,
    registry,
    releases,
    squash_options,
    steps,
    sweeps,
    unchanged,
)
from bench.tools import MISSED, build_images, build_small_files
from harness.product import installed_product
from lab import linux, sandbox
from lab.cluster import missing, pyxis_plugin

NEED_PYXIS = "unchanged", "service-down", "first-use", "steps", "site-cache", "team-cache"
NEED_PYXIS += "large-first-use", "large-warm", "saves", "versions", "layers", "layers-warm", "releases"

if missing():
    sys.exit(f"The benchmarks need the lab: {missing()}")
os.umask(0o022)
with (
    tempfile.TemporaryDirectory(dir="/var/tmp") as directory,
    tempfile.TemporaryDirectory(dir="/var/tmp") as disk,
    installed_product() as product,
):
    sandbox.enter(scratch := Path(directory))
    linux.mount_tmpfs(scratch)
    # IMAGES names a directory on a disk that keeps them from run to run.
    (kept := Path(os.environ.get("IMAGES", disk))).chmod(0o755)
    images = cache(lambda: build_images(kept, [sys.executable, "-m", "pip", "--python", product / "python"]))
    tree = cache(lambda: large_image.build_tree(kept, images()[0]))
    parts = {
        "large-first-use": lambda: real_files.first_uses(product, large_image.build_files(tree())),
        "large-warm": lambda: real_files.warm_and_saved(product, large_image.build_files(tree())["default"]),
        "saves": lambda: real_files.saved_without_copies(product, tree()),
        "versions": lambda: real_files.versions_and_scale(product, images()[2]),
        "layers": lambda: real_layers.pulls(product, real_layers.fill_registry(tree())),
        "layers-warm": lambda: real_layers.later_steps(
            product, real_layers.fill_registry(tree()), images()[1]
        ),
        "releases": lambda: releases.compare(product, images()[1]),
        "hooks": lambda: hooks.without_a_container(product),
        "containers": lambda: hooks.with_containers(product, *images()[1:]),
        "deleting": lambda: sweeps.deleting(product, images()[1]),
        "epilogs": lambda: hooks.many_epilogs(product, images()[2]),
        "unchanged": lambda: unchanged.from_the_store(product, *images()[1:], build_small_files(kept)),
        "service-down": lambda: unchanged.with_the_service_down(
            product, images()[1], build_small_files(kept)
        ),
        "first-use": lambda: unchanged.never_seen(product, images()[1]),
        "steps": lambda: steps.from_a_file(product, images()[1]),
        "site-cache": lambda: registry.from_the_sites_cache(product, images()[0]),
        "team-cache": lambda: registry.from_a_teams_cache(product, images()[0]),
        "planning": lambda: sweeps.planning(product),
        "fleet": fleet.many_nodes,
        "reports": fleet.from_reports,
        "options": lambda: squash_options.compare(images()[0]),
    }
    print("| Work | Ours | Peer | Ratio | Target | |\n|---|---|---|---|---|---|")
    try:
        for name in sys.argv[1:] or parts:
            if name in NEED_PYXIS and not pyxis_plugin():
                print(f"{name}: skipped, since enroot and Pyxis are not installed")
            else:
                parts[name]()
    finally:
        linux.detach(scratch)
sys.exit(bool(MISSED))
