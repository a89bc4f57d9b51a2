"""Trusted images: mounted by the kernel, or else sent to the store."""

import os
import shutil
import sys

import pytest

from harness import ticketed
from harness.site import run
from lab import linux
from lab.images import squash
from lab.users import ANA, BEN, ROOT


@pytest.fixture(autouse=True)
def trusting(site):
    site.configure(precreate={"trusted_image_dirs": [site.images]})


@pytest.fixture
def tree(site, rootfs):
    return shutil.copytree(rootfs, site.root / "tree", symlinks=True)


def test_one_mount_serves_every_user_and_goes_with_the_last_job(site, image):
    site.configure(precreate={"cold": False})
    for job, user in ((1, ANA), (2, BEN)):
        site.prolog(job, user, f"enroot:main={image}")
        made = site.data(user) / f"pyxis_main_{job}"
        assert run("find", "-H", made, "!", "(", "-uid", user.uid, "-gid", user.gid, ")").stdout == ""
        run("sh", "-ec", f"echo {user.name} >>etc/release; mv bin sbin", user=user, cwd=made)
        assert (made / "etc/release-twin").read_text() == f"one\n{user.name}\n"
        assert (site.events("made", user)[0]["strategy"], site.store(user, "image.")) == ("trusted", [])
    site.epilog(1)
    assert len(site.loop_devices()) == 1
    site.epilog(2, BEN)
    assert site.leftovers() == site.leftovers(BEN) == []


def test_each_users_job_outlives_anothers_ticket(site, image):
    site.configure(precreate={"trusted_owners": ["root"]})
    (share := site.root / "share").mkdir()
    with open("/dev/fuse", "r+b", buffering=0) as device:
        fd = device.fileno()
        linux.mount("server", share, "fuse", f"fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other")
        site.spawn(sys.executable, ticketed.__file__, fd, image, site.root, pass_fds=[fd])
    for job, user in ((1, ANA), (2, BEN), (3, BEN)):
        site.prolog(job, user, f"enroot:main={share}/x.sqsh")
        assert site.events("made", user)[-1]["strategy"] == "trusted"
    (site.root / str(ANA.uid)).touch()
    assert run("cksum", site.data() / "pyxis_main_1/bin/busybox", user=ANA, check=False).returncode == 1
    run("cmp", site.data(BEN) / "pyxis_main_2/bin/busybox", shutil.which("busybox"), user=BEN)
    assert len(site.loop_devices(share)) == 2
    for job, user in ((1, ANA), (2, BEN), (3, BEN)):
        site.epilog(job, user)
    assert site.loop_devices(share) == []


def test_a_large_file_at_the_top_is_not_copied(site, tree):
    (tree / "model").write_bytes(b"x" * (20 << 20))
    site.prolog(1, comment=f"enroot:main={squash(tree, site.images / 'x.sqsh')}")
    assert (site.data() / "pyxis_main_1/model").read_bytes() == b"x" * (20 << 20)
    assert int(run("du", "-sk", site.store()[0] / "private").stdout.split()[0]) < 1024


def test_an_image_replaced_by_a_rename_leaves_running_jobs_the_old_one(site, image, tree):
    site.prolog(1, comment=f"enroot:main={image}")
    (tree / "etc/release").write_text("two\n")
    squash(tree, site.images / "new").rename(image)
    site.prolog(2, comment=f"enroot:main={image}")
    assert [(site.data() / f"pyxis_main_{job}/etc/release").read_text() for job in (1, 2)] == [
        "one\n",
        "two\n",
    ]


def test_the_user_must_be_able_to_read_it(site, image):
    image.chmod(0o600)
    site.prolog(1, comment=f"enroot:main={image}")
    assert (site.names(), site.loop_devices()) == ([], [])


def assert_went_to_the_store(site, image, cause):
    site.prolog(1, comment=f"enroot:main={image}")
    [made] = site.events("made")
    assert (made["strategy"], site.loop_devices(), len(site.store())) == ("store", [], 2)
    assert cause in made["reason"]


@pytest.mark.parametrize(
    "loosen",
    [
        lambda image: os.chown(image, BEN.uid, 0),
        lambda image: image.chmod(0o664),
        lambda image: image.parent.chmod(0o1777),
        lambda image: os.chown(image.parent, BEN.uid, 0),
        lambda image: run("setfacl", "-m", "u:ben:w", image),
    ],
)
def test_an_image_that_a_user_could_change(site, image, loosen):
    loosen(image)
    assert_went_to_the_store(site, image, "others can change")


