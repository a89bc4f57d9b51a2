"""Images by name: a file's path, or a reference in any of the spellings that enroot takes."""

from __future__ import annotations

import os

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.text import shorten
from enroot_lifecycle.value import Value

HUB = "registry-1.docker.io"
PATTERN = (
    r"(?:(?P<user>[\w.!~*'()%;:&=+$,@-]+)@(?!sha256:))?"
    r"(?:(?P<registry>[A-Za-z0-9][\w.:-]*)#|(?P<host>[A-Za-z0-9][\w-]*[.:][\w.:-]*)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9/._-]*)"
    r"(?::(?!sha256:)(?P<tag>\w[\w.-]*))?"
    r"(?:[@:](?P<digest>sha256:[0-9a-f]{64}))?"
)


class Reference(Value):
    user: str | None
    registry: str
    repository: str
    version: str  # a tag or a digest

    @property
    def digest(self) -> str | None:
        return self.version if self.version.startswith("sha256:") else None

    def uri(self, version: str | None = None) -> str:
        """In the one spelling that every release of enroot reads, with a digest too."""
        user = f"{self.user}@" if self.user else ""
        return f"docker://{user}{self.registry}#{self.repository}:{version or self.version}"

    def __str__(self) -> str:
        return f"{self.registry}#{self.repository}{'@' if self.digest else ':'}{self.version}"


def absolute(image: str) -> str:
    """A file by its absolute path, and a reference once it is known to be one."""
    if is_file(image):
        return os.path.join(os.getcwd(), image.removeprefix("./"))
    parse(image)
    return image


def is_file(image: str) -> bool:
    """As Pyxis has it."""
    return image.startswith(("/", "."))


def parse(image: str) -> Reference:
    # A prolog whose image is a file does without it.
    import re

    text = image.removeprefix("docker://")
    # What cannot be parsed may hold a password in any form.
    shown = shorten(re.sub(r"(?s).*@(?!sha256:)", "***@", image[:2000]), 120)
    match = re.fullmatch(PATTERN, text, re.ASCII) if len(text) <= 1024 else None
    if text.endswith((".sqsh", ".squashfs")):
        raise BadInput(f"{shown} would be taken for an image in a registry", f"write a file as ./{shown}")
    if not match or ".." in match["repository"]:
        raise BadInput(f"{shown!r} is not an image", "write /PATH, ./PATH or [USER@][REGISTRY#]IMAGE[:TAG]")
    registry, repository = match["registry"] or match["host"] or HUB, match["repository"]
    is_bare = registry == HUB and not (match["registry"] or match["tag"])
    if is_bare and "." in repository and "/" not in repository:
        raise BadInput(
            f"{shown} looks like a registry with no image",
            "an unquoted # starts a comment in an #SBATCH line, so quote the value",
        )
    if registry in ("docker.io", "index.docker.io", HUB):
        registry, repository = HUB, repository if "/" in repository else f"library/{repository}"
    version = match["digest"] or match["tag"] or "latest"
    return Reference(user=match["user"], registry=registry, repository=repository, version=version)


def identity(image: str) -> str:
    """The same text for every spelling of one image. It reads no file, and holds no secret."""
    return "/".join(part for part in image.split("/") if part != ".") if is_file(image) else str(parse(image))
