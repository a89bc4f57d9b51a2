"""How a tree differs from what its cluster file renders."""

from pathlib import Path

from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.setup import changes, contents, manifest, placement, public_wrapper, slurmd_path, tree
from enroot_lifecycle.setup.changes import Change
from enroot_lifecycle.setup.manual import MARK
from enroot_lifecycle.site import rooted
from enroot_lifecycle.site.site_hooks import HOOKS


def drift(root: Path, cluster: file.Cluster) -> list[Change]:
    wanted, stale = tree.render(cluster), contents.template_paths()
    if manifest.read(root).files:
        # `install` puts the hooks where the site's slurm.conf finds them.
        if conf := placement.read_conf(root, cluster.settings):
            places = placement.place_hooks(conf, root)
            wanted |= {places[hook].path: wanted.pop(placement.usual_path(hook)) for hook in HOOKS}
        wanted |= public_wrapper.files(root, wanted) | slurmd_path.files(root, cluster.settings)
        stale += slurmd_path.PATHS
        if public_wrapper.is_ours(root):
            stale.append(public_wrapper.PATH)
    found = []
    # Of two spellings of one file, the wanted one holds.
    for path in sorted({rooted.locate(root, path): path for path in [*stale, *wanted]}.values()):
        before, after = changes.read(root, path), wanted.get(path)
        if before == after or (before and not after and MARK.encode() not in before.data):
            continue
        if not (path == CLUSTER_FILE and _reads_as(root, cluster.text)):
            found.append(Change(path, before, after))
    return found


def _reads_as(root: Path, text: str) -> bool:
    """The cluster file may be the admin's own, with its own mode and line ends."""
    try:
        return file.read_text(rooted.under(root, CLUSTER_FILE), file.MAX_BYTES) == text
    except (OSError, BadInput):
        return False
