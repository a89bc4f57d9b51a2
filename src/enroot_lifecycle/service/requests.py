"""Reads a request. Nothing in it is believed: who sends it comes from the kernel."""

from __future__ import annotations

import re

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.linux.descriptors import MAX_REFERENCE
from enroot_lifecycle.provision.wire import VERSION
from enroot_lifecycle.stack.pyxis import PREFIX
from enroot_lifecycle.text import is_number, shorten
from enroot_lifecycle.value import Value

MAX_NAME = 230
SHA256 = re.compile("[0-9a-f]{64}")
FIELDS = {
    "ping": (),
    "create": ("job", "name", "owner", "reference"),
    "preload": ("job", "reference"),
    "layer": ("job", "diff_id", "blob", "kind", "reference"),
    "remove": ("job", "name", "target"),
    "discard": ("job", "container"),
    "evict": ("target",),
    "remount": ("job", "container"),
    "wait": ("job",),
    "prepare": ("job", "uid"),
}
WITH_AN_IMAGE = ("create", "preload", "layer")


class Request(Value):
    action: str
    job: int = 0
    uid: int = 0
    name: str = ""
    owner: str = ""  # "job" for a container that goes with the job, whatever its name
    reference: str = ""  # what the image was imported from
    diff_id: str = ""
    blob: str = ""  # the hash of that layer as its registry sends it
    kind: str = ""  # of a layer's entry: "shared", or the user's "own"
    target: str = ""  # where the link that was removed led, or the image to evict
    container: str = ""  # as its owner named it; only ever compared with what is there


def parse(message: list[str], files: int) -> Request:
    version, action, *values = [*message, ""] if len(message) < 2 else message
    if version != VERSION:
        raise BadInput("the service is of another release than its caller", "restart the service")
    if action not in FIELDS or len(values) != len(FIELDS[action]) or files != (action in WITH_AN_IMAGE):
        raise BadInput(f"the service knows no such request: {shorten(action, 40)!r}")
    given = dict(zip(FIELDS[action], values, strict=True))
    numbers = {key: given.pop(key) for key in ("job", "uid") if key in given}
    if not all(map(is_number, numbers.values())):
        raise BadInput("the service works only for Slurm jobs, and the caller named none")
    name = given.get("name", PREFIX)
    if not (name.startswith(PREFIX) and name.isprintable()) or "/" in name or len(name.encode()) > MAX_NAME:
        raise BadInput(f"the service takes only printable names of up to {MAX_NAME} bytes")
    if "diff_id" in given and not SHA256.fullmatch(given["diff_id"]):
        raise BadInput("a diff id is 64 hexadecimal digits")
    if given.get("blob") and not SHA256.fullmatch(given["blob"]):
        raise BadInput("a blob's hash is 64 hexadecimal digits")
    if given.get("owner", "") not in ("", "job"):
        raise BadInput("the request's owner field must be empty or 'job'")
    if not (reference := given.get("reference", "")).isprintable() or len(reference) > MAX_REFERENCE:
        raise BadInput(f"the service takes only printable references of up to {MAX_REFERENCE} characters")
    return Request(action=action).replace(**given, **{key: int(number) for key, number in numbers.items()})
