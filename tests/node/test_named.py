"""A named container is a directory, whatever its owner does to it and whether or not the service runs."""

import os
import shutil
import socket
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from enroot_lifecycle.cleanup.remount import remount_named
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.provision.client import SOCKET
from enroot_lifecycle.service import watcher
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import cover
from enroot_lifecycle.store.layout import MOUNTS, Store
from harness.service import Service, until
from harness.site import run, snapshot
from lab.images import squash
from lab.users import ANA, BEN

JOB, NAME = 77, "pyxis_dev"


@pytest.fixture
def service(site, product):
    site.configure(cleanup={"named": "keep"})
    with closing(Service(site, product)) as service:
        site.call("prolog", JOB)
        service.start()
        yield service


@pytest.fixture
def container(site, service, image):
    service.wrapper(JOB, "create", "--name", NAME, image)
    shell(site, f"echo mine >{NAME}/etc/work; rm {NAME}/bin/vi")
    assert os.path.ismount(site.data() / NAME)
    # An entry that is not yet on disk is not trusted after a reboot.
    service.settle()
    site.wait_for_syncs()
    return site.data() / NAME


@pytest.fixture
def other_image(site, rootfs, tmp_path):
    tree = shutil.copytree(rootfs, tmp_path / "tree", symlinks=True)
    (tree / "etc/release").write_text("two\n")
    return squash(tree, site.images / "other.sqsh", "-noI", "-noD", "-noF")


def shell(site, script, check=True):
    return run("sh", "-ec", script, cwd=site.data(), user=ANA, check=check)


def files_of(path):
    """An overlay's directories have other link counts and times, which `snapshot` leaves out."""
    return snapshot(path, times=False)


def end_all(site, service):
    if service.process:
        service.settle()
    site.call("epilog", JOB)
    site.call_sweep(lambda _: {})


@pytest.mark.parametrize(
    "copy",
    [
        f"cp -a {NAME} copy",
        f"mkdir x; tar -c --format=posix {NAME} | tar -xpC x; mv x/{NAME} copy",
        f"mksquashfs {NAME} c.sqsh -quiet; umask 0; unsquashfs -q -d copy c.sqsh",
    ],
    ids=["cp", "tar", "mksquashfs"],
)
def test_a_copy_is_a_copy(site, service, container, copy):
    shell(site, copy)
    assert shell(site, f"diff -r --no-dereference {NAME} copy").stdout == ""
    sizes = [int(shell(site, f"du -sx {name}").stdout.split()[0]) for name in (NAME, "copy")]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.1)
    before = files_of(site.data() / "copy")
    service.wrapper(JOB, "remove", "-f", NAME)
    end_all(site, service)
    assert (files_of(site.data() / "copy"), site.overlays()) == (before, [])


def test_a_move_within_the_disk_fails_and_loses_nothing(site, service, container):
    before = files_of(container)
    assert "busy" in shell(site, f"mv {NAME} pyxis_new", check=False).stderr
    end_all(site, service)
    assert (site.names(), files_of(container)) == ([NAME], before)


def test_a_move_to_another_disk_brings_the_files_and_frees_the_name(site, service, container):
    before, home = files_of(container), site.add_ram("home", "mode=1777")
    shell(site, f"mv {NAME} {home}/saved", check=False)
    until(lambda: not site.names(), "the name to be freed")
    end_all(site, service)
    assert (files_of(home / "saved"), site.leftovers()) == (before, [])


def test_it_follows_its_data_directory_through_a_rename_and_a_reboot(site, product, image):
    site.configure(paths={"data": f"{site.disk}/$UID/data"}, cleanup={"named": "last-job"})
    with closing(Service(site, product)) as service:
        site.call("prolog", JOB)
        service.start()
        service.wrapper(JOB, "create", "--name", NAME, image)
    shell(site, f"echo mine >{NAME}/etc/work; mv ../data ../saved")
    site.call("epilog", JOB)
    site.call_sweep(lambda _: {})
    site.reboot()
    site.call_sweep(lambda _: {})
    assert (site.disk / f"{ANA.uid}/saved/{NAME}/etc/work").read_text() == "mine\n"


