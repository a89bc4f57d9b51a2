"""The wrapper's copy in /usr/local/bin, which users and Pyxis's epilog find.

It is a copy and not a link, so that `enroot` still runs when the rest of our files have gone.
"""

import os
import posixpath
import re
from pathlib import Path

from enroot_lifecycle.config.settings import WRAPPER
from enroot_lifecycle.setup.changes import Content
from enroot_lifecycle.site import enroot_conf, rooted

PATH = "/usr/local/bin/enroot"
BOTH = (WRAPPER, PATH)
# The last line of real-enroot.j2, after which the wrapper knows the real enroot.
REAL_IS_FOUND = re.compile(rb"^.*enroot_lifecycle_search\n", re.MULTILINE)
LEAVING = b"""\
# This stays only for the containers that are already overlays, and makes no more.
case "$# ${1-} ${2-}" in
"4 import --output" | "4 create --name" | "4 load --name") exec "$enroot_lifecycle_real" "$@" ;;
esac
"""


def is_ours(root: Path) -> bool:
    """Whatever the manifest says: enroot's `make install` may have written over our copy."""
    if rooted.locate(root, PATH).is_symlink():
        return rooted.same_file(root, PATH, WRAPPER)
    return enroot_conf.is_wrapper(root, PATH)


def obstacle(root: Path) -> str | None:
    """Why the wrapper cannot lie there."""
    place = rooted.locate(root, PATH)
    if os.path.lexists(place):
        return None if is_ours(root) else f"{PATH} is the site's own"
    if place.parent.exists() and os.statvfs(place.parent).f_flag & os.ST_RDONLY:
        return f"{posixpath.dirname(PATH)} is read-only"
    return None


def files(root: Path, rendered: dict[str, Content]) -> dict[str, Content]:
    return {PATH: rendered[WRAPPER]} if WRAPPER in rendered and not obstacle(root) else {}


def leaving(wrapper: Content) -> Content:
    """It makes no more overlays, or a busy node would never be rid of them."""
    if LEAVING in wrapper.data:
        return wrapper
    return Content(REAL_IS_FOUND.sub(lambda line: line[0] + LEAVING, wrapper.data, count=1), wrapper.mode)
