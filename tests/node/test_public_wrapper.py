"""`install` on a node image whose /usr/local cannot be written."""

from enroot_lifecycle.setup import plan, public_wrapper, slurmd_path
from harness.node_image import CLUSTER, NodeImage
from harness.node_image import run as command
from harness.site import run
from lab import linux


def test_a_read_only_usr_local_gives_slurmd_the_drop_in(site):
    image = NodeImage(site.root / "image")
    image.write(CLUSTER, '[enroot]\nwrapper = true\n[hooks]\npython = "/usr/bin/python3"\n')
    # The package brings its own man page, which would otherwise go there too.
    image.write(plan.PACKAGED, "")
    (directory := image.path(public_wrapper.PATH).parent).mkdir()
    run("mount", "--bind", "-o", "ro", directory, directory)
    try:
        result = command("install", "--root", image.root)
    finally:
        linux.detach(directory)
    assert (result.returncode, result.stderr) == (0, "")
    assert image.path(slurmd_path.DROP_IN).exists() and not any(directory.iterdir())
