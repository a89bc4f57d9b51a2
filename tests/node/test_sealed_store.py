"""One copy of an image serves every user, and nobody can harm it or the containers on it."""

import errno
import json
import os
import shutil
from pathlib import Path

import psutil
import pytest

from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.store import integrity
from enroot_lifecycle.store.idmap import BUILDER
from harness.service import until
from harness.site import run, snapshot
from lab import linux
from lab.images import squash
from lab.users import ANA, BEN, CY


def entries(site):
    return sorted(site.store_path().glob("v2/images/image.*"))


def release_of(site, job, user=ANA):
    return run("cat", site.data(user) / f"pyxis_main_{job}/etc/release", user=user).stdout


def random_image(site, name, megabytes):
    (tree := site.root / f"tree-{name}").mkdir()
    (tree / "payload").write_bytes(os.urandom(megabytes << 20))
    return squash(tree, site.images / name, "-noD")


@pytest.mark.parametrize("mode", [0o644, 0o640])
def test_users_share_one_entry_and_each_sees_the_files_as_their_own(site, image, mode):
    os.chown(image, 0, ANA.gid)
    image.chmod(mode)
    for job, user in ((1, ANA), (2, BEN)):
        site.prolog(job, user, f"enroot:main={image}")
        made = site.data(user) / f"pyxis_main_{job}"
        assert run("find", "-H", made, "!", "(", "-uid", user.uid, "-gid", user.gid, ")").stdout == ""
        run("sh", "-ec", f"echo {user.name} >>etc/release", user=user, cwd=made)
    [entry] = entries(site)
    assert (release_of(site, 1), release_of(site, 2, BEN)) == ("one\nana\n", "one\nben\n")
    assert os.listdir(entry / "private/tree") == [".container"]
    site.prolog(3, CY, f"enroot:main={image}")
    assert site.names(CY) == ["pyxis_main_3"] * (mode == 0o644)


