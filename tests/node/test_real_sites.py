"""Modes, owners and mounts as sites have them: what the hooks do there, and what `doctor` says."""

import os
from pathlib import Path

import pytest

from enroot_lifecycle.doctor import access, node
from enroot_lifecycle.doctor.examine import checks_in
from enroot_lifecycle.doctor.facts import Skipped
from enroot_lifecycle.doctor.slurm import jail
from enroot_lifecycle.doctor.strategy import choose_strategy
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.setup import purge, trials
from enroot_lifecycle.site import guard, site_hooks, slurm_conf
from enroot_lifecycle.stack import slurmd
from harness.site import run
from lab.users import ANA, BEN, CY

STORE = ".enroot-lifecycle-store"


def ids(findings):
    return [finding.id for finding in findings]


def mend(finding):
    run("sh", "-c", finding.fix.split("`")[1])


def request(site, job, image, user=ANA):
    site.prolog(job, user, comment=f"enroot:main={image}")
    return site.data(user) / f"pyxis_main_{job}"


def store_of(container):
    """Where the store that holds the container's overlay lies."""
    reached = Path(os.readlink(os.readlink(container).partition("/root/")[0] + "/home")).parents[2]
    covered = (Path(m.point).parent for m in MountTable().mounts if m.source == "enroot-lifecycle-cover")
    return next(place for place in covered if place.samefile(reached))


@pytest.mark.parametrize(("mode", "owner"), [("777", 0), ("1777", CY.uid), ("775", 0)])
def test_the_store_keeps_out_of_a_directory_that_others_can_change(site, look, image, mode, owner):
    run("install", "-d", "-m", mode, "-o", owner, "-g", ANA.gid, site.disk / "data")
    for job, user in enumerate((ANA, BEN), 1):
        assert store_of(request(site, job, image, user)) == site.disk / STORE
        site.epilog(job, user)
    site.cli("warm", image)
    assert (site.mounts(), sorted(os.listdir(site.disk / "data"))) == ([], ["user-1500", "user-1501"])
    findings = [*node.store_place(look()), *access.user_directories(look())]
    made = choose_strategy(look(), findings)
    assert (findings, made.way, made.tried, f"{site.disk}/{STORE}," in made.reason) == (
        [],
        "store",
        True,
        True,
    )


@pytest.mark.parametrize("squat", ["mkdir", "ln -s /root"])
def test_a_user_who_takes_the_stores_name_first_gains_nothing(site, image, squat):
    run("mkdir", "-m", "1777", site.disk / "data")
    run(*squat.split(), site.disk / "data" / STORE, user=BEN)
    assert store_of(request(site, 1, image)) == site.disk / STORE


def test_the_state_directorys_disk_is_the_last_resort_and_memory_is_none(site, look, image):
    site.disk.chmod(0o777)
    assert not request(site, 1, image).is_symlink()
    made = choose_strategy(look(), findings := [])
    assert (made.way, ids(findings)) == ("extract", ["no-overlays"])
    assert "someone other than root can change" in made.why_not["store"]

    site.configure(paths={"state": (other := site.add_disk("other")) / "state"})
    assert store_of(request(site, 2, image)) == other / "state/store"
    [finding] = node.store_place(look())
    assert finding.id == "store-elsewhere"
    mend(finding)
    assert store_of(request(site, 3, image)) == site.disk / "data" / STORE


def test_a_store_is_found_and_emptied_after_a_better_place_has_opened(site, slurm, image):
    run("mkdir", "-m", "777", site.disk / "data")
    container = request(site, job := slurm.allocate(), image)
    (site.disk / "data").chmod(0o1777)
    (site.state / "stores.json").unlink()
    site.sweep()
    assert (container / "etc/release").exists()
    site.epilog(job)
    assert (list(site.store_path(site.disk / STORE).glob("v2/*/*")), site.leftovers()) == ([], [])
    purge.remove_directories(site.settings)
    assert not (site.disk / STORE).exists()


