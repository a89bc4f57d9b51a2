"""Images from a registry, through the real enroot."""

import base64
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from enroot_lifecycle.images import cache_layout
from enroot_lifecycle.images.unprivileged import UIDS
from harness.product import (
    entries_on,
    finish_job,
    leftovers,
    logged,
    network_directory,
    once_made,
    serve,
    start_job,
)
from harness.registry import REAL
from lab import features, installed
from lab.users import ANA, BEN, CY, ROOT

pytestmark = pytest.mark.pyxis

CACHE = "/var/cache/enroot/user-1500/enroot-lifecycle-1500/v1"
TOKEN = base64.b64encode(b"ana:s3cret").decode()
IMPORTER = "/usr/libexec/enroot-lifecycle/importer"
SHOW = "srun --container-name=main_$SLURM_JOB_ID:no_exec cat /etc/release"
REQUESTED = 'grep one "/var/lib/enroot/user-$(id -u)/pyxis_main_$SLURM_JOB_ID/etc/release"'


@pytest.fixture
def push(cluster, registry):
    def push(release, name="team/app:latest"):
        (cluster.tree / "etc/release").write_text(f"{release}\n")
        return registry.push(cluster.tree, name)

    return push


def pull(cluster, image, user=ANA, node="n1", **options):
    cluster.run(["srun", "-w", node, "true"], user=user)
    return cluster.run(["enroot-lifecycle", "pull", image], node, user, **options)


def output_of(cluster, script, *options, **who):
    job = cluster.sbatch(script, *options, **who)
    assert cluster.wait(job) == "COMPLETED", cluster.output(job)
    return cluster.output(job)


def in_cache(cluster, node="n1"):
    return sorted(path.name.partition(".")[0] for path in cluster.path(node, CACHE).iterdir())


def imports(cluster):
    return sum(
        ": imported" in line and "another" not in line
        for node in cluster.nodes
        for line in cluster.syslog(node)
    )


def test_an_image_is_imported_once_and_a_moved_tag_gives_the_new_one(cluster, push):
    image = push("one")
    spellings = [image, image.replace("#", "/"), f"docker://{image.removesuffix(':latest')}"]
    assert [output_of(cluster, SHOW, "-wn1", f"--comment=enroot:main={name}") for name in spellings] == [
        "one\n"
    ] * 3
    assert imports(cluster) == 1
    inspect = ["skopeo", "inspect", "--tls-verify=false", "--format={{.Digest}}", f"docker://{REAL}/team/app"]
    digest = cluster.run(inspect).stdout.strip()
    push("two")
    pinned = image.replace(":latest", f"@{digest}")
    assert [
        output_of(cluster, SHOW, "-wn1", f"--comment=enroot:main={name}") for name in (image, pinned)
    ] == ["two\n", "one\n"]
    assert (imports(cluster), leftovers(cluster, "n1")) == (2, [])
    cluster.wait_idle()
    assert cluster.run(["find", CACHE, "!", "-uid", ANA.uid, "-o", "-name", "lease.*"], "n1").stdout == ""
    assert in_cache(cluster) == ["image", "image", "tag"]
    assert cluster.run(["ls", CACHE], "n1", BEN, check=False).returncode != 0


def test_in_a_shared_cache_one_node_imports_and_a_job_keeps_its_image(cluster, push):
    cluster.deploy(images={"cache": f"{cluster.shared}/cache-$UID"})
    image = push("one")
    jobs = [cluster.sbatch(SHOW, "-N2", f"--comment=enroot:main={image}") for _ in range(4)]
    assert [(cluster.wait(job), cluster.output(job)) for job in jobs] == [("COMPLETED", "one\none\n")] * 4
    assert imports(cluster) == 1
    job = start_job(cluster, f"enroot-lifecycle srun --image {image} -N1 -wn1 -- true", "-N2")
    push("two")
    late = [
        "enroot-lifecycle",
        "srun",
        "--image",
        image,
        f"--jobid={job}",
        "-N1",
        "-wn2",
        "--",
        "cat",
        "/etc/release",
    ]
    assert cluster.run(late, user=ANA).stdout == "one\n"


