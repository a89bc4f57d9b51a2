"""What a failing enroot is reported as. The lines are those of enroot 4.1 and curl 7.88."""

import pytest

from enroot_lifecycle.config.settings import Images
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import registry
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.stack.enroot import Enroot


def paths_in(top):
    names = {"DATA": "data", "CACHE": "layers", "TEMP": "temp"}
    return {f"ENROOT_{key}_PATH": str(top / name) for key, name in names.items()}


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "PAUSES", (0, 0))

    def failing(complaints, end="exit 1"):
        (enroot := tmp_path / "enroot").write_text(
            f'#!/bin/sh\necho >>{tmp_path}/calls; echo part >"$3"; printf %s "$COMPLAINTS" >&2; {end}\n'
        )
        enroot.chmod(0o755)
        talker = registry.Registry(Enroot(str(enroot), {"COMPLAINTS": complaints}), Images(), Deadline(60))
        talker.enroot._settings = paths_in(tmp_path)
        with pytest.raises(Failure) as caught:
            talker.fetch("docker://r#a:1", str(tmp_path / "import.sqsh"), lambda: None)
        assert list((tmp_path / "temp").iterdir()) == []
        return caught.value.message.replace(str(tmp_path), "T"), len((tmp_path / "calls").read_text())

    return failing


@pytest.mark.parametrize(
    ("complaints", "message", "tries"),
    [
        (
            "[ERROR] URL https://r/v2 returned error code: 401 Unauthorized",
            "the registry refused access (401)",
            1,
        ),
        (
            "[ERROR] URL https://r/v2 returned error code: 404 Not Found",
            "the registry has no such image (404)",
            1,
        ),
        ("curl: (22) The requested URL returned error: 429", "the registry is limiting requests (429)", 3),
        ("[ERROR] URL https://r/v2 returned error code: 502 Bad Gateway", "the registry is failing (502)", 3),
        ("curl: (6) Could not resolve host: r", "the registry cannot be reached", 3),
        ("curl: (28) Operation too slow", "the registry stalled", 3),
        ("curl: (18) transfer closed\nChecksum mismatch: ab", "the connection was cut", 3),
        ("curl: (60) SSL certificate problem", "the TLS connection failed", 1),
        (
            "curl: (35) OpenSSL SSL_connect: SSL_ERROR_SYSCALL in connection to r:443",
            "the connection was cut",
            3,
        ),
        ("curl: (35) Recv failure: Connection reset by peer", "the connection was cut", 3),
        ("curl: (35) error:0A000126:SSL routines::unexpected eof while reading", "the connection was cut", 3),
        ("curl: (35) error:0A00010B:SSL routines::wrong version number", "the TLS connection failed", 1),
        (
            "zstd: No space left on device\nChecksum mismatch: ab",
            "there is no space left in the layer cache T/layers",
            1,
        ),
        pytest.param(
            "[INFO] Extracting image layers...\ntar: a: Wrote only 512 of 10240 bytes\n"
            + "tar: b: Cannot open\n" * 5000,
            "there is no space left in the temp path T/temp",
            1,
            id="a cause far from the end",
        ),
        (
            "[INFO] Creating squashfs filesystem...\nWrite failed because No space left on device",
            "there is no space left in the image cache T",
            1,
        ),
        (
            "tar (child): /c/ab: Cannot open: Permission denied\ntar: Exiting\ntar: Error",
            "/c/ab: permission denied",
            1,
        ),
        (
            "[INFO] Starting\n[ERROR] odd https://u:pw@r/x?token=1",
            "enroot import failed: [ERROR] odd https://u:***@r/x",
            1,
        ),
    ],
)
def test_the_cause_is_named_and_only_what_may_pass_is_retried(fetch, complaints, message, tries):
    assert fetch(complaints) == (message, tries)


@pytest.mark.parametrize("end", ["kill -9 $$", "exit 137"])
def test_a_signal_is_named_with_what_it_suggests(fetch, end):
    message = "enroot import failed: killed by SIGKILL, which most often means that it ran out of memory"
    assert fetch("[INFO] Creating squashfs filesystem...", end) == (message, 1)


def test_so_is_that_of_any_other_tool():
    with pytest.raises(Failure, match=r"sh failed: killed by SIGKILL, .* out of memory"):
        programs.run(["sh", "-c", "echo working >&2; kill -9 $$"], Deadline(60))


def test_no_enroot():
    with pytest.raises(Failure, match="enroot is not installed"):
        Enroot("/no/such/enroot", {}).setup(Deadline(60))


def test_what_enroots_helpers_leave_in_tmpdir_goes_with_the_attempt(tmp_path):
    (temp := tmp_path / "temp").mkdir()
    (enroot := tmp_path / "enroot").write_text('#!/bin/sh\nmktemp >"$3"\n')
    enroot.chmod(0o755)
    talker = registry.Registry(Enroot(str(enroot), {"TMPDIR": str(temp)}), Images(), Deadline(60))
    talker.enroot._settings = paths_in(tmp_path)
    talker.fetch("docker://r#a:1", str(said := tmp_path / "said"), lambda: None)
    assert (said.read_text().startswith(f"{temp}/"), list(temp.iterdir())) == (True, [])
