"""Layers that are wrong, too large or out of bounds, and what knowing a digest is worth."""

import os
import stat
import tarfile
from functools import partial

import pytest

from enroot_lifecycle.images import layer_list
from enroot_lifecycle.images.layer_list import LayerList
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.store import layers
from harness.layers import BASE, digest_of, layer
from harness.service import until
from harness.site import run
from harness.steps import entries
from lab.users import ANA, BEN

pytestmark = pytest.mark.pyxis


def diff_id(archive):
    return digest_of(archive).removeprefix("sha256:")


def offer(steps, archive, claimed=None, user=ANA, kind="shared", blob="", wanted="send"):
    """The service's last answer to a layer that is small enough for a pipe."""
    if user not in steps.jobs:
        steps.new_job(user)
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb") as pipe:
        request = "layer", steps.jobs[user], claimed or diff_id(archive), blob, kind, "test"
        caller = steps.service.call(*request, user=user, fd=reading)
        assert caller.answer() == ["ok", wanted]
        pipe.write(archive)
    answer = caller.answer()
    steps.settle()
    return " ".join(answer)


def published(site):
    """Its files, but for enroot's own."""
    files = site.store_path().glob("v2/images/*/private/tree/*/*")
    return sorted(path.name for path in files if path.name != "etc")


@pytest.mark.parametrize("fault", ["diff id", "truncated", "changed"])
def test_a_layer_that_is_not_what_its_image_says_is_final(site, steps, registry, fault):
    image = registry.push("app:1", BASE, diff_ids=[digest_of(b"other")] if fault == "diff id" else None)
    whole = registry.stored(BASE).read_bytes()
    spoiled = {"truncated": whole[:500_000], "changed": whole[:500_000] + bytes(8) + whole[500_008:]}
    registry.stored(BASE).write_bytes(spoiled.get(fault, whole))
    said = steps.refusal(image)
    assert "is damaged or cut short" in said and "hint: push the image again" in said
    assert (published(site), registry.downloads(BASE)) == ([], 1)
    assert "is damaged or cut short" in steps.log("refused")


@pytest.mark.parametrize(("limit", "value"), [("MAX_LAYER_BYTES", 1 << 21), ("MAX_LAYER_FILES", 50)])
def test_a_layer_that_unpacks_past_a_limit_is_final(site, steps, registry, limit, value):
    steps.service.kill()
    steps.service.start(**{f"layer_list.{limit}": value})
    image = registry.push("app:1", layer(("zeros", bytes(1 << 22)), *(f"d{number}" for number in range(60))))
    assert "a layer has more than" in steps.refusal(image)
    assert published(site) == []


def test_the_most_layers_mount_and_one_more_is_refused_before_any_download(site, steps, registry):
    small = layer(("file", "x"))
    assert "more than 499 layers" in steps.refusal(registry.push("app:1", *[small] * 500))
    assert (entries(site), registry.downloads(small)) == ([], 0)
    assert (steps.start(registry.push("app:2", *[small] * 499)) / "file").read_text() == "x"


def test_a_size_past_the_limit_is_refused_by_the_list_alone():
    with pytest.raises(layer_list.BadLayer, match="a layer has more than"):
        LayerList(path="", shown="x", diff_ids=["0" * 64], sizes=[(256 << 30) + 1]).within_limits()


def test_knowing_a_digest_gives_nobody_a_layer(site, steps, registry):
    private = layer(("secret", "ana's"))
    steps.start(registry.push("private:1", private))
    before = entries(site)
    posing = registry.push("posing:1", layer(("other", "x")), diff_ids=[digest_of(private)])
    assert "another hash" in steps.refusal(posing, BEN)
    # Nor with the very list of an image that is in the store
    [listed] = site.path("cache").glob("*/v1/*/layers")
    answer = steps.service.create(steps.jobs[BEN], "pyxis_x", listed, BEN).go().answer()
    assert (answer[0], entries(site), site.names(BEN)[1:]) == ("lacks", before, [])


