"""The deb and the rpm, and a node of the lab on which the real dpkg and rpm can install them."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

from harness.once import built_once
from harness.product import CHECKOUT, SYSTEM_PYTHON
from harness.release import checked_out

HOME = "/usr/lib/enroot-lifecycle"
PYTHON = f"{HOME}/venv/bin/python"
LATER = "99.0"
SOURCES = (
    "pyproject.toml",
    "Makefile",
    "README.md",
    "CHANGELOG.md",
    "LICENSE",
    "src",
    "templates",
    "deploy",
    "docs",
)
# The lab keeps only parts of /usr private, and starts with an empty /var/lib. The databases learn of
# Python alone, so that no other package's trigger runs.
PREPARE = r"""
for directory in bin lib; do
    mkdir -p /mnt/usr/$directory/upper /mnt/usr/$directory/work
    mount -t overlay overlay /usr/$directory \
        -o lowerdir=/usr/$directory,upperdir=/mnt/usr/$directory/upper,workdir=/mnt/usr/$directory/work
done
rm -rf /etc/apt/apt.conf.d/* /etc/apt/sources.list* /etc/dpkg/dpkg.cfg.d/*
mkdir -p /var/lib/dpkg/info /var/lib/dpkg/updates /var/lib/apt/lists/partial /var/log/apt /etc/rpm
: >/var/lib/dpkg/info/python3.list
printf '%s\n' 'Package: python3' 'Status: install ok installed' 'Version: 3.10' 'Architecture: all' \
    'Maintainer: none' 'Description: none' >/var/lib/dpkg/status
echo '%_dbpath /var/lib/rpm' >/etc/rpm/macros
"""
STAND_IN = """\
Name: {name}
Version: 1
Release: 1
Summary: none
License: none
BuildArch: noarch
AutoReqProv: no
Provides: /bin/sh
%global __os_install_post %{{nil}}
%global _build_id_links none
%global _binary_payload w0.ufdio
%global _binaries_in_noarch_packages_terminate_build 0
%description
%install
install -D {python} %{{buildroot}}/usr/bin/{program}
%files
/usr/bin/{program}
"""


def _build(version, clone):
    subprocess.run(
        ["cp", "-r", "--parents", *SOURCES, "tests/install-packages", clone], cwd=CHECKOUT, check=True
    )
    if version:
        subprocess.run(
            ["sed", "-i", f's/^version = .*/version = "{version}"/', clone / "pyproject.toml"], check=True
        )
    _make(clone)


def _make(clone):
    # A hardened umask must not reach the packages.
    result = subprocess.run(["make", "packages"], cwd=clone, capture_output=True, text=True, umask=0o077)
    assert result.returncode == 0, result.stdout + result.stderr


def built(kind, version=None):
    """The package of this checkout, or of the same code under another version. Each is built once."""
    clone = built_once(f"packages-{version or 'current'}", partial(_build, version))
    [package] = clone.glob(f"dist/*.{kind}")
    return package


def released(kind, commit):
    top = built_once(f"packages-{commit}", lambda top: _make(checked_out(commit, top)))
    [package] = top.glob(f"tree/dist/*.{kind}")
    return package


def copied(lab, kind, version=None):
    return Path(shutil.copy(built(kind, version), lab.shared))


def prepare(lab):
    """Call it before any package manager runs on n1, or that would change the real machine."""
    lab.run(["sh", "-ec", PREPARE], "n1")
    assert lab.run(["rpm", "--eval", "%_dbpath"], "n1").stdout == "/var/lib/rpm\n"


def add_python_rpm(lab, name="python3.11", program="python3.98"):
    """A stand-in for RHEL's package, which holds a copy of this machine's interpreter."""
    spec = STAND_IN.format(name=name, program=program, python=shutil.copy(SYSTEM_PYTHON, lab.shared))
    script = f"""
    cat >/tmp/python.spec
    rpmbuild --quiet -bb --define '_topdir /tmp/rpm' /tmp/python.spec
    rpm --install /tmp/rpm/RPMS/noarch/{name}-1-1.noarch.rpm
    """
    lab.run(["sh", "-ec", script], "n1", input=spec)