@pytest.mark.parametrize(
    "trust",
    [
        lambda images: {"precreate": {"trusted_image_dirs": [images]}},
        lambda images: {"precreate": {"trusted_owners": ["root", "@vision"]}},
        lambda images: {"images": {"shared": images}},
    ],
    ids=["directory", "owner", "cache"],
)
@pytest.mark.parametrize(
    ("loosen", "is_safe"),
    [("chmod 777", False), ("chown ben", False), ("setfacl -m u:ben:rwx", False), ("chmod 1777", True)],
)
def test_every_kind_of_trust_looks_at_the_directories_above(site, image, trust, loosen, is_safe):
    (images := site.images / "above/images").mkdir(parents=True)
    site.configure(precreate={"trusted_image_dirs": []})
    site.configure(**trust(images))
    run(*loosen.split(), images.parent)
    site.call("prolog", 1, comment=f"enroot:main={shutil.move(image, images)}")
    [made] = site.events("made")
    assert made["strategy"] == ("trusted" if is_safe else "store")
    assert (f"others can change {images.parent}" in made["reason"]) != is_safe


@pytest.mark.parametrize(
    ("owner", "acl", "strategy"),
    [("@vision", "g::rwx", "trusted"), ("@vision", "u:ben:rwx", "store"), ("ana", "g::rwx", "store")],
)
def test_a_trusted_group_may_write_to_its_own_directory(site, image, owner, acl, strategy):
    site.configure(precreate={"trusted_image_dirs": [], "trusted_owners": [owner]})
    run("chown", "-R", "ana:vision", site.images)
    run("setfacl", "-m", acl, site.images)
    site.call("prolog", 1, comment=f"enroot:main={image}")
    assert [event["strategy"] for event in site.events("made")] == [strategy]


def test_a_link_out_of_the_trusted_directory(site, image):
    image.symlink_to(shutil.move(image, site.disk / "outside.sqsh"))
    assert_went_to_the_store(site, image, "outside.sqsh, unpacked")


def test_an_image_with_several_owners(site, tree):
    os.chown(tree / "etc/release", 33, 33)
    assert_went_to_the_store(
        site, squash(tree, site.images / "x.sqsh", all_root=False), "more than one uid or gid"
    )


def test_an_image_whose_one_owner_is_not_root(site, tree):
    run("chown", "-hR", "33:33", tree)
    site.prolog(1, comment=f"enroot:main={squash(tree, site.images / 'x.sqsh', all_root=False)}")
    assert site.events("made")[0]["strategy"] == "trusted"
    assert run("find", "-H", site.data() / "pyxis_main_1", "!", "-uid", ANA.uid).stdout == ""


@pytest.mark.parametrize(
    ("owners", "owner", "mode", "strategy"),
    [
        (["ben"], BEN, 0o644, "trusted"),
        (["nobody-here", "@no-group", str(BEN.uid)], BEN, 0o644, "trusted"),
        (["@vision"], ANA, 0o600, "trusted"),
        (["@lab"], BEN, 0o644, "trusted"),
        (["*"], BEN, 0o666, "trusted"),
        (["ben"], BEN, 0o664, "store"),
        (["ben"], ANA, 0o644, "store"),
        (["@vision"], BEN, 0o644, "store"),
    ],
)
def test_the_site_trusts_owners_by_name(site, image, owners, owner, mode, strategy):
    site.configure(precreate={"trusted_image_dirs": [], "trusted_owners": owners})
    os.chown(image, owner.uid, owner.gid)
    image.chmod(mode)
    site.prolog(1, comment=f"enroot:main={image}")
    assert [event["strategy"] for event in site.events("made")] == [strategy]
    site.epilog(1)
    assert site.leftovers() == []


@pytest.mark.parametrize(("owner", "strategy"), [(ROOT, "trusted"), (BEN, "trusted"), (ANA, "store")])
def test_the_files_of_the_sites_cache_are_trusted(site, image, owner, strategy):
    site.configure(
        precreate={"trusted_image_dirs": []}, images={"shared": site.images, "shared_owner": "ben"}
    )
    os.chown(image, owner.uid, owner.gid)
    site.prolog(1, comment=f"enroot:main={image}")
    assert [event["strategy"] for event in site.events("made")] == [strategy]


def test_a_kernel_that_cannot(site, image):
    run("mount", "--bind", "/dev/null", "/dev/loop-control")
    try:
        assert_went_to_the_store(site, image, "not mounted as a trusted image")
    finally:
        linux.detach("/dev/loop-control")