@pytest.mark.parametrize(
    ("fault", "where", "cause", "tries"),
    [
        (403, "manifests", "refused access (403)", 1),
        (404, "manifests", "no such image (404)", 1),
        (429, "manifests", "limiting requests (429)", 3),
        ("cut", "blobs", "the connection was cut", 3),
        ("stall", "blobs", "the registry stalled", 3),
    ],
)
def test_a_fault_is_named_and_leaves_no_partial_file(cluster, registry, push, fault, where, cause, tries):
    cluster.deploy(images={"stall_timeout": "1s"})
    image = push("one")
    registry.fail(fault, where)
    result = pull(cluster, image, check=False)
    assert (result.returncode, result.stderr.count("Trying again") + 1) == (1, tries)
    assert cause in result.stderr.splitlines()[-2]
    assert (
        cluster.run(["find", "/tmp", os.path.dirname(os.path.dirname(CACHE)), "-type", "f"], "n1").stdout
        == ""
    )
    assert in_cache(cluster) == []


def test_a_fault_that_passes_is_retried(cluster, registry, push):
    image = push("one")
    registry.fail(503, "blobs", times=1)
    assert "imported" in pull(cluster, image).stderr


def test_a_time_out_in_the_prolog_leaves_nothing_running_or_partial(cluster, registry, push):
    cluster.deploy(precreate={"timeout": "4s"})
    image = push("one")
    registry.fail("stall", "blobs")
    job = start_job(cluster, "", "-wn1", f"--comment=enroot:main={image}")
    assert "timed out" in logged(cluster, "n1", job, "refused")[0]["reason"]
    assert (
        cluster.run(["pgrep", "curl"], "n1", check=False).stdout,
        in_cache(cluster),
        os.listdir(cluster.path("n1", "/tmp")),
    ) == ("", [], [])
    finish_job(cluster, job)


@pytest.mark.pyxis("importer")
@pytest.mark.parametrize("cache", ["own", "team", "site"])
def test_in_an_outage_no_way_in_takes_an_old_image_unless_allowed(cluster, product, registry, push, cache):
    rules = {
        "own": {},
        "team": {"cache": f"{cluster.shared}/team-$(id -g)"},
        "site": {"shared": f"{cluster.shared}/site"},
    }[cache]
    others = {"pyxis": {"importer": True}, "store": {"budget": "50%"}}
    serve(cluster, product, images=rules, **others)
    image = push("one")
    filled = (
        share(cluster, image) if cache == "site" else pull(cluster, image, BEN if cache == "team" else ANA)
    )
    pinned = image.replace(":latest", f"@{cache_layout.digest_of(filled.stdout.strip())}")
    push("two")
    registry.fail(429)

    def attempts(name):
        """Side by side, since each that fails has waited for its retries."""
        batch = ["srun", "-wn1", "--overlap", "--oversubscribe"]
        commands = {
            # For slurmstepd itself, it would leave the work to the wrapper.
            "importer": ([*batch, "sh", "-c", f"{IMPORTER} get 'docker://{name}'; exit"], ANA),
            "wrapper": ([*batch, f"--container-image={name}", "grep", "one", "/etc/release"], ANA),
            "request": ([*batch, f"--comment=enroot:main={name}", "sh", "-c", once_made(REQUESTED)], ANA),
            "pull": (["enroot-lifecycle", "pull", name], ANA),
            "stage": (["enroot-lifecycle", "stage", name, "-wn1"], ANA),
            "warm": (["enroot-lifecycle", "warm", name, "--user=ana"], ROOT),
        }
        with ThreadPoolExecutor(len(commands)) as pool:
            ran = pool.map(
                lambda each: cluster.run(each[0], "n1", each[1], check=False, timeout=180), commands.values()
            )
        return dict(zip(commands, ran, strict=True))

    def failing(name):
        return {way: ran.stderr for way, ran in attempts(name).items() if ran.returncode}

    assert failing(pinned) == {}
    refused = failing(image)
    assert list(refused) == ["importer", "wrapper", "request", "pull", "stage", "warm"]
    assert all("429" in refused[way] for way in ("importer", "wrapper", "pull", "warm"))
    cluster.deploy(images=rules | {"stale_for": "1h"}, enroot={"wrapper": True}, **others)
    tags = ["find", "/var/cache/enroot", cluster.shared, "-name", "tag.*", "-printf", "%T@\\n"]
    latest = max(map(float, cluster.run(tags, "n1").stdout.split()))
    assert failing(image) == {}
    # Or `stage` could keep an old image in use for ever.
    assert max(map(float, cluster.run(tags, "n1").stdout.split())) == pytest.approx(latest, abs=0.001)
    assert any("its tag may have moved" in line for line in cluster.syslog("n1"))