def test_a_second_user_shows_a_layer_by_the_download_that_it_came_from(site, steps):
    private, download = layer(("secret", "ana's")), b"its bytes, compressed"
    second = partial(offer, steps, claimed=diff_id(private), user=BEN)
    assert offer(steps, private, blob=diff_id(download)) == "ok"
    assert "another hash" in second(b"mine", blob=diff_id(b"mine"))
    assert "another hash" in second(b"mine", blob=diff_id(download), wanted="send blob")
    assert list(site.store_path().glob(f"v2/{BEN.uid}/use.*")) == []
    assert second(download, blob=diff_id(download), wanted="send blob") == "ok"
    assert len(list(site.store_path().glob(f"v2/{BEN.uid}/use.*"))) == 1


def test_no_diff_id_names_a_layer_that_is_one_users_own(site, steps):
    private = layer(("secret", "ana's"))
    assert offer(steps, private, kind="own") == "ok"
    [entry] = entries(site)
    assert layers.key_of(diff_id(private), Account(uid=ANA.uid, gid=ANA.gid)) in entry
    offer(steps, f"{ANA.uid}:{ANA.gid}:{diff_id(private)}".encode(), user=BEN)
    assert list(site.store_path().glob(f"v2/{BEN.uid}/use.*")) == []


def test_nothing_in_a_layer_reaches_outside_its_entry(site, steps):
    (outside := site.root / "outside").mkdir()
    (outside / "file").write_text("precious")
    for path in (outside, outside / "file"):
        path.chmod(0o777)
    climb = "../" * 20 + str(outside)

    def link(name, target, kind=tarfile.SYMTYPE):
        return name, {"type": kind, "linkname": str(target)}

    attempts = {
        "a climb": [(f"{climb}/file", "x")],
        "a step up": [("../up", "x")],
        "an absolute path": [(f"{outside}/file", "x")],
        "through a link": [link("out", outside), ("out/file", "x")],
        "through a climbing link": [link("out", climb), ("out/file", "x")],
        "a hard link": [link("hard", outside / "file", tarfile.LNKTYPE)],
        "a climbing hard link": [link("hard", f"{climb}/file", tarfile.LNKTYPE)],
        "a whiteout through a link": [link("out", outside), ("out/.wh.file", "")],
        "a whiteout of the parent": [(".wh...", "")],
        "a whiteout that is a link": [link(".wh.out", outside / "file"), link(".wh..wh..opq", outside)],
        "a link for the top": [link(".", outside), ("file", "x")],
        "a device": [("disk", {"type": tarfile.BLKTYPE, "devmajor": 7})],
    }
    before = outside.stat().st_ctime_ns, (outside / "file").stat().st_ctime_ns
    taken = [name for name, members in attempts.items() if offer(steps, layer(*members)) == "ok"]
    assert taken == ["an absolute path", "a whiteout that is a link"]
    assert (outside.stat().st_ctime_ns, (outside / "file").stat().st_ctime_ns) == before
    assert [os.listdir(tree) for tree in site.store_path().glob("v2/images/*/private/tree")] == [
        [".container"]
    ] * 2


def test_a_layer_can_set_no_attribute_and_no_setuid_bit(site, steps, registry):
    def with_attributes(**values):
        spaces = ("trusted", "user")
        return {
            "pax_headers": {f"SCHILY.xattr.{s}.overlay.{k}": v for s in spaces for k, v in values.items()}
        }

    top = layer(
        ("etc", with_attributes(opaque="y")),
        ("moved", with_attributes(redirect="/opt")),
        ("file", "mine", with_attributes(metacopy="", redirect="/etc/release"), {"mode": 0o4755}),
    )
    made = steps.start(registry.push("app:1", BASE, top))
    assert (steps.way(), (made / "etc/release").exists(), os.listdir(made / "moved")) == ("layers", True, [])
    assert ((made / "file").read_text(), stat.S_IMODE((made / "file").stat().st_mode)) == ("mine", 0o755)
    stored = run("find", site.store_path() / "v2/images", "-path", "*/tree/*").stdout.splitlines()
    assert len(stored) > 10 and not any(map(os.listxattr, stored))


def test_a_layer_is_not_waited_for_once_its_job_has_ended(site, steps):
    steps.new_job()
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb"):
        caller = steps.service.call("layer", steps.jobs[ANA], diff_id(BASE), "", "shared", "test", fd=reading)
        assert caller.answer() == ["ok", "send"]
        steps.end_job()
        until(lambda: all(".enroot-lifecycle-staging." not in name for name in entries(site)), "its end")
        assert caller.answer()[0] == "no"