def test_a_store_whose_parent_is_opened_is_emptied_once_it_holds_no_container(site, look, slurm, image):
    container, first = request(site, job := slurm.allocate(), image), site.store_place()
    (site.disk / "data").chmod(0o777)
    site.sweep()
    assert (container / "etc/release").exists() and str(first) in purge.inventory(site.settings)
    [finding] = node.store_stranded(look())
    mend(finding)
    site.epilog(job)
    assert (site.mounts(), len(list(site.store_path(first).glob("v2/images/image.*")))) == ([], 1)

    (site.disk / "data").chmod(0o777)
    site.sweep()
    assert (os.listdir(first), list(node.store_stranded(look()))) == ([], [])
    purge.remove_directories(site.settings)
    assert not first.exists()


@pytest.mark.parametrize(("entry", "goes"), [("v1/1500/image.x", True), ("v1/image.x", False)])
def test_a_stranded_store_of_version_1_is_emptied_and_an_image_cache_is_not(site, entry, goes):
    run("mkdir", "-m", "777", site.disk / "data")
    (site.store_place() / entry).mkdir(parents=True)
    (site.store_place() / entry / "meta.json").touch()
    site.sweep()
    assert (os.listdir(site.store_place()) == []) == goes


def test_another_directory_of_roots_under_the_stores_name_is_not_emptied(site):
    run("mkdir", "-m", "777", site.disk / "data")
    (site.disk / "data/roots/v2/precious").mkdir(parents=True)
    run("mv", site.disk / "data/roots", site.store_path(), user=BEN)
    site.sweep()
    assert (site.store_path() / "v2/precious").exists()


@pytest.mark.parametrize(
    ("made", "umask"), [("data/user-1501", 0o077), ("data", 0o022)], ids=["by enroot", "by hand"]
)
def test_a_parent_that_a_user_made_is_named_with_the_command_that_mends_it(site, look, made, umask):
    run("mkdir", "-m", "1777", site.root / "enroot")
    site.configure(paths={"data": f"{site.root}/enroot/data/user-$UID"})
    run("mkdir", "-p", site.root / "enroot" / made, user=BEN, umask=umask)
    [finding] = access.user_directories(look())
    assert (finding.id, finding.file) == ("directory-blocked", f"{site.root}/enroot/data")
    assert "belongs to ben (uid 1501)" in finding.message
    mend(finding)
    assert list(access.user_directories(look())) == []
    site.prolog(1)
    run("touch", site.data() / "file", user=ANA)


def test_the_trials_leave_only_what_all_users_share(site, look):
    run("install", "-d", "-m", "750", "-g", ANA.gid, site.disk / "members")
    site.configure(
        paths={"cache": f"{site.disk}/members/group-$(id -g)/$USER", "temp": f"{site.disk}/temp/$UID/a/b"},
        precreate={"trusted_owners": ["root"]},
    )
    findings = [finding for check in checks_in(access) for finding in check(look())]
    made = choose_strategy(look(), findings)
    assert (findings, made.way, "otherwise store" in made.reason) == ([], "trusted", True)
    left = {str(path.relative_to(site.disk)) for path in site.disk.rglob("*") if STORE not in str(path)}
    assert left == {"lost+found", "members", "temp", "data"}
    assert (site.mounts(), list(site.store_path().glob("v2/*/*"))) == ([], [])


@pytest.mark.parametrize("trusted", [[], ["root"]], ids=["store", "trusted"])
def test_an_overlay_keeps_the_restrictions_of_the_data_path(site, look, image, trusted):
    closed = site.add_ram("closed", "noexec,nosuid,nodev")
    site.configure(
        paths={"data": f"{closed}/user-$UID", "store": site.disk / "store"},
        precreate={"trusted_owners": trusted},
    )
    container = request(site, 1, image)
    restrictions = os.ST_NOEXEC | os.ST_NOSUID | os.ST_NODEV
    assert (container.is_symlink(), os.statvfs(container).f_flag & restrictions) == (True, restrictions)
    assert ids([*access.data_mount(look()), *access.user_directories(look())]) == ["data-noexec"]
    assert [each.stops_programs for each in trials.obstacles(site.settings, ["data", "cache"])] == [True]