def test_after_a_redirect_the_last_digest_counts(cluster, registry, push):
    image = push("one")
    registry.fail("redirect")
    file = pull(cluster, image).stdout
    registry.fail(None)
    assert (pull(cluster, image).stdout, bool(registry.requests("?moved"))) == (file, True)


def test_the_users_credentials_are_used_and_never_logged(cluster, registry, push):
    image, token = push("one"), TOKEN
    registry.fail("login", token)
    assert "refused access (401)" in pull(cluster, image, check=False).stderr
    for password in ("wr0ng", "s3cret"):
        cluster.wait(cluster.sbatch("true", "-wn2", f"--comment=enroot:main=ana:{password}@{image}"))
    log_in(cluster)
    assert output_of(cluster, SHOW, "-wn1", f"--comment=enroot:main={image}") == "one\n"
    written = [
        cluster.run(["grep", "-rh", "", "/var/lib/enroot-lifecycle"], node).stdout + str(cluster.syslog(node))
        for node in cluster.nodes
    ]
    assert "(401)" in written[1] and "made main_" in written[1]
    assert not [secret for secret in ("s3cret", "wr0ng", token) if secret in str(written)]


def test_the_sites_proxy_is_used(cluster, registry, push):
    image = push("one")
    with open(cluster.path(None, cluster.enroot_conf), "a") as conf:
        conf.write("http_proxy http://localhost:5000\n")
    output_of(cluster, "true", "-wn1", f"--comment=enroot:main={image}")
    assert registry.requests("GET http://localhost:5000/v2/team/app/blobs")


def test_a_site_can_turn_the_prologs_imports_off(cluster, push):
    cluster.deploy(images={"prolog_imports": False})
    image = push("one")
    output_of(cluster, "true", "-wn1", f"--comment=enroot:main={image}")
    assert "may not import" in logged(cluster, "n1", 1, "refused")[0]["reason"]
    pull(cluster, image)
    assert output_of(cluster, SHOW, "-wn1", f"--comment=enroot:main={image}") == "one\n"


def test_warm_takes_a_reference(cluster, push):
    cluster.deploy(store={"budget": "50%"})
    cluster.run(["enroot-lifecycle", "warm", image := push("one"), "--user=ana"], "n1")
    output_of(cluster, "true", "-wn1", f"--comment=enroot:main={image}")
    assert ", in the store; " in logged(cluster, "n1", 1, "made")[0]["reason"]


@pytest.mark.pyxis("importer")
@pytest.mark.parametrize("squashfuse", [False, pytest.param(True, marks=pytest.mark.pyxis("use_squashfuse"))])
def test_the_importer_serves_unchanged_jobs(cluster, push, squashfuse):
    cluster.deploy(
        pyxis={"importer": True}, images={"budget": "0"}, cleanup={"min_age": "0s", "layers_idle_after": "0s"}
    )
    rendered = cluster.path(None, "/usr/share/enroot-lifecycle/plugstack.conf").read_text().splitlines()[1]
    cluster.configure(plugstack=rendered.split(maxsplit=2)[2] + " use_squashfuse=1" * squashfuse)
    image = push("one")
    script = f"srun --container-image={image} cat /etc/release 2>/dev/null\n" * 2
    assert (output_of(cluster, script, "-wn1"), imports(cluster)) == ("one\none\n", 1)
    cluster.wait_idle()
    assert cluster.run(["find", CACHE, "-name", "lease.*"], "n1").stdout == ""
    missing = cluster.run(["srun", "-wn1", f"--container-image={image}x", "true"], user=ANA, check=False)
    assert "no such image (404)" in missing.stderr
    swept = json.loads(cluster.run(["enroot-lifecycle", "sweep", "--json"], "n1").stdout)["removed"]
    assert [entry["kind"] for entry in swept].count("pulled") == 1


