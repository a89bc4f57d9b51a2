"""To Pyxis and enroot, a container of any strategy is an ordinary container."""

import shutil
import subprocess

import pytest

from harness.product import leftovers, logged
from lab.images import squash
from lab.users import BEN

pytestmark = pytest.mark.pyxis

PRELUDE = """\
set -e
name=main_$SLURM_JOB_ID
step() { srun --overlap --container-name=$name:no_exec "$@"; }
"""


@pytest.fixture(params=["extract", "store", "trusted"])
def job(cluster, request):
    """Runs a script in a job that has a container, and returns what it printed."""
    strategy = "extract" if request.param == "extract" else "overlay"
    cluster.deploy(
        precreate={"strategy": strategy, "trusted_image_dirs": ["/opt/images"] * (request.param == "trusted")}
    )

    def run(script):
        cluster.run(["install", "-D", "-m644", cluster.image, "/opt/images/image.sqsh"])
        number = cluster.sbatch(PRELUDE + script, "-wn1", "--comment=enroot:main=/opt/images/image.sqsh")
        assert cluster.wait(number) == "COMPLETED", cluster.output(number)
        assert [event["strategy"] for event in logged(cluster, "n1", number, "made")] == [request.param]
        assert leftovers(cluster, "n1") == []
        return cluster.output(number).splitlines()

    return run


def test_exec_joins_a_running_container_and_enroot_list_shows_it(job):
    script = """
    step --container-mounts=$PWD:/mnt \
        sh -c 'echo first >/tmp/note; touch /mnt/up; until [ -e /mnt/down ]; do sleep 0.05; done' &
    until [ -e up ]; do sleep 0.05; done
    enroot list -f | awk -v name=pyxis_$name '$1 == name && $2 ~ /^[0-9]+$/ { print "running" }'
    srun --overlap --container-name=$name:exec cat /tmp/note
    step ls /tmp
    touch down; wait
    """
    assert job(script) == ["running", "first"]


def test_remapping_and_writing(job):
    script = """
    step --container-remap-root --container-writable sh -c 'id -u; echo new >/etc/new; mv /home /moved'
    step --no-container-remap-root --container-readonly \
        sh -c 'id -u; cat /etc/new; touch /moved/x 2>&1 || true'
    """
    assert job(script) == ["0", "1500", "new", "touch: /moved/x: Read-only file system"]


def test_saving(job):
    script = """
    step --container-writable --container-save=$PWD/saved.sqsh \
        sh -c 'echo new >/etc/new; rm /bin/vi' 2>/dev/null
    srun --container-image=./saved.sqsh sh -c 'cat /etc/new; [ -e /bin/vi ] || echo gone'
    """
    assert job(script) == ["new", "gone"]


def test_the_user_removes_it_in_mid_job_and_makes_it_again(job):
    script = """
    step true
    enroot remove -f pyxis_$name
    step true 2>/dev/null || echo gone
    step --container-image=./image.sqsh echo again
    """
    assert job(script) == ["gone", "again"]


@pytest.mark.needs("dpkg-deb")
def test_installing_and_upgrading_packages(cluster, job):
    for program in ("dpkg", "dpkg-deb", "dpkg-split", "tar"):
        path = shutil.which(program)
        libraries = [
            word for word in subprocess.check_output(["ldd", path], text=True).split() if word[0] == "/"
        ]
        subprocess.run(["cp", "--parents", "-L", *libraries, cluster.tree], check=True)
        (cluster.tree / "bin" / program).unlink(missing_ok=True)
        shutil.copy(path, cluster.tree / "bin")
    (cluster.tree / "bin/ldconfig").symlink_to("true")
    (cluster.tree / "var/lib/dpkg").mkdir(parents=True)
    for version in (1, 2):
        package = cluster.shared / f"v{version}"
        for name, text in {
            "DEBIAN/control": f"Package: tool\nVersion: {version}\n"
            "Architecture: all\nMaintainer: none\nDescription: x\n",
            "opt/tool/version": f"{version}\n",
            f"opt/tool/only-{version}/file": "",
        }.items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_text(text)
        subprocess.run(["dpkg-deb", "--root-owner-group", "-b", package], check=True, capture_output=True)
    subprocess.run(
        ["dpkg", f"--root={cluster.tree}", "--log=/dev/null", "-i", cluster.shared / "v1.deb"], check=True
    )
    squash(cluster.tree, cluster.image)
    script = """
    step --container-remap-root --container-writable --container-mounts=$PWD:/mnt \
        dpkg --log=/dev/null -i /mnt/v2.deb >/dev/null
    step sh -c 'cat /opt/tool/version; ls /opt/tool'
    """
    assert job(script) == ["2", "only-2", "version"]


def test_array_tasks_share_one_copy_and_no_container(cluster):
    script = (
        PRELUDE + "step --container-writable sh -c 'touch /etc/task-$SLURM_JOB_ID; ls /etc | grep -c task-'"
    )
    array = cluster.sbatch(script, "-wn1", "--array=1-4", "--comment=enroot:main=./image.sqsh", user=BEN)
    assert cluster.wait(array) == "COMPLETED"
    assert [cluster.output(job) for job in range(array, array + 4)] == ["1\n"] * 4
    assert sum("unpacked" in line for line in cluster.syslog("n1")) == 1
    assert leftovers(cluster, "n1") == []
