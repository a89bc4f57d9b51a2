from functools import partial

import pytest

from harness.once import copy_of_busybox
from harness.product import deploy
from harness.registry import Registry
from lab.cluster import Lab
from lab.images import busybox_tree


@pytest.fixture
def cluster(product):
    """Two nodes with the default hooks. Whatever the test does, both must end up idle."""
    with Lab() as lab:
        lab.deploy = partial(deploy, lab, product)
        lab.deploy(cleanup={"min_age": "0s"})
        lab.tree = busybox_tree(lab.shared / "tree")
        lab.image = copy_of_busybox(lab.shared / "image.sqsh")
        yield lab
        lab.run(["scancel", "--partition=main"])
        lab.wait_idle()
        assert not [line for node in lab.nodes for line in lab.syslog(node) if "internal error" in line]


@pytest.fixture
def registry(cluster):
    return Registry(cluster)
