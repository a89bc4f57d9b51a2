"""The three ways in which a job asks for a container."""

from __future__ import annotations

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.text import redact, shorten
from enroot_lifecycle.value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

MARK = "enroot:"
MAX_REQUESTS = 8
MAX_TEXT = 16 * 1024
MAX_LABEL = 64
PYXIS_OPTION = "SPANK__SLURM_SPANK_OPTION_pyxis_container_"
SYNTAX = 'a request reads --comment="enroot:LABEL=IMAGE"'


class Request(Value):
    name: str  # as steps pass it to --container-name
    image: str
    job_scoped: bool = True


def check_label(label: str) -> str:
    letters = label.replace("_", "a").replace("-", "a").replace(".", "a")
    is_plain = letters.isascii() and letters.isalnum()
    if not is_plain or label[0] in ".-" or ".." in label or len(label) > MAX_LABEL:
        raise BadInput(
            f"{shorten(label, 80)!r} is not a valid label",
            f"use up to {MAX_LABEL} letters, digits, '_', '-' and single dots, and start with a letter",
        )
    return label


def parse_request(word: str) -> tuple[str, str]:
    """The label and the image."""
    label, _, image = word[len(MARK) :].partition("=")
    if not image:
        raise BadInput(f"the request {shorten(redact(word), 80)!r} names no image", SYNTAX)
    return check_label(redact(label)), image


def read_requests(
    environment: Mapping[str, str], job: int, site_entries: Sequence[dict[str, Any]]
) -> tuple[list[Request], list[BadInput]]:
    """What to make, and what is refused. A job's own request overrides the site's for the same label."""
    refusals = []
    words = []
    for variable, option in (("SLURM_JOB_COMMENT", "--comment"), ("SLURM_JOB_EXTRA", "--extra")):
        text = environment.get(variable, "")
        if len(text) <= MAX_TEXT:
            words += [word for word in text.split() if word.startswith(MARK) and word not in words]
        elif MARK in text:
            refusals.append(BadInput(f"{option} is longer than {MAX_TEXT // 1024} KiB", "shorten it"))
    if len(words) > MAX_REQUESTS:
        refusals.append(
            BadInput(f"the job makes {len(words)} requests", f"ask for at most {MAX_REQUESTS} containers")
        )
        words = []

    images: dict[str, str] = {}
    for word in words:
        try:
            label, image = parse_request(word)
            if images.setdefault(label, image) != image:
                raise BadInput(
                    f"the label {label} names two images; the first is used", "give each its own label"
                )
        except BadInput as refusal:
            refusals.append(refusal)
    for entry in site_entries:
        if environment.get("SLURM_JOB_PARTITION") in entry["partitions"]:
            images.setdefault(entry["label"], entry["image"])
    requests = [Request(name=f"{label}_{job}", image=image) for label, image in images.items()]

    name, _, flag = environment.get(PYXIS_OPTION + "name", "").partition(":")
    image = environment.get(PYXIS_OPTION + "image", "")
    if name and image and flag in ("", "auto", "no_exec") and all(name != other.name for other in requests):
        # Pyxis splits the output of `enroot list` at blanks, so it could never find such a name.
        if "/" in name or " " in name or not name.isprintable() or len(name.encode()) > 200:
            cause = f"{shorten(name, 80)!r} is not a usable container name"
            refusals.append(BadInput(cause, "use up to 200 bytes, with no slash or blank"))
        else:
            requests.append(Request(name=name, image=image, job_scoped=False))

    work_dir = environment.get("SLURM_JOB_WORK_DIR", "")
    return [
        request.replace(image=f"{work_dir}/{request.image.removeprefix('./')}")
        if request.image.startswith(".") and work_dir.startswith("/")
        else request
        for request in requests
    ], refusals
