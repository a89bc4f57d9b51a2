"""An image like those of machine learning: 5 GB in 150,000 files, most of its bytes in large libraries."""

import itertools
import shutil

from bench.tools import ENROOT_OPTIONS
from harness.site import run
from lab.images import squash

BYTES, FILES, PARTS = 5_100_000_000, 150_000, 40
LARGE_FILE = 1 << 20


def build_tree(directory, base):
    """The Python of `base`, and its packages' files copied again and again into PARTS directories.

    As among an image's layers, the first few hold most of the bytes.
    """
    if (tree := directory / "real").exists():
        return tree
    aside = directory / "real.unfinished"
    shutil.rmtree(aside, ignore_errors=True)
    shutil.copytree(base, aside, symlinks=True, ignore=shutil.ignore_patterns("copy-*"))
    sizes = list(map(int, run("find", aside, "-type", "f", "-printf", r"%s\n").stdout.split()))
    packages = base / "opt/packages"
    originals = [(path, path.stat().st_size) for path in sorted(packages.rglob("*")) if path.is_file()]
    large = enumerate(itertools.cycle(each for each in originals if each[1] >= LARGE_FILE))
    small = enumerate(itertools.cycle(each for each in originals if each[1] < LARGE_FILE // 32))
    size, count = BYTES - sum(sizes), FILES - len(sizes)
    weights = [1 / (part + 1) for part in range(PARTS)]
    for part, weight in enumerate(weights):
        taken = 0
        for number, (path, length) in itertools.islice(small, -(-count // PARTS)):
            target = aside / f"opt/part-{part}/{number // len(originals)}" / path.relative_to(packages)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
            taken += length
        (libraries := aside / f"opt/part-{part}/lib").mkdir()
        while taken < size * weight / sum(weights):
            number, (path, length) = next(large)
            shutil.copy(path, libraries / f"{number}-{path.name}")
            taken += length
    return aside.rename(tree)


def build_files(tree):
    """As `enroot import` packs it, and as mksquashfs does, though at gzip's quickest level."""
    ways = {"default": ENROOT_OPTIONS, "gzip": ("-comp", "gzip", "-Xcompression-level", "1")}
    for name, options in ways.items():
        if not (image := tree.with_name(f"real-{name}.sqsh")).exists():
            squash(tree, image.with_suffix(".unfinished"), *options, "-no-duplicates").rename(image)
    return {name: tree.with_name(f"real-{name}.sqsh") for name in ways}
