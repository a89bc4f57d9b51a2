"""What the installed Pyxis and enroot can do, told from their own files and not by the product's readers."""

import re
from pathlib import Path

from lab import installed

# Text that Pyxis and enroot hold if they have the feature. A compiler may inline the name of an option,
# but not the complaint about its value.
FEATURES = {
    "importer": {"Pyxis": "pyxis: importer: "},
    "use_enroot_load": {"Pyxis": "pyxis: use_enroot_load: ", "enroot": "enroot::load()"},
    "use_squashfuse": {"Pyxis": "pyxis: use_squashfuse: "},
    "PYXIS_CONTAINER_NAME": {"Pyxis": "PYXIS_CONTAINER_NAME"},
    "removal of unreadable directories": {"enroot's library": "chmod -f -R +rwX"},
}


def _files() -> dict[str, Path]:
    enroot = installed.enroot()
    library = re.search(r'ENROOT_LIBRARY_PATH +"(/.*)"', enroot.read_text())[1]
    return {
        "Pyxis": installed.pyxis_plugin(),
        "enroot": enroot,
        "enroot's library": Path(library, "common.sh"),
    }


def lacking(feature: str) -> str | None:
    """Why the feature cannot be used here, or None if it can. Both programs must be installed."""
    for part, text in FEATURES[feature].items():
        if text.encode() not in _files()[part].read_bytes():
            return f"{part} is too old for {feature}"
    return None


def has(feature: str) -> bool:
    return lacking(feature) is None
