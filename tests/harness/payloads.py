"""Images of a given size, for tests of space."""

import os

from lab.images import squash


def random_image(site, name, megabytes, filler=0, files=0):
    """`filler` is MiB more that take next to nothing in the image, and `files` are empty ones."""
    (tree := site.root / f"tree-{name}").mkdir()
    (tree / "payload").write_bytes(os.urandom(megabytes << 20))
    if filler:
        (tree / "filler").write_bytes(b"x" * (filler << 20))
    for number in range(files):
        (tree / str(number)).touch()
    return squash(tree, site.images / name, *[] if filler else ["-noD"])