def test_a_temp_path_that_holds_no_whiteouts(site, look):
    for name in ("ram", "merged", "disk/lower", "disk/upper", "disk/work"):
        (site.root / name).mkdir()
    run("mount", "-t", "ramfs", "ramfs", site.root / "ram")
    layers = ",".join(f"{name}dir={site.disk}/{name}" for name in ("lower", "upper", "work"))
    run("mount", "-t", "overlay", "-o", layers, "overlay", site.root / "merged")
    for name, findings in (("ram", 1), ("merged", 1), ("disk", 0)):
        site.configure(paths={"temp": f"{site.root}/{name}/temp"})
        assert ids(access.temp_whiteouts(look())) == ["temp-no-whiteouts"] * findings
    assert os.listdir(site.root / "ram") == []


def test_the_prolog_makes_the_runtime_path_of_pyxis(site, look):
    site.configure(pyxis={"runtime_path": (path := site.root / "above/pyxis")})
    assert ids(node.pyxis_runtime_path(look())) == ["pyxis-runtime-parent"]
    site.prolog(1)
    assert (path.stat().st_mode & 0o7777, ids(node.pyxis_runtime_path(look()))) == (0o755, [])
    path.rmdir()
    assert ids(node.pyxis_runtime_path(look())) == ["pyxis-runtime-missing"]