def test_all_components_of_a_job_get_one_image(cluster, push):
    cluster.deploy(images={"cache": f"{cluster.shared}/cache-$UID"})
    show = f"enroot-lifecycle srun --image {push('one')} --het-group=$1 -- cat /etc/release 2>/dev/null"
    script = f"show() {{ {show}; }}\nshow 0\nuntil [ -e moved ]; do sleep 0.05; done\nshow 1"
    job = cluster.sbatch(script, "-wn1", ":", "-wn2")
    cluster.until(lambda: cluster.output(job), "the first component")
    push("two")
    (cluster.shared / "moved").touch()
    assert (cluster.wait(job), cluster.output(job)) == ("COMPLETED", "one\none\n")


@pytest.mark.parametrize("stop", ["TERM", "KILL"])
def test_a_stopped_import_is_cleared_by_itself_or_by_the_next(cluster, registry, push, stop):
    image = push("one")
    cluster.run(["srun", "-wn1", "true"], user=ANA)
    registry.fail("stall", "blobs")
    pulling = cluster.popen(["enroot-lifecycle", "pull", image], "n1", ANA)
    cluster.until(lambda: registry.requests("blobs"), "the download")
    cluster.run(["pkill", f"-{stop}", "-f", "bin/enroot-lifecycle pull"], "n1")
    pulling.communicate()
    if stop == "KILL":
        registry.fail(None)
        pull(cluster, image)
    assert os.listdir(cluster.path("n1", "/tmp")) == []
    assert "import" not in in_cache(cluster)


def log_in(cluster, user=ANA, directory=".config/enroot", password="s3cret"):
    write = 'mkdir -p "$1"; echo "machine localhost login ana password $2" >"$1/.credentials"'
    cluster.run(["sh", "-c", write, "sh", directory, password], user=user, cwd=user.home)


def test_a_login_node_pulls_from_a_registry_that_is_odd_or_unwell(cluster, registry, push):
    cluster.deploy(images={"cache": f"{cluster.shared}/cache-$UID"})

    def pulled(*options):
        return cluster.run(["enroot-lifecycle", "pull", image, *options], user=ANA, check=False)

    image = push("one")
    registry.fail("no digest")
    assert ": imported" in (first := pulled()).stderr
    assert pulled().stdout == first.stdout
    push("two")
    assert pulled().stdout not in ("", first.stdout)
    log_in(cluster)
    cluster.deploy(images={"cache": f"{cluster.shared}/cache-$UID", "stale_for": "1h"})
    for status, cause in (
        (502, "is failing (502), so the cached"),
        (429, "limiting requests (429), so the cached"),
    ):
        registry.fail("after login", status)
        assert cause in pulled().stderr
    registry.fail("after login", 401)
    assert "refused access (401)" in pulled().stderr


def test_a_full_disk_and_an_unreadable_layer_are_named(cluster, push):
    pull(cluster, image := push("one"))
    cluster.run(
        ["sh", "-c", f"rm -r {CACHE}; mkdir /small; mount -t tmpfs -o size=64k,mode=1777 none /small"], "n1"
    )
    full = pull(cluster, image, check=False, env={"TMPDIR": "/small"})
    assert "there is no space left in the temp path /small" in full.stderr
    layer = cluster.run(["find", "/var/cache/enroot", "-type", "f", "-size", "+8k"], "n1").stdout.strip()
    cluster.run(["chmod", "0", layer], "n1")
    assert f"{layer}: permission denied" in pull(cluster, image, check=False).stderr


