"""What a node runs, in the terms by which `status` tells it from its peers.

The hooks, the service and the command each load the package, so an upgrade can leave them apart.
"""

import re
import shlex
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from enroot_lifecycle.config.file import Cluster
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision import client
from enroot_lifecycle.setup import manifest
from enroot_lifecycle.site import rooted
from enroot_lifecycle.site.site_hooks import OUR_NAME
from enroot_lifecycle.text import digest

SECONDS = 10
# It looks where a hook does, in the same order.
ASK = """
import site, sys
sys.path += filter(None, sys.argv[1:])
site.main()
from importlib.metadata import version
print(version("enroot-lifecycle"))
"""


def variable(hook: str, name: str) -> tuple[str, int] | None:
    """The value and the line of one of the variables at the top of a hook's text."""
    match = re.search(rf"^{name}=(.*)", hook, re.MULTILINE)
    try:
        return ("".join(shlex.split(match[1])), hook.count("\n", 0, match.start()) + 1) if match else None
    except ValueError:
        return None


def of_hook(hook: str) -> str | None:
    """None if it is no hook of ours, or cannot load the package."""
    python, packages = variable(hook, "python"), variable(hook, "packages")
    if python and packages:
        with suppress(OSError, Failure):
            ran = programs.run([python[0], "-I", "-S", "-c", ASK, packages[0]], Deadline(SECONDS))
            return ran.output.strip()
    return None


def _of_hooks() -> str | None:
    root, paths = Path("/"), [f"/etc/slurm/prolog.d/{OUR_NAME}"]
    with suppress(OSError, Failure):
        paths[:0] = [path for path in manifest.read(root).files if path.endswith(f"/{OUR_NAME}")]
    for path in paths:
        with suppress(OSError, Failure):
            if found := of_hook(rooted.read_text(root, path)):
                return found
    return None


def identity(cluster: Cluster) -> dict[str, Any]:
    """A part that is not there, or does not answer, has None for its version."""
    command, service = version("enroot-lifecycle"), None
    with suppress(client.Unserved):
        service = client.ping() if cluster.settings.enroot.wrapper else None
    return {
        "version": command,
        "versions": {"command": command, "hooks": _of_hooks(), "service": service},
        "mode": cluster.settings.cleanup.mode,
        # Of the text and not of the settings, so that two releases agree on one file.
        "cluster_sha256": digest(cluster.text, 64),
    }
