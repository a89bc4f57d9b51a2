"""A registry's image as layers, through the wrapper as Pyxis calls it."""

import os
import random
import tarfile

import pytest

from harness.layers import BASE, layer
from harness.site import run
from harness.steps import entries
from lab.users import BEN

pytestmark = pytest.mark.pyxis


def test_a_new_tag_and_a_second_user_add_only_what_is_new(site, steps, registry):
    first = steps.start(registry.push("app:1", BASE, layer(("version", "1"))))
    assert (steps.way(), (first / "version").read_text(), (first / "etc/release").read_text()) == (
        "layers",
        "1",
        "one\n",
    )
    before, downloads = entries(site), len(registry.requests("GET", "/blobs/"))
    second = steps.start(image := registry.push("app:2", BASE, layer(("version", "2"))))
    # The new layer and the image's list; the layer and the configuration
    assert (len(entries(site)), len(registry.requests("GET", "/blobs/"))) == (len(before) + 2, downloads + 2)
    assert (second / "version").read_text() == "2"
    before = entries(site)
    theirs = steps.start(image, BEN)
    assert (entries(site), steps.way(BEN), (theirs / "opt/large").stat().st_uid) == (
        before,
        "layers",
        BEN.uid,
    )
    assert "for 2 layer(s), and reused 0 of 2" in steps.log("fetched", BEN)
    assert "for 1 layer(s), and reused 1 of 2" in steps.log("fetched")


def test_a_later_job_confirms_its_tag_with_a_head_alone(site, steps, registry):
    for in_a_list in (False, True):
        steps.new_job()
        steps.start(
            image := registry.push("app:1", BASE, layer(("list", str(in_a_list))), in_a_list=in_a_list)
        )
        gets = registry.requests('"GET')
        steps.new_job()
        assert (steps.start(image) / "list").read_text() == str(in_a_list)
        assert registry.requests('"GET') == gets


def random_layer(dice, names="abc"):
    members, kinds = [], {"": "directory"}
    for _ in range(dice.randint(0, 9)):
        above = dice.choice([path for path, kind in kinds.items() if kind == "directory"])
        name, kind = (
            dice.choice(names),
            dice.choice(["directory"] * 4 + ["file"] * 3 + ["link", "hard", "gone", "opaque", "pipe"]),
        )
        path = above + (".wh..wh..opq" if kind == "opaque" else name)
        if path in kinds or f"{path}/" in kinds:
            continue
        files = [each for each, its in kinds.items() if its == "file"]
        if kind == "directory":
            members.append((path := f"{path}/", {"mode": dice.choice([0o755, 0o555, 0o1777, 0o2750, 0o000])}))
        elif kind == "file":
            mode = dice.choice([0o644, 0o666, 0o4755, 0o000, 0o011, 0o1666])
            members.append((path, str(dice.random()), {"mode": mode, "uid": dice.randint(0, 9)}))
        elif kind == "link":
            members.append((path, {"type": tarfile.SYMTYPE, "linkname": dice.choice(["/etc", "../..", "a"])}))
        elif kind == "hard" and files:
            members.append((path, {"type": tarfile.LNKTYPE, "linkname": dice.choice(files)}))
        elif kind == "pipe":
            members.append((path, {"type": tarfile.FIFOTYPE, "mode": 0o666}))
        elif kind in ("gone", "opaque"):
            members.append((f"{above}.wh.{name}" if kind == "gone" else path, "", {}))
        kinds[path] = kind
    return layer(*members)


def described(tree):
    """With each file's first name in place of its inode, so that hard links show."""
    rows = run("find", "-H", tree, "-printf", r"%P|%y|%m|%U|%G|%l|%i\n").stdout.splitlines()
    firsts, found = {}, []
    for path, *facts, inode in sorted(row.split("|") for row in rows):
        content = (tree / path).read_bytes() if facts[0] == "f" else None
        found.append(
            (
                path,
                *facts,
                content,
                firsts.setdefault(inode, path),
                os.listxattr(tree / path, follow_symlinks=False),
            )
        )
    return found


def as_stock_makes_it(site, image, name):
    file, options = site.data() / f"{name}.sqsh", "-noI -noD -noF -noX"
    more = {"ENROOT_ALLOW_HTTP": "y", "ENROOT_SQUASH_OPTIONS": options, "ENROOT_MAX_PROCESSORS": "2"}
    site.enroot("import", "-o", file, image, more=more)
    site.enroot("create", "-n", name, file, more=more)
    return site.data() / name


@pytest.mark.parametrize("seed", range(6))
def test_random_layers_give_the_tree_that_stock_gives(site, steps, registry, seed):
    dice = random.Random(seed)
    stack = [random_layer(dice) for _ in range(dice.randint(4, 12))]
    stack += [layer(), dice.choice(stack), layer(("dev/null", "no"), ("./dev/zero", "no"))]
    dice.shuffle(stack)
    config = {
        "Env": ["A=b c"],
        "WorkingDir": "/a/work",
        "Entrypoint": ["it's"],
        "Volumes": {"/v": {}},
        "Labels": {"l": "1\n2"},
    }
    image = registry.push("app:1", *stack, config=config)
    ours = steps.start(image)
    assert (steps.way(), described(ours)) == ("layers", described(as_stock_makes_it(site, image, "stock")))


def test_127_layers_of_every_compression(steps, registry):
    stack = [layer("d", (f"d/{number}", "x"), ("top", str(number))) for number in range(127)]
    made = steps.start(registry.push("app:1", *stack, packing=("gzip", "zstd", "")))
    assert (steps.way(), len(os.listdir(made / "d")), (made / "top").read_text()) == ("layers", 127, "126")


def test_with_the_store_in_ram_a_later_job_downloads_nothing(site, steps, registry):
    site.configure(paths={"store": site.add_ram("ram") / "store"}, store={"budget": None})
    image = registry.push("app:1", BASE)
    for _ in range(2):
        steps.new_job()
        assert (steps.start(image) / "etc/release").read_text() == "one\n"
        steps.end_job()
        assert (entries(site), registry.downloads(BASE)) == ([], 1)
