"""Power cuts, and file servers that come and go."""

import json
from contextlib import closing

import pytest

from harness.service import Service, until
from harness.site import run
from lab import linux
from lab.users import ANA


@pytest.fixture
def named(site, product, image):
    """The meta.json of the entry below a new named container."""
    with closing(Service(site, product)) as service:
        service.start()
        site.call("prolog", 7)
        service.wrapper(7, "create", "--name", "pyxis_dev", image)
        meta = site.store(ANA, "image.")[0] / "meta.json"
        until(lambda: json.loads(meta.read_text())["synced"], "the entry to be synced, with no sweep")
    return meta


@pytest.mark.parametrize("synced", [True, False])
def test_a_named_container_on_an_entry_that_may_be_torn_is_not_mounted(site, named, synced):
    named.write_text(json.dumps(json.loads(named.read_text()) | {"synced": synced}))
    site.reboot()
    site.call("prolog", 8)
    assert [path.read_text() for path in site.data().glob("pyxis_dev/etc/release")] == ["one\n"] * synced
    assert ("may have empty files" in site.reasons("failed")) != synced


def test_trusted_directories_whose_server_is_away_do_not_hold_up_an_image_elsewhere(site, image, hung):
    (site.root / "link").symlink_to(site.images)
    site.configure(
        images={"shared": hung / "cache"},
        precreate={"trusted_image_dirs": [hung / "images", site.root / "link"], "timeout": "40s"},
    )
    site.prolog(7, comment=f"enroot:main={image}")
    assert [event["strategy"] for event in site.events("made")] == ["trusted"]


@pytest.mark.needs("bindfs")
def test_an_entry_is_found_again_when_other_mounts_of_its_export_have_expired(site, image):
    for directory in ("export", "other home", "a home"):
        (site.root / directory).mkdir()
    run("bindfs", site.images, site.root / "export")
    for home in ("other home", "a home"):
        run("mount", "--bind", site.root / "export", site.root / home)
    (link := site.root / "link.sqsh").symlink_to(site.root / "a home" / image.name)
    for job, expired in enumerate(("export", "other home"), 1):
        linux.detach(site.root / expired)
        site.prolog(job, comment=f"enroot:main={link}")
    assert [event["reason"].rpartition(", ")[2] for event in site.events("made")] == [
        "unpacked into the store",
        "in the store",
    ]