def test_without_views_each_user_gets_an_entry(site, image, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument", "idmapped mount")

    monkeypatch.setattr(syscalls, "map_ids", refuse)
    for job, user in ((1, ANA), (2, BEN), (3, ANA)):
        site.call("prolog", job, user, f"enroot:main={image}")
        run("touch", "etc/release", user=user, cwd=site.data(user) / f"pyxis_main_{job}")
    assert sorted((entry / "private/tree/.container").stat().st_uid for entry in entries(site)) == [
        1500,
        1501,
    ]
    assert "has no idmapped mounts: idmapped mount: invalid argument" in site.reasons("made")


@pytest.mark.needs("bindfs")
@pytest.mark.parametrize(("mounter", "copies"), [(None, 1), (ANA, 2)])
def test_only_a_file_system_that_root_mounted_names_a_shared_entry(site, image, mounter, copies):
    run("install", "-d", "-o", ANA.uid, point := site.root / "fuse")
    with open("/etc/fuse.conf", "w") as conf:
        conf.write("user_allow_other\n")
    run("bindfs", site.images, point, user=mounter)
    try:
        for job, user in ((1, ANA), (2, BEN)):
            site.prolog(job, user, f"enroot:main={point / image.name}")
            assert release_of(site, job, user) == "one\n"
    finally:
        linux.detach(point)
    assert len(entries(site)) == copies


def test_no_user_can_reach_or_stop_the_unpacking(site, image):
    prolog = site.trace("prolog", 1, comment=f"enroot:main={image}").run_to("Popen", "-dest")
    family = psutil.Process(prolog.process.pid).children(recursive=True)
    assert {process.uids().effective for process in family} == {0, BUILDER.uid}
    for process in family:
        for attempt in (["ls", f"/proc/{process.pid}/cwd/."], ["kill", "-0", process.pid]):
            assert run(*attempt, user=ANA, check=False).returncode != 0
    prolog.finish()
    assert release_of(site, 1) == "one\n"


@pytest.mark.parametrize("strategy", ["overlay", "extract"])
@pytest.mark.parametrize("change", ["rename", "mode"])
def test_a_job_gets_the_image_that_was_opened_unless_it_is_closed_to_its_user(
    site, image, rootfs, strategy, change
):
    site.configure(precreate={"strategy": strategy})
    prolog = site.trace("prolog", 1, comment=f"enroot:main={image}").run_to("Popen", "-dest")
    if change == "mode":
        image.chmod(0o600)
    else:
        tree = shutil.copytree(rootfs, site.root / "two", symlinks=True)
        (tree / "etc/release").write_text("two\n")
        squash(tree, site.images / "new").rename(image)
    prolog.finish()
    if change == "mode":
        assert (site.names(), "Permission denied" in site.reasons("refused")) == ([], True)
    else:
        assert (release_of(site, 1), site.names()) == ("one\n", ["pyxis_main_1"])


@pytest.mark.parametrize("damage", ["emptied", "unreadable"])
def test_a_damaged_meta_file_costs_no_job_its_files(site, slurm, image, damage):
    site.prolog(first := slurm.allocate(), comment=f"enroot:main={image}")
    before, [entry] = snapshot(site.data() / f"pyxis_main_{first}"), entries(site)
    (entry / "meta.json").unlink()
    (entry / "meta.json").touch() if damage == "emptied" else (entry / "meta.json").mkdir()
    site.prolog(second := slurm.allocate(), comment=f"enroot:main={image}")
    site.sweep()
    assert (snapshot(site.data() / f"pyxis_main_{first}"), release_of(site, second)) == (before, "one\n")
    assert "earlier copy is not used, since its meta.json is damaged" in site.reasons("made")
    site.epilog(first)
    assert not entry.exists() and len(entries(site)) == 1


@pytest.mark.needs("systemd-tmpfiles")
def test_cleaners_cannot_touch_an_entry_in_use_or_an_idle_one(site, image):
    def clean():
        # As if the entry were older than the cleaner's limit, and the job younger.
        run("systemd-tmpfiles", "--clean", "-", input=f"e {site.store_place()} - - - 0\n")
        run("find", site.store_place(), "-type", "l", "-delete", check=False)

    site.prolog(1, comment=f"enroot:main={image}")
    before, whole = (snapshot(site.data() / "pyxis_main_1", times) for times in (True, False))
    clean()
    assert snapshot(site.data() / "pyxis_main_1") == before
    site.epilog(1)
    site.cli("warm", image)
    clean()
    site.prolog(3, comment=f"enroot:main={image}")
    assert snapshot(site.data() / "pyxis_main_3", times=False) == whole


@pytest.mark.needs("systemd-tmpfiles")
def test_a_store_under_tmp_is_excluded_from_ageing(site, tmp_path):
    site.configure(paths={"data": f"{tmp_path}/odd [name]/$UID"})
    for directory in (site.store_path(), tmp_path / "other"):
        directory.mkdir(parents=True)
        (directory / "file").touch()
    ours = (site.root / "out/etc/tmpfiles.d/enroot-lifecycle.conf").read_text()
    run("systemd-tmpfiles", "--clean", "-", input=f"e {tmp_path} - - - 0\n{ours}")
    assert list(tmp_path.rglob("file")) == [site.store_path() / "file"]


def test_an_entry_that_has_lost_one_file_is_not_handed_out(site, image):
    site.cli("warm", image)
    [entry] = entries(site)
    (entry / "private/tree/.container/etc/passwd").unlink()
    site.prolog(1, comment=f"enroot:main={image}")
    assert (site.data() / "pyxis_main_1/etc/passwd").exists()
    assert "since it has lost files" in site.reasons("made")
    assert not entry.exists()


def test_a_use_checks_a_bounded_part_of_a_large_entry_and_a_sweep_all_of_it(site, monkeypatch):
    for number in range(3000):
        (site.root / f"tree/{number // 50}/directory-{number}").mkdir(parents=True)
    (site.root / "tree/59/directory-2999/file").touch()
    site.cli("warm", squash(site.root / "tree", site.images / "large"))
    [entry], looks, lstat = entries(site), [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda *path, **where: looks.append(path) or lstat(*path, **where))
    assert integrity.is_whole(str(entry), thorough=False) and len(looks) < 600
    (entry / "private/tree/.container/59/directory-2999/file").unlink()
    assert [removed["reason"] for removed in site.sweep()["removed"]] == ["it has lost files"]


@pytest.mark.parametrize("strategy", ["overlay", "extract"])
def test_of_three_first_uses_with_room_for_two_two_succeed(site, strategy):
    site.configure(
        paths={"data": f"{site.add_ram('ram', 'size=26M')}/$UID"}, precreate={"strategy": strategy}
    )
    requests = [f"enroot:main={random_image(site, name, 10)}" for name in "abc"]
    # The first has written all its files, and the second none, so it holds no room.
    first = site.trace("prolog", 1, ANA, requests[0]).run_to("Popen", "-dest").run_to("rename")
    second = site.trace("prolog", 2, BEN, requests[1]).run_to("Popen", "-dest")
    site.prolog(3, CY, requests[2])
    first.finish()
    second.finish()
    assert [site.names(user) for user in (ANA, BEN, CY)] == [["pyxis_main_1"], [], ["pyxis_main_3"]]
    assert "would fill the disk" in site.reasons("refused", BEN)


def test_one_user_cannot_push_out_the_others_images(site):
    site.configure(store={"budget": "10M"})
    for job, name in enumerate("abcdef", start=1):
        user = BEN if name == "a" else ANA
        site.prolog(job, user, f"enroot:main={random_image(site, name, 3)}")
        site.epilog(job, user)
    sources = [json.loads((entry / "meta.json").read_text())["source"][-1] for entry in entries(site)]
    assert sorted(sources) == ["a", "e", "f"]


def test_an_entry_stays_for_another_users_overlay(site, slurm, image):
    site.configure(store={"budget": "0", "idle_after": "0s"})
    site.prolog(live := slurm.allocate(BEN), BEN, f"enroot:main={image}")
    site.prolog(9001, ANA, f"enroot:main={image}")
    site.epilog(9001, ANA)
    site.sweep("--uid", ANA.uid)
    site.sweep()
    assert (len(entries(site)), release_of(site, live, BEN)) == (1, "one\n")
    site.epilog(live, BEN)
    assert (entries(site), site.leftovers(ANA), site.leftovers(BEN)) == ([], [], [])


def test_an_image_whose_index_would_fill_roots_memory_is_a_plain_directory(site, image, monkeypatch):
    monkeypatch.setattr(integrity, "LONGEST_LISTING", 100, raising=False)
    site.call("prolog", 1, ANA, f"enroot:main={image}")
    assert (release_of(site, 1), entries(site)) == ("one\n", [])
    assert "too many files and directories" in site.reasons("made")


def test_a_copy_with_the_same_inode_on_another_disk_is_not_taken_for_a_rename(site, image):
    copies = [Path(shutil.copy2(image, site.add_ram(name, "mode=755"))) for name in ("one", "two")]
    assert copies[0].stat().st_ino == copies[1].stat().st_ino
    until(lambda: copies[1].chmod(0o644) or copies[1].stat().st_ctime > copies[0].stat().st_ctime, "a tick")
    for job, copy in enumerate([*copies, *copies], 1):
        site.call("prolog", job, ANA, f"enroot:main={copy}")
    assert site.reasons("made").count("unpacked into the store") == 2
