"""`install` and `uninstall` on a live node. The lab's nodes share /etc, so these labs have one."""

import pytest

from harness import deepops
from harness.product import finish_job, leftovers, once_made, start_job, toml
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA

PROLOG = "/etc/slurm/prolog.d/50-enroot-lifecycle"
STATE = "/var/lib/enroot-lifecycle"
STORE = "/var/lib/enroot/.enroot-lifecycle-store"
REQUEST = "--comment=enroot:main=./image.sqsh"


@pytest.fixture
def lab(product):
    with Lab(nodes=1) as lab:

        def command(*arguments, status=0, **options):
            result = lab.run([product / "enroot-lifecycle", *arguments], "n1", check=False, **options)
            assert result.returncode == status, result.stdout + result.stderr
            return result.stdout + result.stderr

        def install(*options, status=0, **sections):
            (lab.shared / "cluster.toml").write_text(toml(sections))
            return command("install", "--cluster", "cluster.toml", *options, status=status)

        lab.command, lab.install, lab.product = command, install, product
        squash(busybox_tree(lab.shared / "tree"), lab.shared / "image.sqsh")
        yield lab
        lab.wait_idle(timeout=20)
        assert not [line for line in lab.syslog("n1") if "internal error" in line]


def has_its_container(lab, data="/var/lib/enroot"):
    job = lab.sbatch(once_made(f"test -x {data}/user-$UID/pyxis_main_$SLURM_JOB_ID/bin/busybox"), REQUEST)
    return lab.wait(job) == "COMPLETED"


def test_an_upgrade_an_uninstall_and_a_purge_while_an_overlay_job_runs(lab):
    data = lab.path("n1", f"/var/lib/enroot/user-{ANA.uid}")
    said = lab.install(precreate={"strategy": "overlay"})
    assert "the prolog and the epilog work on this node" in said
    assert leftovers(lab, "n1") == []
    first, second = (start_job(lab, "mkdir -p /var/lib/enroot/user-$UID/pyxis_mine", REQUEST) for _ in "12")
    container = f"/var/lib/enroot/user-{ANA.uid}/pyxis_main_{second}"
    lab.run(["touch", f"{container}/written"], "n1", ANA)

    lab.command("render", "--check")
    lab.install(
        precreate={"strategy": "overlay"}, cleanup={"named": "last-job"}, sweep={"scheduler": "systemd"}
    )
    finish_job(lab, first)
    assert sorted(path.name for path in data.iterdir()) == [f"pyxis_main_{second}", "pyxis_mine"]
    lab.command("sweep")
    assert lab.path("n1", f"{STATE}/all-jobs-recorded.json").exists()

    said = lab.command("uninstall")
    assert f"remains: {container}: container of uid {ANA.uid}" in said
    assert not lab.path("n1", f"{STATE}/all-jobs-recorded.json").exists()
    assert not lab.path("n1", PROLOG).exists()
    assert f"made for job {second}, which is live" in lab.command("uninstall", "--purge", status=1)
    lab.run(["rm", f"{container}/written"], "n1", ANA)
    finish_job(lab, second)

    left = leftovers(lab, "n1")
    (lab.shared / "no-slurm.toml").write_text(toml({"slurm": {"bin_dir": "/nonexistent"}}))
    failed = lab.command("uninstall", "--purge", "--cluster", "no-slurm.toml", status=1)
    assert "cannot tell which jobs are live" in failed
    assert f"would remove {container}" in lab.command("uninstall", "--purge", "--dry-run")
    assert leftovers(lab, "n1") == left

    assert "remains" not in lab.command("uninstall", "--purge")
    assert leftovers(lab, "n1") == ["pyxis_mine"]
    assert [path for path in (STATE, STORE, "/etc/enroot-lifecycle") if lab.path("n1", path).exists()] == []
    assert "nothing to change" in lab.command("uninstall", "--purge")


def test_on_deepops_ours_take_over_and_give_way_again(lab):
    deepops.set_up_deepops(lab)
    lab.install("--replace", paths=deepops.PATHS)
    assert not lab.path(None, deepops.REMOVES_DIRECTORIES).exists()
    assert has_its_container(lab, "/tmp/enroot-data")
    lab.command("uninstall", "--purge")
    assert lab.wait(lab.sbatch("test -w /tmp/enroot-data/user-$UID")) == "COMPLETED"
    assert not lab.path("n1", f"/tmp/enroot-data/user-{ANA.uid}").exists()


@pytest.mark.pyxis
def test_on_deepops_a_step_starts_in_its_container(lab):
    deepops.set_up_deepops(lab)
    lab.install("--replace", paths=deepops.PATHS)
    step = "srun --container-name=main_$SLURM_JOB_ID:no_exec /bin/busybox true"
    assert lab.wait(lab.sbatch(step, REQUEST)) == "COMPLETED"


