"""The image cache, on real directories and processes. A stub stands at its seam with the registry."""

import errno
import fcntl
import multiprocessing
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from enroot_lifecycle.config.settings import Images
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import import_lock, leases
from enroot_lifecycle.images.cache import Cache, Lease
from enroot_lifecycle.images.site_cache import SiteCache
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.stack.enroot import PassingFault
from enroot_lifecycle.stack.reference import parse

FORK = multiprocessing.get_context("fork")


class Source:
    """Has every image, in the version that `release` names."""

    def __init__(self, log):
        self.log, self.release, self.down = log, "1", False
        self.long_ago = 0
        self.deadline, self.on_phase, self.midway = Deadline(30), lambda _: None, lambda: None

    def digest(self, uri, patient, lists=None):
        if self.down:
            raise PassingFault("down")
        return f"sha256:{(uri.encode().hex()[-40:] + self.release).zfill(64)}"

    def answered_at(self):
        return time.time() - self.long_ago

    def for_the_site(self, anonymous):
        return self

    def fetch(self, uri, file, beat, patient=True):
        if self.down:
            raise PassingFault("down")
        with open(self.log, "a") as log:
            log.write("x")
        Path(file).write_text("part")
        self.midway()
        Path(file).write_text(uri[-1] * 1000)


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path / "imports")


@pytest.fixture
def get(tmp_path, source):
    def get(image="r#a", job=None, holder=None, refresh=False, **rules):
        cache = Cache(str(tmp_path / "cache/v1"), Images(**rules))
        cached = cache.get(
            parse(image), source, Lease(holder=holder or "brief", seconds=60), job, True, refresh
        )
        content = Path(cached.path).read_text()
        cache.end_lease("brief")
        assert len(content) == 1000
        return content[0]

    return get


def imports(source):
    return len(source.log.read_text())


def test_a_job_keeps_the_image_that_it_first_got(get, source):
    assert get(job=1) == "1"
    source.release = "2"
    assert (get(job=2), get(job=1), imports(source)) == ("2", "1", 2)


def test_with_the_registry_down_an_old_image_runs_only_as_long_as_the_site_allows(get, source):
    source.long_ago = 100
    get()
    source.release, source.down = "2", True
    assert get(stale_for=1000) == "1"
    for image, rules in (("r#a", {}), ("r#a", {"stale_for": 50}), ("r#b", {"stale_for": 1000})):
        with pytest.raises(PassingFault):
            get(image, **rules)


def test_each_answer_renews_a_tag_and_a_clock_that_is_ahead_allows_nothing(get, source):
    source.long_ago = 1000
    get()
    source.long_ago = -100
    get()
    source.down = True
    assert get(stale_for=50) == "1"
    with pytest.raises(PassingFault):
        get()


def test_a_digest_needs_no_registry(get, source):
    pinned = f"r#a@{source.digest('docker://r#a:latest', True)}"
    get()
    source.down = True
    assert get(pinned) == "1"


def test_the_budget_drops_the_least_recently_used_and_none_in_use(get, source, tmp_path):
    get("r#leased", holder="a job")
    for image in ("r#a", "r#b", "r#a"):
        get(image)
        # The file system's clock is too coarse to order these by itself.
        for entry in tmp_path.glob("cache/v1/image.*"):
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    get("r#c", budget=3000)
    for image in ("r#leased", "r#a", "r#c"):
        get(image)
    assert imports(source) == 4
    get("r#b")
    assert imports(source) == 5


def as_another_node(monkeypatch):
    monkeypatch.setattr(import_lock, "boot_id", lambda: f"boot-{os.getpid()}-")
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


@pytest.mark.parametrize("locks_span_nodes", [True, False])
def test_thirty_jobs_make_one_import(get, source, monkeypatch, locks_span_nodes):
    if not locks_span_nodes:
        as_another_node(monkeypatch)
    waiting, told = FORK.Semaphore(0), []
    source.on_phase = lambda phase: told or (told.append(phase), waiting.release())
    source.midway = lambda: [waiting.acquire(timeout=20) for _ in range(29)]
    jobs = [FORK.Process(target=get, kwargs={"job": job, "holder": str(job)}) for job in range(1, 31)]
    for job in jobs:
        job.start()
    assert [job.join() or job.exitcode for job in jobs] == [0] * 30
    assert imports(source) == 1


