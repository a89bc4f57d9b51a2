"""A service that is busy, stopped or stuck, and one that many call at once."""

import os
import signal
from contextlib import closing

import psutil
import pytest

from enroot_lifecycle.provision.client import SILENT_SECONDS
from enroot_lifecycle.provision.wire import WORKING, Garbled
from harness.service import Service, until
from lab.users import ANA, BEN, CY, ROOT

JOB = 77


@pytest.fixture
def service(site, product):
    with closing(Service(site, product)) as service:
        site.call("prolog", JOB)
        yield service


def start_worker(service, image):
    """One that has answered once, and waits for its caller."""
    service.settle()
    caller = service.create(JOB, "pyxis_77.0", image)
    assert caller.answer()[0] == "ok"
    [worker] = service.workers()
    return caller, worker


def test_a_worker_that_gets_no_time_on_a_cpu_is_spoken_for(site, service, image):
    service.start()
    caller, worker = start_worker(service, image)
    assert (psutil.Process(service.process.pid).nice(), worker.nice()) == (-20, os.nice(0))
    hog = psutil.Process(site.spawn("sh", "-c", "while :; do :; done").pid)
    for process in (hog, worker):
        process.cpu_affinity([min(os.sched_getaffinity(0))])
    hog.nice(-10)
    os.sched_setscheduler(worker.pid, os.SCHED_IDLE, os.sched_param(0))
    caller.connection.settimeout(SILENT_SECONDS)
    caller.send("go")
    assert [caller.receive() for _ in range(SILENT_SECONDS + 1)] == [[WORKING]] * (SILENT_SECONDS + 1)
    hog.kill()
    os.sched_setscheduler(worker.pid, os.SCHED_OTHER, os.sched_param(0))
    assert caller.answer()[0] == "ok"


def test_a_stopped_worker_is_not_spoken_for(service, image):
    service.start()
    caller, worker = start_worker(service, image)
    worker.send_signal(signal.SIGSTOP)
    until(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to stop")
    # Each round takes the callers in the order in which they came.
    witness = service.create(JOB, "pyxis_77.1", image)
    witness.answer()
    assert witness.receive() == [WORKING]
    caller.connection.setblocking(False)
    with pytest.raises(BlockingIOError):
        while caller.receive():
            pass
    assert [witness.receive(), witness.receive()] == [[WORKING]] * 2
    with pytest.raises(BlockingIOError):
        caller.receive()


def test_a_request_is_ended_at_its_deadline_whatever_it_waits_for(site, service, image):
    site.configure(precreate={"timeout": "3s"})
    service.start(**{"server.GRACE_SECONDS": 0})
    caller, worker = start_worker(service, image)
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(Garbled, match="closed"):
        caller.answer()
    service.settle()
    assert until(lambda: site.reasons("failed"), "the log") == "it was ended at its deadline"


def test_no_user_gets_more_places_than_they_leave_and_root_always_gets_one(site, service, image):
    service.start(**{"server.ON_THE_NODE": 8})
    service.settle()
    served = {}
    for job, user in enumerate((ANA, BEN, CY), start=1):
        site.call("prolog", job, user)
        callers = [service.create(job, "pyxis_x", image, user) for _ in range(6)]
        served[user] = [caller.answer()[0] for caller in callers].count("ok")
    assert served == {ANA: 4, BEN: 2, CY: 1}
    assert service.call("ping", user=ROOT).answer()[0] == "ok"


def test_of_64_steps_that_start_at_once_none_unpacks_its_own_copy(site, service, image):
    service.start()
    names = [f"pyxis_77.{number}" for number in range(64)]
    steps = [service.start_wrapper(JOB, "create", "--name", name, image) for name in names]
    assert [step.wait() for step in steps] == [0] * 64
    assert [name for name in names if not (site.data() / name).is_symlink()] == []
