"""The note of what `install` has done to a node, from which `uninstall` undoes it."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux.files import is_newer
from enroot_lifecycle.setup import changes
from enroot_lifecycle.setup.changes import Content
from enroot_lifecycle.site import rooted

FORMAT = 1
PATH = "/etc/enroot-lifecycle/manifest.json"


@dataclass(frozen=True)
class Manifest:
    files: dict[str, str] = field(default_factory=dict)  # each path that we wrote, with its digest
    directories: list[str] = field(default_factory=list)  # those that we made
    retired: list[str] = field(default_factory=list)  # the site's hooks that we moved away

    def content(self) -> Content:
        return Content(json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode() + b"\n")


def digest(content: Content) -> str:
    return hashlib.sha256(content.data).hexdigest()


def read(root: Path) -> Manifest:
    if not (content := changes.read(root, PATH)):
        return Manifest()
    where = rooted.locate(root, PATH)
    try:
        fields = json.loads(content.data)
        if is_newer(fields, FORMAT):
            raise Failure(
                f"{where} has format {fields['format']}, and this release knows only {FORMAT}",
                "use the release that installed this node, or a later one",
            )
        del fields["format"]
        found = Manifest(**fields)
        paths = [*found.files.keys(), *found.directories, *found.retired]
        if all(os.path.isabs(path) for path in paths):
            return found
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise Failure(f"{where} is damaged", "copy it from a node like this one, or remove it and install again")
