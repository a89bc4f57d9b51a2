"""Getting layers from registries that ask for a login, redirect, fail or are slow; and the fall-backs."""

import json
import os
import re
import signal
import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from harness.fronts import Tokens, serving
from harness.layers import BASE, PACKERS, LocalRegistry, digest_of
from harness.release import Release, checked_out
from harness.service import until
from harness.site import run
from harness.steps import entries
from lab.users import ANA, BEN

pytestmark = pytest.mark.pyxis

BLOBS = digest_of(PACKERS["gzip"](BASE)), digest_of(BASE)
# Of the password s3cret
BCRYPT = "$2y$04$abcdefghijklmnopqrstuuLZYjhNQAOdpbzt4WxWlUHjv1wsyH5DG"


@pytest.fixture
def serve():
    with ExitStack() as held:
        yield lambda *arguments: held.enter_context(serving(*arguments))


@pytest.fixture
def front(serve, registry):
    """Passes requests on to `behind`. Those for the large layer go to `fault`, if there is one."""

    def handle(request):
        if server.fault and request.path.endswith(BLOBS):
            return server.fault(request)
        request.answer(*request.ask(server.behind))

    server = serve(handle)
    registry.push("app:1", BASE)
    server.registry, server.fault, server.behind, server.image = (
        registry,
        None,
        registry.host,
        f"docker://{server.host}#app:1",
    )
    server.downloads = lambda: [request for request in server.seen if request.path.endswith(BLOBS)]
    return server


@pytest.fixture
def tokens(site, serve, registry):
    tokens = Tokens(site.root, "ana:s3cret")
    tokens.server = serve(tokens)
    tokens.registry = LocalRegistry(site, registry.storage, auth=tokens.settings(tokens.server.host))
    return tokens


def login(site, password="s3cret"):
    (directory := site.root / "config").mkdir(exist_ok=True)
    (directory / ".credentials").write_text(f"machine 127.0.0.1 login ana password {password}\n")
    return {"ENROOT_CONFIG_PATH": str(directory)}


def assert_layered(steps, container, user=ANA):
    assert (steps.way(user), (container / "opt/large").stat().st_size) == ("layers", 1 << 20)


@pytest.mark.parametrize("kind", ["token", "basic"])
def test_a_login_is_enroots_and_each_user_needs_their_own(site, steps, registry, request, kind):
    registry.push("app:1", BASE)
    if kind == "token":
        guarded = request.getfixturevalue("tokens").registry
    else:
        (file := site.root / "htpasswd").write_text(f"ana:{BCRYPT}\n")
        guarded = LocalRegistry(site, registry.storage, auth={"htpasswd": {"realm": "r", "path": str(file)}})
    image = f"docker://{guarded.host}#app:1"
    assert "refused access (401)" in steps.refusal(image, **login(site, "wr0ng"))
    assert_layered(steps, steps.start(image, **login(site, "$SECRET"), SECRET="s3cret"))
    assert "refused access (401)" in steps.refusal(image, BEN)
    assert_layered(steps, steps.start(image.replace("//", "//ana:s3cret@"), BEN), BEN)
    for user in (ANA, BEN):
        steps.end_job(user)
    assert not run("grep", "-rlsE", "s3cret|wr0ng", site.state, site.disk, check=False).stdout


def test_an_expired_token_is_renewed(site, steps, front, tokens):
    def fault(request):
        request.token = request.headers["Authorization"]
        if request.token == front.downloads()[0].token:
            request.headers.replace_header("Authorization", f"Bearer {tokens.sign('app', -600)}")
        request.answer(*request.ask(front.behind))

    front.behind, front.fault = tokens.registry.host, fault
    assert_layered(steps, steps.start(front.image, **login(site)))
    assert (len(tokens.server.seen), len(tokens.registry.requests(BLOBS[0], " 401 "))) == (2, 1)


