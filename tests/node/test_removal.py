"""Removal stays inside its target, whatever the target holds. The canary fixture checks that it does."""

import os

import pytest

from enroot_lifecycle.linux import removal
from enroot_lifecycle.linux.clock import Deadline
from harness.site import run
from lab import linux
from lab.users import ANA, BEN

JOB = 7


@pytest.fixture(params=["epilog", "sweep"])
def clean(site, request):
    """Ends job 7 in one of the two ways."""
    site.prolog(JOB)

    def end():
        if request.param == "epilog":
            site.epilog(JOB)
        else:
            site.cli("sweep", check=False)

    end.trace = lambda: site.trace("epilog", JOB) if request.param == "epilog" else site.trace("sweep")
    return end


def test_a_link_at_the_target(site, canary, clean):
    run("ln", "-s", canary, site.data() / "pyxis_7.0", user=ANA)
    clean()
    assert site.leftovers() == []


def test_a_link_above_the_target(site, canary, clean):
    site.data().rmdir()
    site.data().symlink_to(canary)
    os.lchown(site.data(), ANA.uid, ANA.gid)
    clean()
    assert site.events("removed") == []


def test_links_inside_the_target(site, canary, clean):
    container = site.container("pyxis_7.0")
    script = (
        f"ln -s {canary} link; ln {canary}/file etc/hard; rm .lock; ln -s {canary}/file .lock; chmod 0 etc"
    )
    run("sh", "-ec", script, user=ANA, cwd=container)
    clean()
    assert site.leftovers() == []


@pytest.mark.parametrize("step", [("os.rename", "pyxis_7.0"), ("Popen", "'rm'")])
def test_a_directory_swapped_for_a_link_after_the_check(site, canary, clean, step):
    site.container("pyxis_7.0")
    cleaning = clean.trace().run_to(*step)
    [name] = site.names()
    run("sh", "-ec", f"mv {name} aside; ln -s {canary} {name}", user=ANA, cwd=site.data())
    cleaning.finish()
    assert site.names() == ["aside"]


def test_the_data_directory_swapped_for_a_link_after_the_check(site, canary, clean):
    site.container("pyxis_7.0")
    cleaning = clean.trace().run_to("os.rename", "pyxis_7.0")
    site.data().rename(site.disk / "aside")
    site.data().symlink_to(canary)
    cleaning.finish()
    assert "pyxis_7.0" not in os.listdir(site.disk / "aside")


@pytest.mark.parametrize("where", ["pyxis_7.0", "pyxis_7.0/etc"])
@pytest.mark.parametrize("kind", ["tmpfs", "bind"])
def test_a_container_with_a_mount_stays_whole_until_it_is_unmounted(site, canary, clean, kind, where):
    container = site.container("pyxis_7.0")
    run("mount", *(["--bind", canary] if kind == "bind" else ["-t", "tmpfs", "tmpfs"]), site.data() / where)
    clean()
    assert "mount" in site.reasons("kept")
    linux.detach(site.data() / where)
    assert (container / "etc/payload").exists()
    site.sweep()
    assert site.leftovers() == []


def test_a_mount_that_comes_after_the_check(site, canary, clean):
    container = site.container("pyxis_7.0")
    cleaning = clean.trace().run_to("os.rename", "pyxis_7.0")
    run("mount", "--bind", canary, container / "etc")
    cleaning.finish()
    assert "it holds a mount" in site.reasons("failed")


@pytest.mark.parametrize("locked", [False, True])
def test_a_depth_of_5000(site, clean, locked):
    directory = os.open(site.container("pyxis_7.0"), os.O_RDONLY)
    for depth in range(5000):
        os.mkdir("d", 0 if locked and depth % 1000 == 999 else 0o700, dir_fd=directory)
        os.chown("d", ANA.uid, ANA.gid, dir_fd=directory)
        directory, above = os.open("d", os.O_RDONLY, dir_fd=directory), directory
        os.close(above)
    os.close(directory)
    clean()
    assert site.leftovers() == []


def programs_started(cleaning):
    steps = list(iter(cleaning.step, None))
    cleaning.close()
    return [step.split("'")[3] for step in steps if "Popen" in step and "squeue" not in step]