@pytest.mark.parametrize("mishap", ["none", "the service is down", "the disk is full too"])
def test_the_wrapper_frees_the_name(site, service, container, mishap):
    if mishap != "none":
        service.kill()
    if "full" in mishap:
        site.fill(site.disk)
    assert service.wrapper(JOB, "remove", "--force", "--", NAME).stderr == ""
    assert NAME not in site.names()
    if mishap == "none":
        service.settle()
        assert (site.overlays(), site.events("removed")[0]["name"]) == ([], NAME)
    end_all(site, service)
    assert site.leftovers() == []


@pytest.mark.pyxis
def test_the_wrapper_asks_before_it_removes_and_passes_other_names_on(site, service, container):
    site.container("plain")
    environment = {"PATH": os.defpath, "HOME": "/nonexistent"}
    for replies, left in (("n\nn\n", ["plain", NAME]), ("y\ny\n", [])):
        run(service.wrapper_path, "remove", NAME, "plain", user=ANA, env=environment, input=replies)
        assert site.names() == left


@pytest.mark.pyxis
@pytest.mark.parametrize("then", ["up", "down", "down, and a reboot"])
@pytest.mark.parametrize("deed", ["rm -rf", "the real enroot"])
def test_no_step_finds_an_emptied_container(site, service, container, other_image, deed, then):
    if then != "up":
        service.kill()
    if deed == "rm -rf":
        shell(site, f"rm -rf {NAME}", check=False)
    else:
        site.enroot("remove", "-f", NAME, check=False)
    if then == "up":
        until(lambda: not site.names(), "the name to be freed")
    elif "reboot" in then:
        site.reboot()
        site.call("prolog", JOB)
    assert NAME not in service.wrapper(JOB, "list", "-f").stdout
    service.wrapper(JOB, "create", "--name", NAME, other_image)
    assert ((container / "etc/release").read_text(), (container / "etc/work").exists()) == ("two\n", False)
    end_all(site, service)
    assert len(site.overlays()) == (then == "up")


@pytest.mark.pyxis
@pytest.mark.parametrize("words", [["-f", "-n", NAME], ["--force", f"--name={NAME}"], ["-f"]])
def test_a_forced_create_replaces_it_but_not_with_a_missing_image(
    site, service, container, other_image, words
):
    named_like_it = other_image.rename(other_image.with_name(f"{NAME}.sqsh"))
    assert service.wrapper(JOB, "create", *words, f"/missing/{NAME}.sqsh", check=False).returncode
    assert (container / "etc/work").exists()
    service.wrapper(JOB, "create", *words, named_like_it)
    assert (container / "etc/release").read_text() == "two\n"


def test_after_a_reboot_it_gives_an_error_and_then_its_files(site, service, container):
    before = files_of(container)
    service.kill()
    site.reboot()
    for attempt in (
        f"cp -a {NAME} copy",
        f"tar -c {NAME}",
        f"du {NAME}",
        f"mv {NAME} {site.add_ram('ram', 'mode=1777')}",
    ):
        assert "Permission denied" in shell(site, attempt, check=False).stderr
    refused = service.wrapper(JOB, "start", NAME, "true", check=False)
    assert (refused.returncode, "not mounted since the node's reboot" in refused.stderr) == (1, True)
    shell(site, f"rmdir copy; mv {NAME} pyxis_new; chmod -R u+rwX .")
    site.call_sweep(lambda _: {})
    assert (site.names(), files_of(site.data() / "pyxis_new")) == (["pyxis_new"], before)


@pytest.mark.pyxis
def test_after_a_reboot_a_step_waits_for_a_service_that_is_late(site, service, container):
    service.kill()
    site.reboot()
    os.remove(SOCKET)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(SOCKET)
        os.chmod(SOCKET, 0o666)
        listener.listen()
        step = service.start_wrapper(JOB, "start", NAME, "cat", "/etc/work")
        listener.accept()[0].close()
    service.start()
    assert (step.communicate()[0], step.returncode) == ("mine\n", 0)


