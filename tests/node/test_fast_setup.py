"""`init --shared`, what `doctor` says of the caches and of speed, and caches of earlier settings."""

import os
import stat
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.doctor import faster, shared
from enroot_lifecycle.doctor.examine import checks_in
from enroot_lifecycle.doctor.strategy import Strategy
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.setup import shared as setup
from enroot_lifecycle.state import events
from enroot_lifecycle.state.directory import State
from harness import commands
from harness.node_image import NodeImage
from harness.site import age, run, snapshot
from lab.users import ANA, BEN

MODES = {".": 0o755, "users": 0o1777, "site": 0o755, "reports": 0o1777}


def modes(top):
    return {name: stat.S_IMODE((top / name).stat().st_mode) for name in MODES}


def findings(look):
    return [(each.id, each.message) for check in checks_in(shared) for each in check(look())]


def use_shared(site, top):
    site.configure(
        paths={"reports": top / "reports"}, images={"cache": f"{top}/users/$(id -u)", "shared": top / "site"}
    )


def test_init_sets_the_caches_and_the_reports_and_prints_how_to_make_them(site, look, tmp_path):
    top = site.root / "a b's/enroot"
    result = commands.run("init", "--root", NodeImage(tmp_path).root, "--shared", f"{top}/")
    settings = file.parse(result.stdout)
    assert (settings.images.cache, settings.images.shared, settings.paths.reports) == (
        f"{top}/users/{{uid}}",
        f"{top}/site",
        f"{top}/reports",
    )
    assert not top.exists()
    run("sh", "-c", result.stderr.split("`")[1])
    assert modes(top) == MODES


@pytest.mark.parametrize("directory", ["/tmp", "/a/$USER", "/a/$(reboot)", "/a\nb", ""])
def test_init_refuses_a_directory_that_is_not_plainly_one_of_its_own(tmp_path, directory):
    result = commands.run("init", "--root", NodeImage(tmp_path).root, "--shared", directory)
    assert (result.returncode, "[images]" in result.stdout) == (2, False)


def test_the_directories_are_made_once_and_doctor_finds_them_sound(site, look):
    top, mask = site.root / "shared/enroot", os.umask(0o077)
    try:
        for _ in range(2):
            setup.make(setup.check(str(top), "root"))
    finally:
        os.umask(mask)
    use_shared(site, top)
    site.prolog(1)
    assert (modes(top), findings(look)) == (MODES, [])


def test_an_account_that_owns_the_directory_must_be_named_and_then_does_the_work(site):
    (top := site.root / "shared").mkdir()
    os.chown(top, BEN.uid, BEN.gid)
    with pytest.raises(Failure, match="others can change"):
        setup.make(setup.check(str(top), "root"))
    assert os.listdir(top) == []
    setup.make(setup.check(str(top), "ben"))
    assert (modes(top), {(top / name).stat().st_uid for name in MODES}) == (MODES, {BEN.uid})


@pytest.mark.parametrize("prepared", ["ln -s {canary} top", "mkdir -m 777 top", "ln -s {canary}/new top"])
def test_what_a_user_has_prepared_is_neither_followed_nor_changed(site, canary, prepared):
    (scratch := site.root / "scratch").mkdir()
    scratch.chmod(0o1777)
    run("sh", "-c", prepared.format(canary=canary), user=ANA, cwd=scratch)
    before = snapshot(scratch)
    with pytest.raises(Failure):
        setup.make(setup.check(f"{scratch}/top/below", "root"))
    assert snapshot(scratch) == before


@pytest.mark.parametrize("has_run_jobs", [False, True])
@pytest.mark.parametrize(
    ("spoil", "id", "cause"),
    [
        ("chmod 755 users", "cache-unusable", "images.cache: "),
        ("rmdir users", "cache-unusable", "images.cache: "),
        ("mount --bind -o ro users users", "cache-unusable", "read-only"),
        ("chmod 700 site", "cache-unusable", "images.shared: "),
        ("chmod 777 site", "cache-unusable", "others can change"),
        ("chmod 777 reports", "reports-unusable", "replace each other's"),
        ("chmod 755 reports", "reports-unusable", "mode 0755"),
        ("rmdir reports", "reports-unusable", "no such file"),
    ],
)
def test_doctor_finds_a_directory_that_users_cannot_use(site, look, spoil, id, cause, has_run_jobs):
    setup.make(setup.check(str(top := site.root / "shared"), "root"))
    use_shared(site, top)
    if has_run_jobs:
        site.prolog(1)
    run("sh", "-c", spoil, cwd=top)
    [(found, message)] = findings(look)
    assert (found, cause in message) == (id, True), message


def test_caches_that_the_admin_makes_are_judged_by_the_nodes_real_users(site, look):
    run("install", "-d", "-o", "ana", site.root / "caches/ana")
    site.configure(images={"cache": site.root / "caches/$USER"})
    assert findings(look) == []
    site.prolog(1)
    assert findings(look) == []
    site.prolog(2, BEN)
    assert "ben cannot use" in findings(look)[0][1]


