"""Real package upgrades and --container-save on each kind of overlay, against stock Pyxis."""

import shutil
from pathlib import Path

import pytest

from harness import squashfuse
from harness.product import leftovers, logged, serve
from lab.images import squash
from lab.users import ANA

pytestmark = pytest.mark.pyxis

# The machine's own dpkg and pip, on packages that lie in the image.
MOUNTS = ",".join(f"{path}:{path}:ro" for path in ("/usr", "/lib", "/lib64") if Path(path).exists())
TOOLS = """
export PATH=/usr/sbin:/usr/bin:/bin PYTHONUSERBASE=$1/opt/python PIP_BREAK_SYSTEM_PACKAGES=1
/usr/bin/dpkg --force-not-root --log=/dev/null --root=$1/opt/debian --install $2/tool.deb >/dev/null
python3 $2/../pip/pip install -q --user --no-index --no-cache-dir \\
    --no-compile --root-user-action=ignore $2/tool-*.whl
"""
SCRIPT = f"""
set -e
look='cd /opt; find . -type f ! -path "*/dpkg/*" | sort | xargs stat -c "%n %a"
    cat debian/tool/*/* python/*/*/*/tool/*/*'
step="srun --container-image=./own/own.sqsh --container-writable --container-remap-root"
$step --container-mounts={MOUNTS},$PWD:/mnt --container-save=./own/own.sqsh \\
    sh -ec 'touch /opt/closed/new; . /mnt/tools' sh '' /mnt/v2 2>&1 | sed /exported/d
$step sh -c "$look"
"""


def package(lab, version):
    """A deb and a wheel, of which each version has a directory of its own and one that stays."""
    top = lab.shared / f"v{version}"
    files = {
        f"{part}/tool/{name}/file": f"{version}\n" for part in ("deb", "wheel") for name in ("both", version)
    }
    fields = f"Version: {version}\nMaintainer: nobody\nDescription: none\n"
    about = f"wheel/tool-{version}.dist-info"
    files["deb/DEBIAN/control"] = f"Package: tool\nArchitecture: all\n{fields}"
    files[f"{about}/METADATA"] = f"Metadata-Version: 2.1\nName: tool\nVersion: {version}\n"
    files[f"{about}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{about}/RECORD"] = ""
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    lab.run(["dpkg-deb", "--build", top / "deb", top / "tool.deb"])
    Path(shutil.make_archive(top / "tool", "zip", top / "wheel")).rename(
        top / f"tool-{version}-py3-none-any.whl"
    )
    return top


def test_upgrading_and_saving_over_the_image_give_the_same_in_every_way(cluster, product):
    lab, tree = cluster, cluster.tree
    (lab.shared / "tools").write_text(TOOLS)
    for directory in ("opt/closed", "opt/debian/var/lib/dpkg"):
        (tree / directory).mkdir(parents=True)
    # Out of its wheel, pip is compiled only at its first run.
    shutil.unpack_archive(*Path("/usr/share/python-wheels").glob("pip-*.whl"), lab.shared / "pip", "zip")
    package(lab, "2")
    lab.run(["sh", "-e", "tools", tree, package(lab, "1")])
    (tree / "opt/closed/secret").touch(0)
    (tree / "opt/closed").chmod(0o555)
    lab.run(["install", "-d", "-m755", "-o", ANA.uid, "own"])

    def outcome():
        lab.run(["install", "-m644", "-o", ANA.uid, squash(tree, lab.shared / "new.sqsh"), "own/own.sqsh"])
        job = lab.sbatch(SCRIPT, "-wn1")
        assert lab.wait(job) == "COMPLETED", lab.output(job)
        return lab.output(job), [event["strategy"] for event in logged(lab, "n1", job, "made")]

    stock, _ = outcome()
    assert "closed/secret 400" in stock and "tool/1" not in stock and stock.endswith("2\n" * 4), stock
    ways = {"store": {}, "trusted": {"trusted_owners": [ANA.name]}}
    if squashfuse.find():
        lab.run(["ln", "-s", squashfuse.copy_to(lab.shared / "squashfuse"), "/usr/local/sbin/"])
        ways["lazy"] = {"first_use": "lazy"}
    serve(lab, product)
    for way, precreate in ways.items():
        lab.deploy(enroot={"wrapper": True}, precreate=precreate)
        assert outcome() == (stock, [way] * 2)
        lab.until(lambda: not leftovers(lab, "n1"), "the last removals")
