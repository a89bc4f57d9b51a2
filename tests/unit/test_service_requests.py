"""Whatever bytes a caller sends, the service gets a request that is safe to act on, or a reason to refuse."""

import itertools
import os
import socket
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision.wire import HEADER, MAX_BYTES, VERSION, WORKING, Channel, Garbled, pack
from enroot_lifecycle.service.requests import FIELDS, MAX_NAME, WITH_AN_IMAGE, Request, parse
from enroot_lifecycle.service.workers import Task, Workers

ANY_TEXT = st.binary(max_size=40).map(os.fsdecode) | st.text(max_size=20)
NUMBERS = st.integers(0, 2**32).map(str)
GOOD = {
    "job": NUMBERS,
    "uid": NUMBERS,
    "name": st.text("ab0._- \N{EURO SIGN}", max_size=50).map("pyxis_".__add__),
    "owner": st.sampled_from(["", "job"]),
    "reference": st.text("/ab.#:", max_size=20),
    "diff_id": st.binary(min_size=32, max_size=32).map(bytes.hex),
    "blob": st.just("") | st.binary(min_size=32, max_size=32).map(bytes.hex),
    "kind": st.sampled_from(["shared", "own"]),
    "container": st.text("/ab. ", max_size=20),
    "target": st.text("/ab. ", max_size=20),
}
NEAR_MISSES = st.sampled_from(
    [
        *("", "-1", "+1", "01", " 1", "1\n", "1_0", "\N{SUPERSCRIPT TWO}", "9" * 5000),
        *("..", "pyxis_/../x", "pyxis_\n", "pyxis_\udcff", "pyxis_" + "\N{EURO SIGN}" * 80),
        *("name", "step", "finish", "_init__", *FIELDS),
    ]
)


@st.composite
def good_messages(draw):
    action = draw(st.sampled_from(sorted(FIELDS)))
    return [VERSION, action, *(draw(GOOD[field]) for field in FIELDS[action])]


@st.composite
def spoiled_messages(draw):
    message = draw(good_messages())
    place = draw(st.integers(0, len(message)))
    news = draw(st.lists(NEAR_MISSES | ANY_TEXT | ANY_TEXT.map("pyxis_".__add__), max_size=2))
    message[place : place + draw(st.integers(0, 1))] = news
    return message


def read(*pieces, files=()):
    """Each piece comes with as many descriptors as `files` has in its place."""
    ours, theirs = socket.socketpair()
    channel = Channel(ours)
    with ours, theirs, open(os.devnull) as null:
        for piece, count in zip(pieces, [*files, *[0] * len(pieces)], strict=False):
            socket.send_fds(theirs, [piece], [null.fileno()] * count)
        theirs.shutdown(socket.SHUT_WR)
        try:
            return channel.receive(), len(channel.files)
        finally:
            for fd in channel.files:
                os.close(fd)


def assert_safe(request, files):
    assert request.action in FIELDS and files == (request.action in WITH_AN_IMAGE)
    assert 0 <= request.job < 10**10 and 0 <= request.uid < 10**10 and request.owner in ("", "job")
    if "diff_id" in FIELDS[request.action]:
        assert bytes.fromhex(request.diff_id).hex() == request.diff_id and len(request.diff_id) == 64
    if "name" in FIELDS[request.action]:
        assert request.name.startswith("pyxis_") and len(os.fsencode(request.name)) <= MAX_NAME
        assert not set(request.name) & set("/\0\n\t\x1b")


@given(good_messages(), st.lists(st.integers(0, 100), max_size=5))
def test_a_good_request_arrives_whole_however_it_is_cut_up(message, cuts):
    data, action = pack(*message), message[1]
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    pieces = [data[start:end] for start, end in itertools.pairwise(edges)]
    fields = {
        key: int(value) if key in ("job", "uid") else value
        for key, value in zip(FIELDS[action], message[2:], strict=True)
    }
    assert parse(*read(*pieces, files=[action in WITH_AN_IMAGE])) == Request(action=action, **fields)


@settings(max_examples=300)
@given(spoiled_messages(), st.booleans())
@example([""], False)
@example([VERSION], False)
def test_a_spoiled_request_is_refused_in_one_line_or_is_safe(message, file_as_due):
    files = int(("".join(message[1:2]) in WITH_AN_IMAGE) == file_as_due)
    try:
        assert_safe(parse(*read(pack(*message), files=[files])), files)
    except BadInput as refusal:
        assert refusal.message.isprintable() and len(refusal.message) < 500


@settings(max_examples=200)
@given(good_messages(), st.integers(0, 60), st.integers(0, 3), st.binary(max_size=8), st.integers(0, 4))
def test_spoiled_bytes_are_refused_or_safe_and_leak_no_descriptor(message, place, dropped, added, files):
    data = bytearray(pack(*message))
    data[place : place + dropped] = added
    before = os.listdir("/proc/self/fd")
    with suppress(Garbled, BadInput):
        assert_safe(parse(*read(data, files=[files])), files)
    assert set(os.listdir("/proc/self/fd")) <= set(before)


@given(good_messages(), st.data())
def test_a_request_that_is_cut_short_is_never_taken_for_a_shorter_one(message, data):
    whole = pack(*message)
    with pytest.raises(Garbled, match="closed"):
        read(whole[: data.draw(st.integers(0, len(whole) - 1))])


@given(st.integers(MAX_BYTES + 1, 2**32 - 1))
def test_a_length_over_the_limit_is_refused_with_no_body_read(length):
    with pytest.raises(Garbled, match="longer"):
        read(length.to_bytes(HEADER, "big"))


@pytest.mark.parametrize("files", [[2], [1, 1], [0, 3]])
def test_a_second_descriptor_is_refused_wherever_it_comes(files):
    data = pack(VERSION, "create", 7, "pyxis_7.0", "", "")
    with pytest.raises(Garbled, match="more than one file"):
        read(data[:HEADER], data[HEADER:], files=files)


@given(st.lists(ANY_TEXT | st.just("x" * MAX_BYTES), min_size=1, max_size=4))
def test_no_field_can_add_another_or_break_the_limit(fields):
    assert len(read(pack(*fields))[0]) <= len(fields)


def test_signs_of_life_never_fill_the_socket_of_a_caller_that_is_stopped():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        workers = Workers(fork=None)
        workers.waiting.append(Task(1, print, Deadline(60), "request", ours))
        for _ in range(5000):
            workers.look_after()
        Channel(ours).send("ok")
        assert next(each for each in iter(Channel(theirs).receive, None) if each != [WORKING]) == ["ok"]
