"""How long layers stay, what they count for, and containers on them that outlive their jobs."""

import itertools
import json
import random
import shutil

import pytest

from enroot_lifecycle.provision import flatten
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from harness.layers import BASE, digest_of, layer
from harness.site import run, snapshot
from harness.steps import entries
from lab.users import ANA, BEN

pytestmark = pytest.mark.pyxis

WHITEOUTS = layer("etc", ("etc/.wh.release", ""), "opt", ("opt/.wh..wh..opq", ""), ("opt/new", "new"))
ONE, TWO = (layer(("version", number)) for number in "12")


def held(site, *archives):
    return [any(digest_of(each)[7:] in name for name in entries(site)) for each in archives]


def images(site):
    items = json.loads(site.cli("status", "--json").stdout)["items"]
    return {item["source"].partition("#")[2]: item for item in items if item["kind"] == "image"}


def sweep(site, steps):
    return site.call_sweep(lambda _: {job: user.uid for user, job in steps.jobs.items()})


def test_a_layer_stays_while_any_image_needs_it_and_goes_with_the_last(site, steps, registry):
    site.configure(store={"idle_after": "0s"})
    steps.start(registry.push("app:1", BASE, ONE))
    theirs = steps.start(registry.push("app:2", BASE, TWO), BEN)
    steps.end_job(ANA)
    sweep(site, steps)
    assert (held(site, BASE, ONE, TWO), (theirs / "etc/release").read_text()) == (
        [True, False, True],
        "one\n",
    )
    steps.end_job(BEN)
    sweep(site, steps)
    assert entries(site) + site.leftovers() + site.leftovers(BEN) == []


def test_what_a_failed_pull_left_serves_the_next_and_otherwise_goes(site, steps, registry):
    wrong = registry.push("app:wrong", BASE, ONE, diff_ids=[digest_of(BASE), digest_of(TWO)])
    for _ in range(2):
        steps.refusal(wrong, ENROOT_MAX_CONNECTIONS="1")
    assert (held(site, BASE, TWO), registry.downloads(BASE)) == ([True, False], 1)
    site.configure(store={"idle_after": "0s"})
    steps.end_job()
    sweep(site, steps)
    assert entries(site) + site.leftovers() == []


def test_status_the_budget_and_a_share_count_a_layer_once(site, steps, registry, command):
    site.configure(store={"budget": "1536K"})
    for number, top in enumerate((ONE, TWO), 1):
        steps.start(registry.push(f"app:{number}", BASE, top))
        assert steps.way() == "layers"
    found = images(site)
    assert sorted(found) == ["app:1", "app:2"] and 1 << 20 < sum(i["bytes"] for i in found.values()) < 5 << 18
    for layers in (item["layers"] for item in found.values()):
        assert layers["count"] == 2 and 0 < layers["own_bytes"] < 1 << 16 < 1 << 20 < layers["shared_bytes"]
    assert site.cli("status").stdout.count(" shared ") == command("status").count(" shared ") == 2
    steps.end_job()
    sweep(site, steps)
    assert held(site, BASE, ONE, TWO) == [True] * 3
    other = layer(("other", random.Random(1).randbytes(1 << 20)))
    steps.start(registry.push("other:1", other))
    assert (held(site, BASE, ONE, TWO, other), list(images(site))) == ([False] * 3 + [True], ["other:1"])


def test_a_sweep_that_is_killed_at_any_step_leaks_nothing(site, steps, registry):
    site.configure(store={"idle_after": "0s"})
    steps.start(registry.push("app:1", BASE, ONE))
    steps.end_job()
    steps.service.kill()
    run("cp", "-a", store := site.store_path() / "v2", saved := site.root / "saved")
    for count in itertools.count(1):
        traced = site.trace("sweep", "--node", "n1").run_to("take", "image")
        pending = [traced.step() for _ in range(count)][-1]
        traced.kill() if pending else traced.close()
        sweep(site, steps)
        assert entries(site) + site.leftovers() == []
        if not pending:
            break
        run("cp", "-aT", saved, store)
    assert count > 10


def test_a_layer_that_has_lost_files_is_fetched_again_alone(site, steps, registry):
    steps.start(image := registry.push("app:1", BASE, ONE))
    steps.end_job()
    [lost] = site.store_path().glob("v2/images/*/private/tree/*/opt/large")
    lost.unlink()
    sweep(site, steps)
    assert (steps.start(image) / "opt/large").exists() and steps.way() == "layers"
    assert registry.downloads(BASE) == 2


def test_without_idmapped_mounts_each_user_has_layers_of_their_own(site, steps, registry):
    steps.service.kill()
    steps.service.start(**{"syscalls.map_ids": "lambda *_: open('/no/idmapped/mounts')"})
    image = registry.push("app:1", BASE, WHITEOUTS)
    for count, user in ((4, ANA), (8, BEN), (8, ANA)):
        made = steps.start(image, user)
        run("touch", "opt/new", user=user, cwd=made)
        assert (steps.way(user), len(entries(site)), (made / "opt/large").exists()) == (
            "layers",
            count,
            False,
        )
    assert "no idmapped mounts" in site.reasons("made")


@pytest.fixture
def named(site, steps, registry):
    site.configure(cleanup={"named": "keep"}, store={"idle_after": "0s"})
    made = steps.start(registry.push("app:1", BASE, WHITEOUTS, ONE), name="dev")
    run("sh", "-ec", "echo mine >opt/mine; rm version; mv opt moved", cwd=made, user=ANA)
    assert (steps.way(), made.is_mount()) == ("layers", True)
    steps.end_job()
    shutil.rmtree(registry.storage)
    return made


def test_a_named_container_outlives_sweeps_and_a_reboot(site, steps, named):
    before = snapshot(named, times=False)
    site.reboot()
    sweep(site, steps)
    steps.new_job()
    steps.service.wrapper(steps.jobs[ANA], "list")
    assert snapshot(named, times=False) == before
    steps.service.wrapper(steps.jobs[ANA], "remove", "-f", named.name)
    steps.settle()
    steps.end_job()
    sweep(site, steps)
    assert entries(site) + site.leftovers() == []


def test_a_save_holds_the_merged_tree(site, steps, named):
    steps.new_job()
    run("install", "-d", "-o", ANA.uid, out := site.root / "saved")
    steps.service.wrapper(steps.jobs[ANA], "export", "--force", "--output", out / "x.sqsh", named.name)
    names = set(run("unsquashfs", "-l", "-d", "", out / "x.sqsh").stdout.split())
    assert {"/moved/mine", "/moved/new", "/etc/rc"} <= names
    assert not [name for name in names if ".wh." in name or name.endswith(("large", "release", "version"))]


@pytest.mark.parametrize("reboot", [False, True])
def test_uninstall_leaves_a_plain_directory(site, steps, named, reboot):
    before = snapshot(named, times=False)
    steps.service.settle()
    steps.service.kill()
    if reboot:
        site.reboot()
    flattened = flatten.flatten_all(Node(site.settings, Journal("uninstall")), lambda _: {})
    assert list(flattened) == [(str(named), None)]
    assert (named.is_mount(), snapshot(named, times=False), site.mounts()) == (False, before, [])