def test_a_kernel_that_denies_users_their_namespaces(look, monkeypatch):
    def refuse(_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(trials.syscalls, "unshare", refuse)
    assert ids(access.user_namespaces(look())) == ["userns-denied"]


def test_a_package_that_users_cannot_load(site, look):
    site.configure(enroot={"wrapper": True}, hooks={"python": (python := site.bin / "python")})
    python.write_text("#!/bin/sh\n")
    python.chmod(0o700)
    findings = list(access.package_for_users(look()))
    assert (ids(findings), choose_strategy(look(), findings).steps) == (["package-closed"], "enroot")


def test_a_jail_must_show_steps_the_same_directories(site, look):
    site.prolog(1)
    plugin = f"required chroot.so {site.root}/jail\n"
    assert ids(jail(look(plugin))) == ["paths-hidden"]
    run("mount", "--mkdir", "--bind", site.disk, f"{site.root}/jail{site.disk}")
    assert ids(jail(look(plugin))) == []
    site.configure(enroot={"wrapper": True})
    assert ids(jail(look(plugin))) == ["wrapper-not-found"]
    (copy := site.root / "jail/usr/local/bin/enroot").parent.mkdir(parents=True)
    copy.write_bytes(slurmd.WRAPPER_MARK)
    copy.chmod(0o755)
    assert ids(jail(look(plugin))) == []


@pytest.mark.parametrize("key", ["cache", "temp"])
def test_doctor_neither_follows_a_users_link_nor_tells_the_admin_to(site, look, key):
    run("mkdir", "-m", "777", site.disk / "open")
    run("install", "-d", "-m", "700", "-g", CY.gid, roots := site.disk / "roots")
    run("ln", "-s", roots, link := site.disk / "open/link", user=BEN)
    site.configure(paths={key: link})
    before = roots.stat()
    if key == "temp":
        with pytest.raises(Skipped, match="is a link that root does not follow"):
            list(access.temp_whiteouts(look()))
    [finding] = access.user_directories(look())
    mend(finding)
    assert (roots.stat(), list(access.user_directories(look()))) == (before, [])
    assert "is a link of ben" in finding.message


def test_a_users_link_lends_the_trials_no_group_and_keeps_nothing_of_theirs(site, look):
    run("mkdir", "-m", "777", site.disk / "open", anyones := site.disk / "anyones")
    run("install", "-d", "-m", "770", "-g", CY.gid, members := site.disk / "members")
    for target, findings in ((anyones, []), (members, ["directory-blocked"])):
        run("ln", "-sfn", target, site.disk / "open/link", user=BEN)
        site.configure(paths={"cache": f"{site.disk}/open/link/$UID"})
        assert (ids(access.user_directories(look())), os.listdir(target)) == (findings, [])


def test_a_users_link_above_the_data_path_is_not_given_to_root(site, look):
    site.disk.chmod(0o777)
    run("mkdir", "-m", "777", site.disk / "anyones")
    run("ln", "-s", site.disk / "anyones", link := site.disk / "link", user=BEN)
    site.configure(paths={"data": f"{link}/$UID", "state": site.add_disk("other") / "state"})
    [finding] = node.store_place(look())
    assert finding.fix.startswith(f"set paths.store: {link} is a link of ben")


def test_the_command_of_a_finding_spares_a_link_that_is_laid_later(site, look):
    run("mkdir", "-m", "1777", site.disk / "open")
    run("mkdir", "-m", "700", bens := site.disk / "open/bens", user=BEN)
    site.configure(paths={"cache": f"{bens}/$UID"})
    [finding] = access.user_directories(look())
    run("mkdir", "-m", "700", roots := site.disk / "roots")
    run("sh", "-c", f"rmdir {bens} && ln -s {roots} {bens}", user=BEN)
    run("sh", "-c", finding.fix.split("`")[1], check=False)
    assert (roots.stat().st_mode & 0o7777, bens.lstat().st_uid) == (0o700, BEN.uid)


def test_the_trial_runs_its_own_program_though_the_name_leads_to_another(site, monkeypatch):
    run("mkdir", "-m", "777", data := site.disk / "shared")
    site.configure(paths={"data": data})
    (data / "other").write_text(f"#!/bin/sh\n: >{data}/ran\n")
    (data / "other").chmod(0o755)
    really_run = trials.programs.run

    def swap_and_run(*arguments, **options):
        os.rename(data / "other", next(data.glob(f"{trials.PREFIX}*")))
        (data / "other").touch()
        return really_run(*arguments, **options)

    monkeypatch.setattr(trials.programs, "run", swap_and_run)
    monkeypatch.setattr(trials, "USERS", trials.USERS[:1])
    assert (trials.obstacles(site.settings, ["data"]), os.listdir(data)) == ([], ["other"])


def test_a_runtime_path_of_pyxis_that_users_cannot_enter(site, look):
    run("mkdir", "-m", "700", site.settings.pyxis.runtime_path)
    [finding] = node.pyxis_runtime_path(look())
    mend(finding)
    assert (finding.id, list(node.pyxis_runtime_path(look()))) == ("directory-blocked", [])


def test_records_in_memory_have_copies_in_a_store_that_lies_elsewhere(site):
    run("mkdir", "-m", "777", site.disk / "data")
    site.prolog(1)
    copies = site.disk / STORE / f"records/{ANA.uid}"
    assert os.listdir(copies) == site.records() != []
    site.epilog(1)
    assert list(copies.glob("*.live")) == []


def test_a_hook_that_spares_the_data_path_and_not_the_store(site, tmp_path):
    spared = "".join(f"-path {site.disk}/{name} -prune -o " for name in ("data", "cache"))
    (script := tmp_path / "epilog").write_text(
        f'#!/bin/sh\nfind {site.disk} {spared} -user "$SLURM_JOB_USER" -exec rm -rf {{}} +\n'
    )
    script.chmod(0o755)
    (tmp_path / "slurm.conf").write_text(f"Epilog={script}\n")
    conf = slurm_conf.read(str(tmp_path / "slurm.conf"), Path("/"))
    assert site_hooks.conflicts(conf, Path("/"), site.settings) == []
    run("mkdir", "-m", "777", site.disk / "data")
    [conflict] = site_hooks.conflicts(conf, Path("/"), site.settings)
    assert conflict.removes and f"{site.disk}/{STORE}" in conflict.hidden


def test_a_guard_drains_no_node_when_a_user_owns_the_way_to_the_data(site, monkeypatch):
    run("mkdir", "-m", "1777", top := site.disk / "tmp")
    run("mkdir", "-p", top / "enroot/data/mine", top / "litter", user=ANA)
    monkeypatch.setattr(guard, "RETIRED", str(site.bin))
    (site.bin / "wipe").write_text(f'#!/bin/sh\nfind {top} -user "$SLURM_JOB_USER" -delete\n')
    (site.bin / "wipe").chmod(0o755)
    (site.bin / "guard").write_bytes(guard.text("/wipe", [f"{top}/enroot/data"]))
    run("sh", site.bin / "guard", env=site.environment(1))
    assert (os.listdir(top), os.listdir(top / "enroot/data")) == (["enroot"], ["mine"])