def test_credentials_in_the_jobs_environment_serve_its_first_step(cluster, product, registry, push):
    serve(cluster, product)
    image = push("one")
    registry.fail("login", TOKEN)
    log_in(cluster, directory="elsewhere", password="$SECRET")
    script = f"export ENROOT_CONFIG_PATH={ANA.home}/elsewhere SECRET=s3cret\n{SHOW}"
    assert output_of(cluster, script, "-wn1", f"--comment=enroot:main={image}") == "one\n"
    # Two with no login for the request, which is not tried again as a file, and one before the step's
    assert registry.requests("manifests").count("HEAD /v2/team/app/manifests/latest ") == 3
    assert "the prolog cannot see credentials" in logged(cluster, "n1", 1, "refused")[0]["reason"]
    cluster.wait_idle()
    assert (leftovers(cluster, "n1"), os.listdir(cluster.path("n1", "/run/enroot/user-1500"))) == ([], [])


@pytest.mark.needs("bindfs")
def test_a_team_downloads_once_and_stands_on_the_same_entries(cluster, product, registry, push):
    top = network_directory(cluster)
    serve(cluster, product, images={"cache": f"{top}/teams-$(id -g)"}, store={"budget": "50%"})
    image = push("one")
    script = f"umask 077; srun --container-image={image} cat /etc/release 2>/dev/null"
    jobs = [cluster.sbatch(script, "-wn1", user=user) for user in (ANA, BEN)]
    assert [(cluster.wait(job), cluster.output(job)) for job in jobs] == [("COMPLETED", "one\n")] * 2
    cluster.wait_idle()
    # The configuration and the layer; that layer, enroot's own, and their list
    assert (len(registry.requests("blobs")), len(entries_on(cluster, "n1"))) == (2, 3)
    assert cluster.run(["ls", f"{top}/teams-600"], user=CY, check=False).returncode != 0
    status = cluster.run(["enroot-lifecycle", "status"], "n1").stdout
    assert image in status and "sha256" not in status
    cluster.deploy(images={"cache": f"{top}/teams-$(id -g)", "budget": "0"})
    for user, name in ((BEN, "b:1"), (ANA, "c:1")):
        cluster.run(["enroot-lifecycle", "pull", push(name, name)], user=user)
    assert [(each["cache"], each["reference"]) for each in listed(cluster, BEN)] == [
        ("team", "localhost:5000#c:1")
    ]


def listed(cluster, user):
    return json.loads(cluster.run(["enroot-lifecycle", "images", "--json"], user=user).stdout)["images"]


def share(cluster, *arguments, **options):
    return cluster.run(["enroot-lifecycle", "pull", "--shared", *arguments], **options)


def test_the_sites_cache_serves_every_way_in_and_keeps_what_jobs_read(cluster, product, registry, push):
    rules = {"shared": f"{cluster.shared}/site", "shared_owner": "cy", "shared_budget": "0"}
    serve(cluster, product, images=rules, pyxis={"importer": True})
    file = share(cluster, image := push("one")).stdout.strip()
    assert (os.stat(file).st_uid, os.stat(file).st_mode & 0o777) == (CY.uid, 0o644)
    assert "only root and cy" in share(cluster, image, user=ANA, check=False).stderr
    assert cluster.run(["enroot-lifecycle", "pull", image], user=BEN).stdout.strip() == file
    downloads, step = len(registry.requests("blobs")), f"srun --container-image={image} true"
    ways = [
        ("", step, []),
        ("use_enroot_load=1", step, []),
        (f"importer={IMPORTER}", step, []),
        (None, SHOW, [f"--comment=enroot:main={image}"]),
        (None, f"enroot-lifecycle ensure {image}", []),
    ]
    for plugstack, script, options in ways:
        if plugstack:
            if not features.has(plugstack.partition("=")[0]):
                continue
            cluster.configure(plugstack=plugstack)
        job = start_job(cluster, script, "-wn1", *options, user=BEN)
        made = logged(cluster, "n1", job, "made")[0]
        assert (made["strategy"], image in made["reason"]) == ("trusted", True)
        assert [(each["reference"], each["in_use"]) for each in listed(cluster, ANA)] == [(image, True)]
        if script != ways[-1][1]:
            finish_job(cluster, job)
            cluster.wait_idle()
            assert os.listdir(f"{os.path.dirname(file)}/leases") == []
    assert len(registry.requests("blobs")) == downloads
    share(cluster, other := push("two", "other:1"), user=CY)
    assert os.path.exists(file)
    finish_job(cluster, job)
    cluster.wait_idle()
    share(cluster, other, user=CY)
    assert not os.path.exists(file)