@pytest.mark.parametrize("shape", ["wide", "deep", "many containers"])
def test_locked_directories_cost_no_process_each(site, canary, clean, shape):
    directory = os.open(site.container("pyxis_7.0"), os.O_RDONLY)
    for number in range({"wide": 15_000, "deep": 5000}.get(shape, 0)):
        os.mkdir(name := f"d{number}", 0 if shape == "deep" else 0o555, dir_fd=directory)
        os.chown(name, ANA.uid, ANA.gid, dir_fd=directory)
        if number % 100 == 0:
            os.link(canary / "file", f"{name}/hard", dst_dir_fd=directory)
            os.symlink(canary / "pyxis_7.0/locked", f"{name}/link", dir_fd=directory)
        if shape == "deep":
            directory, above = os.open(name, os.O_RDONLY, dir_fd=directory), directory
            os.close(above)
    os.close(directory)
    for step in range(1, 50 if shape == "many containers" else 0):
        (site.container(f"pyxis_7.{step}") / "etc").chmod(0o555)
    assert programs_started(clean.trace()) == ["rm", "rm"]
    assert site.leftovers() == []


def test_a_locked_directory_swapped_for_a_link_as_it_is_unlocked(site, canary, clean):
    (site.container("pyxis_7.0") / "etc").chmod(0o500)
    cleaning = clean.trace().run_to("os.chmod", "/proc/self/fd")
    [trash] = site.data().iterdir()
    run("sh", "-ec", f"mv etc aside; ln -s {canary}/pyxis_7.0/locked etc", user=ANA, cwd=trash)
    cleaning.finish()
    assert site.leftovers() == []


def test_unlocking_stops_at_a_mount_that_comes_late(site, clean):
    (site.container("pyxis_7.0") / "etc").chmod(0o500)
    cleaning = clean.trace().run_to("Popen", "'rm'")
    [point] = site.data().glob("*/etc")
    run("mount", "-t", "tmpfs", "-o", f"uid={ANA.uid},mode=500", "tmpfs", point)
    cleaning.finish()
    assert point.stat().st_mode & 0o777 == 0o500


def test_mode_000_fifos_and_odd_names(site, clean):
    for name in ("pyxis_a\nb_7", "pyxis_\udcff_7", "pyxis_ -rf *_7"):
        script = 'mkfifo fifo; mkdir -- -rf; touch -- -rf/x "$1"; chmod 0 -- -rf etc/payload etc .'
        run("sh", "-ec", script, "sh", name, user=ANA, cwd=site.container(name))
    run("mkfifo", site.data() / "pyxis_7.1", user=ANA)
    site.data().chmod(0)
    clean()
    assert site.leftovers() == []


def test_trash_that_cannot_be_deleted_blocks_no_other(site, clean):
    roots = site.container("pyxis_7.0") / "roots"
    (roots / "file").parent.mkdir()
    (roots / "file").touch()
    site.container("pyxis_7.1")
    clean()
    site.container("pyxis_9001.4294967291", ANA)
    site.container("pyxis_9002.4294967291", BEN)
    [failed] = site.sweep(status=1)["failed"]
    assert "Permission denied" in failed["reason"]
    assert ([site.data() / name for name in site.names()], site.names(BEN)) == (
        [site.data() / os.path.basename(failed["path"])],
        [],
    )


def test_a_process_too_deep_to_see_keeps_its_owners_containers(site, clean):
    container = site.container("pyxis_7.0")
    site.hold(
        f"cd {container}; for n in {{1..30}}; do mkdir {'d' * 200}; cd {'d' * 200}; done; exec bash", ANA
    )
    clean()
    assert container.exists()
    assert "cannot tell what process" in site.reasons("kept")


def test_a_mount_is_seen_when_the_path_to_it_leads_through_a_link(site, canary):
    container = site.container("pyxis_7.0")
    run("mount", "--bind", canary, container / "etc")
    (site.root / "alias").symlink_to(site.data())
    path = str(site.root / "alias/pyxis_7.0")
    assert removal.delete([path], Deadline(10)) == {path: "it holds a mount"}