@pytest.mark.parametrize(
    ("stop", "same_node"), [(signal.SIGKILL, True), (signal.SIGKILL, False), (signal.SIGSTOP, False)]
)
def test_an_importer_that_dies_or_goes_silent_is_replaced(
    get, source, tmp_path, monkeypatch, stop, same_node
):
    if not same_node:
        as_another_node(monkeypatch)
        monkeypatch.setattr(import_lock, "SILENT_SECONDS", 0)
    source.midway = lambda: os.kill(os.getpid(), stop)
    (first := FORK.Process(target=get)).start()
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    source.midway = lambda: None
    assert get() == "1"
    os.kill(first.pid, signal.SIGCONT)
    assert (first.join() or first.exitcode) == (0 if stop == signal.SIGSTOP else -9)
    assert sorted(name.partition(".")[0] for name in os.listdir(tmp_path / "cache/v1")) == ["image", "tag"]


def test_an_image_that_a_purge_took_is_imported_again(get, source, tmp_path):
    get()
    next(tmp_path.glob("cache/v1/image.*/image.sqsh")).unlink()
    assert (get(), imports(source)) == ("1", 2)


def test_a_cache_that_others_can_change_is_refused(get, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o777)
    with pytest.raises(Failure, match="others can change"):
        get()


@pytest.mark.parametrize("has_older", [True, False])
def test_an_outage_that_defeats_the_importer_ends_every_wait(get, source, tmp_path, has_older):
    if has_older:
        get()
    source.release, directory = "2", tmp_path / "cache/v1"
    waiting, told, results = FORK.Semaphore(0), [], FORK.SimpleQueue()
    source.on_phase = lambda phase: told or (told.append(phase), waiting.release())

    def stall():
        source.midway = None
        for _ in range(7 * (imports(source) == 1 + has_older)):
            waiting.acquire(timeout=20)
        raise PassingFault("stalled")

    def task(job):
        try:
            results.put(get(job=job, holder=str(job), stale_for=1000))
        except PassingFault as fault:
            results.put(fault.message)

    source.midway = stall
    tasks = [FORK.Process(target=task, args=[job]) for job in range(1, 9)]
    for each in tasks:
        each.start()
    assert [each.join() or each.exitcode for each in tasks] == [0] * 8
    assert [results.get() for _ in tasks] == ["1" if has_older else "stalled"] * 8
    assert (imports(source), list(directory.glob(".tmp.*"))) == (1 + has_older, [])


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_job_gets_a_cached_image_with_no_room_for_its_pin(get, source, monkeypatch, code):
    def full(*_):
        raise OSError(code, os.strerror(code))

    get()
    monkeypatch.setattr(os, "symlink", full)
    assert (get(job=1), imports(source)) == ("1", 1)


def test_layers_that_come_side_by_side_keep_the_teams_mode_and_the_umask(tmp_path, monkeypatch):
    def slow(*arguments, mkdir=os.mkdir):
        time.sleep(0.005)
        mkdir(*arguments)

    locks = [import_lock.ImportLock(f"{tmp_path}/import.{number}", 0o770) for number in range(8)]
    monkeypatch.setattr(os, "mkdir", slow)
    before = os.umask(0o077)
    with ThreadPoolExecutor(len(locks)) as pool:
        taken = list(pool.map(import_lock.ImportLock.try_to_take, locks))
    assert (os.umask(before), taken) == (0o077, [True] * 8)
    assert {os.stat(lock.work).st_mode & 0o777 for lock in locks} == {0o770}
    for lock in locks:
        lock.unlock()


def test_refresh_takes_nothing_old(get, source):
    get()
    source.down = True
    with pytest.raises(PassingFault):
        get(refresh=True, stale_for=1000)