def test_no_step_starts_on_the_placeholder_though_the_package_is_gone(site, service, container, product):
    service.kill()
    site.reboot()
    (wrapper := site.root / "enroot").write_text(
        Path(service.wrapper_path).read_text().replace(str(product / "python"), "/nonexistent")
    )
    wrapper.chmod(0o755)
    refused = run(wrapper, "start", NAME, "true", user=ANA, env={"PATH": "/usr/bin"}, check=False)
    assert (refused.returncode, "not mounted since the node's reboot" in refused.stderr) == (1, True)
    assert os.listdir(container) == []


def test_it_is_mounted_again_though_the_store_is_covered_meanwhile(site, service, container, monkeypatch):
    service.kill()
    site.reboot()
    node = Node(site.settings, Journal("test"))

    def find_and_then_cover(*where, real=Store.find_all):
        monkeypatch.undo()
        stores = real(*where)
        cover.keep_up_all(node)
        return stores

    monkeypatch.setattr(Store, "find_all", find_and_then_cover)
    assert remount_named(node, ANA.uid, Deadline(60)) == {}
    assert (container / "etc/work").exists()


def test_the_name_is_freed_though_the_real_enroot_has_written_beneath_it(site, service, container):
    service.kill()
    site.reboot()
    shell(site, f"chmod 700 {NAME}; touch {NAME}/.lock; mkdir -m0 {NAME}/proc; chmod 0 {NAME}")
    service.start()
    until(lambda: (container / "etc/work").exists() or site.events("failed"), "its mount")
    assert site.reasons("failed") == ""
    service.wrapper(JOB, "remove", "-f", NAME)
    assert site.names() == []


def test_a_new_directory_in_its_place_is_not_taken_for_it(site, service, container):
    service.kill()
    site.reboot()
    shell(site, f"rmdir {NAME}; mkdir {NAME}; touch {NAME}/new")
    site.call_sweep(lambda _: {})
    assert (os.listdir(container), site.store(kind="overlay.")) == (["new"], [])


def test_it_opens_after_a_power_cut_has_emptied_its_record(site, service, container):
    before, [overlay] = files_of(container), site.store(kind="overlay.")
    service.kill()
    (overlay / "record.json").write_text("")
    site.reboot()
    site.call_sweep(lambda _: {})
    assert files_of(container) == before


@pytest.mark.parametrize("loss", ["it was not synced", "a file was deleted"])
def test_no_step_starts_on_an_entry_that_may_lack_files(site, service, container, loss):
    [entry], [overlay] = site.store(kind="image."), site.store(kind="overlay.")
    until(lambda: '"synced": true' in (entry / "meta.json").read_text(), "the entry's sync")
    if loss == "it was not synced":
        (entry / "meta.json").write_text((entry / "meta.json").read_text().replace("true", "false"))
    else:
        (entry / "private/tree/.container/etc/passwd").unlink()
    service.kill()
    site.reboot()
    service.start()
    refused = service.wrapper(JOB, "start", NAME, "true", check=False)
    why = "may have empty files" if loss == "it was not synced" else "files have been deleted"
    assert (refused.returncode, why in refused.stderr) == (1, True)
    site.call_sweep(lambda _: {})
    written = Path(refused.stderr.partition(" is in ")[2].partition(",")[0])
    assert [path.read_text() for path in written.rglob("work")] == ["mine\n"] and written.is_relative_to(
        overlay
    )


@pytest.mark.parametrize("mounted", [True, False])
def test_it_goes_when_root_deletes_its_owners_whole_directory(site, service, container, mounted):
    service.kill()
    site.call("epilog", JOB)
    if not mounted:
        site.reboot()
    run("rm", "-rf", site.data(), check=False)
    site.call_sweep(lambda _: {})
    assert site.leftovers() == []


def test_it_stays_while_its_disk_is_away(site, product, image):
    site.configure(paths={"store": site.add_disk("other") / "store"})
    with closing(Service(site, product)) as service:
        site.call("prolog", JOB)
        service.start()
        service.wrapper(JOB, "create", "--name", NAME, image)
    site.reboot()
    run("umount", site.disk)
    site.call("prolog", JOB)
    site.call("epilog", JOB)
    site.call_sweep(lambda _: {})
    run("mount", "-o", "loop", f"{site.disk}.ext4", site.disk)
    site.call_sweep(lambda _: {})
    assert (site.data() / NAME / "etc/release").exists()