def test_a_redirect_is_followed_and_the_token_stays_behind(site, steps, registry, front, tokens, serve):
    other = serve(lambda request: request.answer(*request.ask(registry.host)), "127.0.0.2")
    front.behind = tokens.registry.host
    front.fault = lambda request: request.answer(307, [("Location", f"http://{other.host}{request.path}")])
    assert_layered(steps, steps.start(front.image, **login(site)))
    assert [request.headers["Authorization"] for request in other.seen] == [None]


@pytest.mark.parametrize(
    ("ranges", "cuts", "asked"),
    [
        (True, [1, 300_000], [None, "bytes=1-", "bytes=300001-"]),
        (False, [300_000], [None, "bytes=300000-", None]),
    ],
)
def test_a_cut_download_goes_on_where_it_was(steps, front, ranges, cuts, asked):
    def cut(request):
        if not ranges:
            del request.headers["Range"]
        status, headers, body = request.ask(front.behind)
        request.answer(status, headers, body[: next(left, None)])

    left, seen = iter(cuts), []
    front.fault = lambda request: (seen.append(request.headers["Range"]), cut(request))
    assert_layered(steps, steps.start(front.image))
    assert seen == asked


@contextmanager
def stalled_halfway(front):
    """The first download of the large layer, until the block ends."""
    go_on = threading.Event()
    # A decompressor would hold that half back.
    front.registry.push("app:1", BASE, packing=[""])

    def stall(request):
        front.fault = None
        status, headers, body = request.ask(front.behind)
        request.answer(status, headers, body[: len(body) // 2])
        go_on.wait()
        request.wfile.write(body[len(body) // 2 :])

    front.fault = stall
    try:
        yield
    finally:
        go_on.set()


def half_written(site):
    return until(lambda: list(site.store_path().glob("v2/images/.*/private/tree/*/opt/large")), "the upload")


def test_a_stopped_step_holds_up_no_other_user_and_not_for_long_its_own(site, steps, front):
    steps.service.kill()
    steps.service.start(**{"layers.STILL_SECONDS": 0.3})
    with stalled_halfway(front), ExitStack() as afterwards:
        stopped = steps.begin(front.image)
        half_written(site)
        os.killpg(stopped.pid, signal.SIGSTOP)
        afterwards.callback(os.killpg, stopped.pid, signal.SIGCONT)
        for user in (BEN, ANA):
            container = steps.finish(steps.begin(front.image, user))
            # The service logs after it has answered, and cannot settle while a step is stopped.
            until(partial(site.events, "made", user), "the log's entry")
            assert_layered(steps, container, user)
    assert_layered(steps, steps.finish(stopped))
    steps.settle()
    assert len(entries(site)) == 3


def test_a_step_that_is_killed_leaves_no_part_of_a_layer(site, steps, front):
    with stalled_halfway(front):
        killed = steps.begin(front.image)
        [part] = half_written(site)
        os.killpg(killed.pid, signal.SIGKILL)
        steps.settle()
    assert not part.exists() and all(name.startswith("image.") for name in entries(site))
    assert_layered(steps, steps.start(front.image))


def test_a_decompressor_that_is_killed_does_not_condemn_the_image(site, steps, front):
    (site.bin / "igzip").write_text("#!/bin/sh\nkill -KILL $$\n")
    (site.bin / "igzip").chmod(0o755)
    made = steps.start(front.image, PATH=f"{site.bin}:/usr/local/bin:/usr/bin:/bin")
    assert (steps.way(), (made / "etc/release").read_text()) == ("store", "one\n")
    assert "igzip was killed by SIGKILL" in steps.log("refused")


@pytest.mark.parametrize("way", ["step", "request"])
def test_a_long_wait_shows_its_progress_and_then_its_sum(site, steps, front, way):
    def waiting():
        found = json.loads(site.cli("log", "--job", steps.jobs[ANA], "--json").stdout).get("under_way", [])
        return [event for event in found if "have come" in event["reason"]]

    with stalled_halfway(front):
        if way == "step":
            process = steps.begin(front.image)
        else:
            with open(site.root / "installed/usr/share/enroot-lifecycle/enroot.conf", "a") as conf:
                conf.write("ENROOT_ALLOW_HTTP y\n")
            steps.jobs[ANA] = 7
            process = site.start("prolog", 7, comment=f"enroot:main={front.image}")
        half_written(site)
        until(
            lambda: site.events("progress") or list(site.data().glob(".enroot-lifecycle-log.*")), "a report"
        )
        [event] = until(waiting, "the progress")
    assert (event["action"], event["image"]) == ({"step": "fetching", "request": "making"}[way], front.image)
    assert re.search(r"; 5\d\d(\.\d)? ?K\w* of 1(\.0)? ?M\w* have come, and 0 of 1 layer", event["reason"])
    process.communicate()
    steps.settle()
    assert steps.way() == "layers"
    summary = steps.log({"step": "fetched", "request": "made"}[way])
    assert re.search(r"downloaded 1(\.0)? ?M\w* for 1 layer\(s\), and reused 0 of 1", summary)


@pytest.mark.needs("bindfs")
def test_a_shared_cache_serves_an_empty_store_and_mends_a_damaged_copy(site, steps, registry):
    (shared := site.root / "nfs").mkdir()
    site.images.chmod(0o1777)
    run("bindfs", site.images, shared)
    site.configure(images={"cache": shared / "$USER"}, store={"idle_after": "0s"})
    image = registry.push("app:1", BASE)

    def downloads_after_a_step():
        assert_layered(steps, steps.start(image))
        steps.end_job()
        site.call_sweep(lambda _: {})
        assert entries(site) == []
        return registry.downloads(BASE)

    assert [downloads_after_a_step(), downloads_after_a_step()] == [1, 1]
    [copy] = shared.glob("ana/v1/*/blob")
    copy.write_bytes(copy.read_bytes()[:-1000])
    assert downloads_after_a_step() == 2
    wrong = registry.push("app:wrong", BASE, diff_ids=[digest_of(b"")])
    assert "another hash" in steps.refusal(wrong) and (registry.downloads(BASE), copy.exists()) == (2, True)


def test_with_the_service_down_the_image_is_imported(site, steps, registry):
    steps.new_job()
    steps.service.kill()
    assert (steps.start(registry.push("app:1", BASE)) / "etc/release").read_text() == "one\n"
    assert "imported as a file, since the service is not running" in steps.log("refused")
    assert (steps.way(), entries(site)) == ("extract", [])


def test_an_unknown_manifest_is_left_to_enroot(steps, registry):
    made = steps.start(registry.push("app:1", BASE, diff_ids=["blake3:1"]))
    assert (steps.way(), (made / "etc/release").read_text()) == ("store", "one\n")
    assert "its manifest is of a kind that is not known" in steps.log("refused")


def test_an_image_that_the_last_release_cached_is_used_as_it_is(site, steps, registry, tmp_path):
    image, release = registry.push("app:1", BASE), Release(site, checked_out("4e156c7", tmp_path))
    steps.new_job()
    python = steps.service.program.with_name("python")
    environment = release.environment | {"ENROOT_ALLOW_HTTP": "y", "HOME": "/nonexistent"}
    run(python, "-m", "enroot_lifecycle", "pull", image, user=ANA, env=environment)
    downloads = registry.requests("GET", "/blobs/")
    assert (steps.start(image) / "etc/release").read_text() == "one\n"
    assert (steps.way(), registry.requests("GET", "/blobs/")) == ("store", downloads)


def test_in_an_outage_a_digest_runs_and_a_tag_only_if_the_site_allows(site, steps, front):
    steps.start(front.image)
    steps.end_job()
    [digest] = {event["digest"] for event in site.events("made")}
    front.handle = lambda request: request.answer(503)
    assert_layered(steps, steps.start(front.image.replace("#app:1", f"#app@{digest}")))
    site.configure(images={"stale_for": "1h"})
    assert_layered(steps, steps.start(front.image))
    assert "its tag may have moved" in steps.log("fetched")
    site.configure(images={"stale_for": "0s"})
    assert "is failing (503)" in steps.refusal(front.image)