def test_a_pin_goes_with_the_jobs_last_lease(source, tmp_path):
    cache = Cache(str(tmp_path / "cache/v1"), Images())
    for job in (1, 2):
        entry = Path(cache.get(parse("r#a"), source, leases.for_job(job), job, True).path).parent
    leases.take(entry, elsewhere := leases.for_job(2).replace(holder="another node"))
    (before_the_boot := entry / f"{leases.for_job(9).name}0").touch()

    def pinned():
        return sorted(path.name.split(".")[1] for path in entry.parent.glob("pin.*"))

    cache.end_job(1)
    cache.end_job(2)
    assert (pinned(), before_the_boot.exists()) == (["2"], False)
    (entry / elsewhere.name).unlink()
    cache.end_job(2)
    assert (pinned(), sorted(os.listdir(entry))) == ([], ["image.sqsh", "reference"])


def test_an_entry_of_an_earlier_release_gets_its_reference_when_used(get, source, tmp_path):
    get()
    (link := next(tmp_path.glob("cache/v1/image.*")) / "reference").unlink()
    assert (get(), imports(source), os.readlink(link)) == ("1", 1, "r#a:latest")


@pytest.fixture
def site(tmp_path):
    return {"shared": str(tmp_path / "site"), "shared_owner": str(os.getuid())}


def fill(source, site, image, **more):
    return Path(SiteCache(Images(**site, **more)).fill(parse(image), source, None).path)


class TestTheSitesCache:
    @pytest.fixture
    def tmp_path(self):
        """pytest's directories are private, and the site's cache refuses to lie where no user can go."""
        with tempfile.TemporaryDirectory(dir="/tmp") as directory:
            os.chmod(directory, 0o755)
            yield Path(directory)

    def test_with_no_registry_it_serves_a_digest_and_a_tag_only_if_the_site_allows(self, get, source, site):
        pinned = f"r#a@{source.digest('docker://r#a:latest', True)}"
        fill(source, site, "r#a")
        source.down = True
        assert (get(pinned, **site), get(**site, stale_for=1000), imports(source)) == ("1", "1", 1)
        with pytest.raises(PassingFault):
            get(**site)

    def test_with_no_registry_it_serves_the_digest_of_a_list_of_images(self, get, source, site):
        fill(source, site, of_a_list := f"r#a@sha256:{'a' * 64}")
        source.down = True
        assert get(of_a_list, **site) == "1"

    @pytest.mark.parametrize("last", ["site", "user"])
    def test_what_stands_in_is_the_latest_word_of_either_cache(self, get, source, site, last):
        ways = {"site": lambda: fill(source, site, "r#a"), "user": lambda: get(**site)}
        source.long_ago = 100
        ways["user" if last == "site" else "site"]()
        source.release, source.long_ago = "2", 10
        ways[last]()
        source.down = True
        assert get(**site, stale_for=1000) == "2"

    @pytest.mark.parametrize("opened", ["site", "site/v1", "site/v1/image.*", "site/v1/*/image.sqsh", "."])
    def test_what_others_can_change_is_passed_over(self, get, source, site, tmp_path, opened):
        fill(source, site, "r#a")
        (tmp_path if opened == "." else next(tmp_path.glob(opened))).chmod(0o775)
        assert (get(**site), imports(source)) == ("1", 2)

    def test_it_is_not_filled_where_others_can_write(self, source, site, tmp_path):
        (tmp_path / "site").mkdir()
        (tmp_path / "site").chmod(0o777)
        with pytest.raises(Failure, match="others can change"):
            fill(source, site, "r#a")

    def test_eviction_spares_what_is_leased(self, get, source, site):
        used, idle = fill(source, site, "r#a"), fill(source, site, "r#b")
        get("r#a", holder="a job", **site)
        new = fill(source, site, "r#c", shared_budget=1)
        assert [path.exists() for path in (used, idle, new)] == [True, False, True]

    def test_only_an_images_own_repository_can_give_it_other_readers(self, source, site):
        source.digest = lambda *_, **__: f"sha256:{'a' * 64}"
        private = Path(SiteCache(Images(**site)).fill(parse("r#a"), source, os.getgid()).path)
        with pytest.raises(Failure, match="from r#a:latest, for other readers"):
            fill(source, site, "other#a")
        assert private.stat().st_mode & 0o777 == 0o640
        assert fill(source, site, "r#a:2").stat().st_mode & 0o777 == 0o644
        assert fill(source, site, "other#a") == private