def test_the_placeholder_stays_until_slurm_is_reconfigured(lab):
    lab.install()
    lab.path(None, "/etc/slurm/prolog.d/00-nothing").unlink()
    assert "run `scontrol reconfigure`" in lab.command("uninstall")
    lab.run(["sed", "-i", "/^Prolog=/d", "/etc/slurm/slurm.conf"])
    assert "`scontrol show config` still names it" in lab.command("uninstall")
    assert lab.wait(lab.sbatch("true")) == "COMPLETED"
    lab.run(["scontrol", "reconfigure"])
    lab.until(lambda: "stays" not in lab.command("uninstall"), "Slurm to let go of the hook")
    assert not lab.path(None, PROLOG).exists()


def test_a_single_script_runs_beside_ours_and_after_ours_have_gone(lab):
    lab.path(None, "/etc/slurm/site.sh").write_text("#!/bin/sh\necho $SLURM_SCRIPT_CONTEXT >>/run/ran\n")
    lab.path(None, "/etc/slurm/site.sh").chmod(0o755)
    lab.configure({"Prolog": "/etc/slurm/site.sh", "Epilog": "/etc/slurm/site.sh"})
    lab.configure(dict(line.strip().split("=") for line in lab.install().splitlines() if line[:2] == "  "))
    assert has_its_container(lab)
    assert leftovers(lab, "n1") == []
    lab.command("uninstall")
    assert not has_its_container(lab)
    assert lab.path("n1", "/run/ran").read_text().split() == ["prolog_slurmd", "epilog_slurmd"] * 2


def test_a_hook_that_slurm_has_already_listed_is_not_pulled_from_under_it(lab, product):
    lab.install()
    slow = lab.path(None, "/etc/slurm/prolog.d/90-slow")
    slow.write_text("#!/bin/sh\n: >/run/waiting\nread -r _ </run/gate\n")
    slow.chmod(0o755)
    lab.run(["mkfifo", "/run/gate"], "n1")
    job = lab.sbatch("true")
    lab.until(lab.path("n1", "/run/waiting").exists, "the slow prolog")
    uninstall = lab.popen([product / "enroot-lifecycle", "uninstall"], "n1")
    assert uninstall.stdout.readline() == "removed /etc/cron.d/enroot-lifecycle\n"
    lab.path("n1", "/run/gate").write_text("\n")
    assert (lab.wait(job), uninstall.wait(60)) == ("COMPLETED", 0)


def test_what_would_not_work_or_is_not_safe_is_refused(lab, product):
    assert "only root can install" in lab.command("install", user=ANA, status=1)
    assert "is not on this node" in lab.install(hooks={"python": "/opt/none"}, status=1)
    lab.run(["/usr/bin/python3", "-m", "venv", "--without-pip", "/opt/bare"])
    assert "No module named" in lab.install(hooks={"python": "/opt/bare/bin/python"}, status=1)

    lab.run(["cp", "-a", product.parent, "/opt/copy"])
    module = next(lab.path(None, "/opt/copy").rglob("enroot_lifecycle/hooks/prolog.py"))
    copy = {"python": "/opt/copy/bin/python"}
    module.write_text("raise SystemExit")
    assert "the prolog does not work on this node" in lab.install(hooks=copy, status=1)
    lab.run(["chown", ANA.name, "/opt/copy" + str(module).partition("/opt/copy")[2]])
    assert f"prolog.py (uid {ANA.uid}, mode 0644)" in lab.install(hooks=copy, status=1)

    assert [path.name for path in lab.path(None, "/etc/slurm/prolog.d").iterdir()] == ["00-nothing"]
    assert not lab.path(None, "/etc/enroot-lifecycle").exists()


def test_hooks_behind_a_link_work_and_are_tried_after_the_last_change(lab):
    lab.run(["ln", "-s", "/etc/slurm", "/opt/alias"])
    lab.configure({"Prolog": "/opt/alias/prolog.d/*", "Epilog": "/opt/alias/epilog.d/*"})
    lab.install()
    lab.install(cleanup={"named": "keep"})
    assert has_its_container(lab)

    # systemctl runs after the last file has changed.
    lab.run(["mkdir", "-p", "/run/systemd/system"], "n1")
    spoiler = f"#!/bin/sh\necho '#!/bin/sh' >{PROLOG}\n"
    lab.run(["install", "-D", "/dev/stdin", "/usr/local/sbin/systemctl"], input=spoiler)
    said = lab.install(sweep={"scheduler": "systemd"}, status=1)
    assert "the prolog does not work on this node, now that the files are in place" in said


def test_install_names_a_directory_that_would_keep_users_out(lab):
    lab.run(["install", "-d", "-m", "700", "-o", ANA.name, "/run/enroot"], "n1")
    said = lab.install()
    assert "warning: /run/enroot belongs to ana (uid 1500), with mode 0700" in said
    assert "run `test ! -L /run/enroot && chown -h root: /run/enroot && chmod 755 /run/enroot`" in said


def test_a_hook_directory_that_the_node_may_only_read(lab):
    lab.run(["mount", "--bind", "-o", "ro", "/etc/slurm", "/etc/slurm"], "n1")
    assert "first run `install` on the host that exports it" in lab.install(status=1)
    lab.run([lab.product / "enroot-lifecycle", "install", "--cluster", "cluster.toml"])
    lab.install()
    assert has_its_container(lab)