@pytest.mark.parametrize("cache", ["$HOME/images", "/var/cache/images-$UID"])
def test_the_fix_for_a_cache_opens_no_directory_that_holds_other_things(site, look, monkeypatch, cache):
    site.configure(images={"cache": cache})
    site.prolog(1)
    monkeypatch.setattr(shared, "_shut_out", lambda *_: "it is closed")
    [finding] = shared.image_cache(look())
    assert (finding.id, "1777 /" in finding.fix) == ("cache-unusable", False)


def test_a_step_whose_cache_cannot_be_made_says_so_in_the_jobs_log(site, product):
    site.configure(images={"cache": site.images / "$USER"})
    site.prolog(7)
    (default := Path(CLUSTER_FILE)).parent.mkdir(exist_ok=True)
    default.write_text(site.cluster.read_text())
    command = [product / "python", "-m", "enroot_lifecycle", "importer", "--", "get", "docker://a"]
    assert run(*command, user=ANA, env={"SLURM_JOB_ID": "7", "PATH": "/usr/bin"}, check=False).returncode == 1
    site.epilog(7)
    assert "cannot make the image cache" in site.reasons("refused")


def cached_image(cache, days):
    (entry := cache / "v1/image.x").mkdir(parents=True)
    (entry / "image.sqsh").write_text("x")
    run("chown", "-R", "ana:", cache)
    age(entry, days)
    return entry


def test_the_sweep_goes_on_pruning_caches_that_the_cluster_file_has_left(site):
    site.prolog(1)
    site.epilog(1)
    default = cached_image(site.path("cache") / f"enroot-lifecycle-{ANA.uid}", days=31)
    site.configure(images={"cache": site.disk / "first/$USER"})
    site.call_sweep()
    assert not default.exists()
    idle, recent = cached_image(site.disk / "first/ana", days=31), site.disk / "first/ana/v1/image.y"
    run("mkdir", recent, user=ANA)
    layer = site.path("cache") / ("0" * 64)
    run("install", "-o", "ana", "/dev/null", layer)
    age(layer, 31)
    site.configure(images={"cache": site.disk / "second/$USER"}, paths={"cache": site.disk / "layers/$USER"})
    site.call_sweep()
    assert (idle.exists(), layer.exists(), recent.exists()) == (False, False, True)
    age(recent, 31)
    site.call_sweep()
    assert not recent.exists()


@pytest.mark.needs("bindfs")
def test_a_former_cache_that_other_nodes_may_share_is_left_and_reported(site, look):
    (nfs := site.root / "nfs").mkdir()
    run("bindfs", site.images, nfs)
    site.configure(images={"cache": nfs / "$USER"})
    entry = cached_image(nfs / "ana", days=31)
    site.call_sweep()
    site.configure(images={"cache": None})
    site.call_sweep()
    assert ([id for id, _ in findings(look)], entry.exists()) == (["cache-abandoned"], True)
    subprocess.run(["rm", "-r", nfs / "ana"], check=True)
    assert findings(look) == []


def test_the_advice_goes_against_the_longest_wait_and_ends_when_all_is_set(site, look, monkeypatch):
    def advice(strategy=Strategy("store", "", steps="store")):  # noqa: B008
        return faster.advice(look(), strategy, [])

    assert advice(Strategy("extract", "", {"store": "no place"})).endswith("which this prevents: no place")
    assert advice(Strategy("store", "", steps="enroot", steps_reason="no wrapper")).endswith("no wrapper")
    monkeypatch.setattr(faster, "programs", SimpleNamespace(PATH=str(site.bin)))
    assert advice().startswith("install igzip")
    (site.bin / "igzip").touch()
    assert advice().startswith("run `init --shared DIR`")
    journal = events.Journal("service")
    journal.state = State(str(site.state))
    journal.log(ANA.uid, 1, "fetched", "an image", "imported", 60)
    journal.log(ANA.uid, 1, "made", "pyxis_1.0", "overlay", 120, unpacked=True)
    journal.log(ANA.uid, 1, "made", "pyxis_1.1", "overlay", 600, unpacked=True, strategy="layers")
    assert advice().startswith("set precreate.trusted_image_dirs") and "2m for first uses" in advice()
    site.configure(precreate={"trusted_image_dirs": [site.images]})
    assert advice().startswith('set precreate.first_use = "lazy"')
    site.configure(precreate={"first_use": "lazy"}, images={"cache": "$HOME/images"})
    assert "waited 1m for imports" in advice()
    site.configure(images={"shared": "/shared/site"})
    assert advice() == faster.NOTHING


def test_the_advice_names_a_store_in_ram_that_keeps_no_image_between_jobs(site, look):
    def advice():
        return faster.advice(look(), Strategy("store", "", steps="store"), [])

    site.configure(paths={"data": f"{site.add_ram('ram')}/user-$(id -u)"})
    assert advice() == faster.IN_MEMORY
    site.configure(store={"budget": "50%"})
    assert advice() != faster.IN_MEMORY
    site.configure(store={"budget": None}, paths={"store": site.disk / "store"})
    assert advice() != faster.IN_MEMORY
