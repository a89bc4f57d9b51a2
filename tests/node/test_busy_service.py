"""A service that is busy, stopped or stuck, and one that many call at once."""

import os
import signal
import socket
from contextlib import closing

import psutil
import pytest

from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision.wire import WORKING, Garbled, pack
from enroot_lifecycle.service.workers import STALL_SECONDS, Task, Workers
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


def test_the_process_that_speaks_for_the_workers_comes_first_on_a_cpu_and_they_do_not(service, image):
    service.start()
    _, worker = start_worker(service, image)
    assert (psutil.Process(service.process.pid).nice(), worker.nice()) == (-20, os.nice(0))


@pytest.mark.parametrize(
    ("command", "status", "signs"),
    [
        (["sh", "-c", "while :; do :; done"], psutil.STATUS_RUNNING, 2),
        (["sleep", "inf"], psutil.STATUS_SLEEPING, 1),
    ],
)
def test_a_silent_worker_is_spoken_for_while_it_wants_a_cpu_and_not_once_it_is_stuck(
    site, command, status, signs
):
    worker = psutil.Process(site.spawn(*command).pid)
    until(lambda: worker.status() == status, "the worker's state")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        workers = Workers(lambda _: worker.pid)
        workers.waiting.append(task := Task(ANA.uid, print, Deadline(60), "request", ours))
        workers.start_one()
        workers.look_after()
        task.moved -= STALL_SECONDS
        workers.look_after()
        assert theirs.recv(4096) == pack(WORKING) * signs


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
