"""The claims of the security model that no test of a feature shows."""

import os
import re
from contextlib import closing, suppress

import psutil
import pytest

from enroot_lifecycle.provision.wire import VERSION, Garbled, pack
from harness.service import Service, until
from harness.site import run

JOB = 77
# The options of systemd that give a unit a mount namespace.
OWN_MOUNTS = (
    r"^(Private|Protect|Root|Bind|Mount|Temporary|Dynamic|Proc|(NoExec|Exec|Inaccessible|Read\w+)Paths)"
)


@pytest.fixture
def service(site, product):
    with closing(Service(site, product)) as service:
        site.call("prolog", JOB)
        yield service


def unit(site):
    return (site.root / "installed/etc/systemd/system/enroot-lifecycle.service").read_text()


def test_the_service_works_in_the_nodes_mounts_with_no_network_and_its_units_capabilities(
    site, service, image
):
    assert not re.search(OWN_MOUNTS, unit(site), re.M)
    [dropped] = re.findall(r"^CapabilityBoundingSet=~(.*)", unit(site), re.M)
    without = ",".join(f"-{name.removeprefix('CAP_').lower()}" for name in dropped.split())
    command = ["setpriv", f"--bounding-set={without}", service.program, "serve"]
    service.process = site.spawn(*command, stdout=None, start_new_session=True)
    until(service.listens, "the service")
    with service.unpackings_held():
        step = service.start_wrapper(JOB, "create", "--name", "pyxis_77.0", image)
        until(service.unpackings, "the unpacking")
        seen = []
        for process in [psutil.Process(service.process.pid), *service.workers()]:
            # The step's worker is held, but one that only tidies may end meanwhile.
            with suppress(FileNotFoundError, psutil.NoSuchProcess):
                seen.append((os.readlink(f"/proc/{process.pid}/ns/mnt"), process.net_connections("inet")))
        assert len(seen) >= 2 and seen == [(os.readlink("/proc/self/ns/mnt"), [])] * len(seen)
    assert (step.wait(), (site.data() / "pyxis_77.0").is_symlink()) == (0, True)


def test_a_caller_that_never_finishes_its_request_is_dropped(service):
    service.start(**{"worker.REQUEST_SECONDS": 1})
    silent, halting = service.connect(), service.connect()
    halting.connection.sendall(pack(VERSION, "ping")[:-1])
    for caller in (silent, halting):
        with pytest.raises(Garbled, match="closed"):
            caller.answer()


def test_a_hook_that_hangs_is_ended_and_no_child_of_it_holds_its_output(site, syslog):
    (python := site.bin / "python").write_text(
        f"#!/bin/sh\ntail -f /dev/null &\necho $! >{site.root}/child\nwait\n"
    )
    python.chmod(0o755)
    site.configure(hooks={"python": python}, precreate={"timeout": "1s"})
    try:
        site.prolog(1)
    finally:
        run("kill", (site.root / "child").read_text().strip())
    assert "ended with status 137" in syslog.lines()[0]