def test_a_private_image_is_shared_with_one_group_or_not_at_all(cluster, registry, push):
    cluster.deploy(images={"shared": f"{cluster.shared}/site", "shared_owner": "ana"})
    image = push("one")
    registry.fail("login", TOKEN)
    log_in(cluster)
    assert "--group" in share(cluster, image, user=ANA, check=False).stderr
    file = share(cluster, image, "--group=lab", user=ANA).stdout.strip()
    assert cluster.run(["cat", file], user=CY, check=False).returncode != 0
    assert "refused access (401)" in pull(cluster, image, BEN, check=False).stderr
    log_in(cluster, BEN)
    assert pull(cluster, image, BEN).stdout.strip() == file


def test_root_only_publishes_what_a_confined_account_has_fetched(cluster, registry, push):
    cluster.deploy(images={"shared": f"{cluster.shared}/site"})
    image, spies, seen = push("one"), cluster.shared / "spies", cluster.shared / "seen"
    spies.mkdir()
    seen.touch()
    seen.chmod(0o666)
    for tool in ("curl", "jq", "tar", "mksquashfs"):
        facts = f"{tool} $(id -u) $(id -G) $(readlink /proc/self/ns/pid) ${{SECRET-unset}}"
        (spies / tool).write_text(f'#!/bin/sh\necho "{facts}" >>{seen}\nexec {shutil.which(tool)} "$@"\n')
        (spies / tool).chmod(0o755)
    cluster.run(["mkdir", "-m700", "/tmp/closed"])
    environment = {"PATH": f"{spies}:{installed.PATH}", "SECRET": "s3cret", "TMPDIR": "/tmp/closed"}
    environment["ENROOT_CONFIG_PATH"] = "/tmp/closed"
    credentials = "machine localhost login ana password $SECRET\n"
    cluster.path(None, "/tmp/closed/.credentials").write_text(credentials)
    registry.fail("login", TOKEN)
    assert "--group" in share(cluster, image, env=environment, check=False).stderr
    file = share(cluster, image, "--group=lab", env=environment).stdout.strip()
    assert (os.stat(file).st_uid, os.stat(file).st_mode & 0o777) == (0, 0o640)
    assert cluster.run(["unsquashfs", "-cat", file, "etc/release"], user=ANA).stdout == "one\n"
    rows = [line.split() for line in seen.read_text().splitlines()]
    ours = cluster.run(["readlink", "/proc/self/ns/pid"]).stdout.strip()
    assert {row[0] for row in rows} == {"curl", "jq", "tar", "mksquashfs"}
    for _, uid, groups, namespace, secret in rows:
        assert (int(uid) in UIDS, groups, namespace != ours, secret) == (True, uid, True, "unset")
    assert os.listdir(cluster.path(None, "/tmp")) == ["closed"]


def test_a_shared_image_that_the_kernel_cannot_mount_comes_from_the_store(cluster, push):
    # No kernel reads lzma, as some read no zstd.
    rules = {"shared": f"{cluster.shared}/site", "squash_options": ["-comp", "lzma"]}
    cluster.deploy(images=rules, store={"budget": "50%"})
    share(cluster, image := push("one"))
    assert output_of(cluster, SHOW, "-wn1", f"--comment=enroot:main={image}") == "one\n"
    [made] = logged(cluster, "n1", 1, "made")
    assert (made["strategy"], "not mounted as a trusted image" in made["reason"]) == ("store", True)
    assert "already in the store" in cluster.run(["enroot-lifecycle", "warm", image], "n1").stdout