def test_only_real_use_keeps_it_from_going(site, service, container):
    site.configure(cleanup={"named": "last-job"})
    binds = f"mount --rbind {site.disk} /mnt; exec sh"
    site.hold(f"exec unshare --mount sh -c '{binds}'")
    user = site.hold(f"exec unshare -Urm sh -c 'mount --bind {container}/etc /mnt; exec sh'", ANA)
    end_all(site, service)
    assert site.names() == [NAME]
    site.release(user)
    site.call_sweep(lambda _: {})
    assert site.leftovers() == []


def test_a_kill_while_it_gets_its_name_leaves_it_whole_or_absent(site, service, container):
    """The same steps turn the link of release 0.2 into a mount point."""
    before, [root] = files_of(container), site.overlays()
    service.kill()
    target = f"{root}/{container.relative_to(site.disk)}"
    for steps in range(1, 100):
        run("umount", container)
        shell(site, f"rmdir {NAME}; ln -s {target} {NAME}")
        sweep = site.trace("sweep", "--node", "n1")
        left = [sweep.step() for _ in range(steps)][-1]
        converted = os.path.ismount(container) and site.names() == [NAME]
        sweep.kill() if left else sweep.close()
        assert files_of(container) == before
        site.call_sweep(lambda _: {JOB: ANA.uid})
        assert (os.path.ismount(container), site.names(), files_of(container)) == (True, [NAME], before)
        if converted:
            break
    assert 5 < steps < 99


def test_a_directory_with_too_many_names_holds_back_no_ended_jobs_overlay(site, image, monkeypatch):
    monkeypatch.setattr("enroot_lifecycle.linux.paths.MAX_NAMES", 20)
    for job, user in ((1, ANA), (2, BEN)):
        site.call("prolog", job, user, f"enroot:main={image}")
        run("sh", "-c", "touch $(seq 21)", cwd=site.data(user), user=user)
    site.call("epilog", 1)
    assert len(site.overlays()) == 1
    site.call_sweep(lambda _: {})
    assert (site.overlays(), len(site.names()), len(site.names(BEN))) == ([], 21, 21)


def test_a_removal_succeeds_when_the_service_frees_the_name_under_it(site, service, container):
    emptying = f"rm -rf {container}; while [ -e {container} ]; do sleep 0.01; done"
    (look := site.bin / "mountpoint").write_text(f'#!/bin/sh\n/bin/mountpoint "$@" || exit\n{emptying}\n')
    look.chmod(0o755)
    service.wrapper(JOB, "remove", "-f", NAME, PATH=f"{site.bin}:/usr/bin:/bin")
    assert not container.exists()


def test_mounting_it_again_shows_its_owner_no_shared_entry(site, service, container, monkeypatch):
    """Without a reboot, the directory of its mounts is still open to them."""
    service.kill()
    [root] = Path(MOUNTS).glob("overlay.*/root")
    run("umount", container, root)
    map_ids = syscalls.map_ids

    def map_and_write(source, view, namespace):
        map_ids(source, view, namespace)
        run("touch", f"{view}/.container/mine", user=ANA, check=False)

    monkeypatch.setattr(syscalls, "map_ids", map_and_write)
    site.call("prolog", JOB + 1)
    assert (container / "etc/work").read_text() == "mine\n"
    assert not (container / "mine").exists()


def test_the_service_reads_only_a_few_of_a_containers_names(tmp_path, monkeypatch):
    """It does so in the process that sends every caller's signs of life."""
    for number in range(50):
        os.mkfifo(tmp_path / str(number))
    entries = iter(list(os.scandir(tmp_path)))
    monkeypatch.setattr(watcher, "MOST_NAMES", 10, raising=False)
    with open_directory(str(tmp_path)) as directory, monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda _: nullcontext(entries))
        assert watcher._has_only_whiteouts(directory)
    assert len(list(entries)) == 40
