"""Checks of what unchanged steps depend on: the wrapper, and the service behind it."""

from importlib.metadata import version

from enroot_lifecycle.config.settings import WRAPPER
from enroot_lifecycle.doctor.facts import Facts, Findings, Skipped
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.provision import client
from enroot_lifecycle.setup import public_wrapper
from enroot_lifecycle.site import enroot_conf, rooted
from enroot_lifecycle.stack import slurmd


def wrapper_found(facts: Facts) -> Findings:
    if not facts.wants_wrapper:
        return
    if not rooted.is_executable(facts.root, WRAPPER):
        yield finding("wrapper-not-found", WRAPPER, "the wrapper is not an executable file")
        return
    facts.live()
    if (found := slurmd.finds_wrapper()) is None:
        raise Skipped("needs a running slurmd, and root to read its environment")
    if not found:
        yield finding("wrapper-not-found", WRAPPER, "the running slurmd's PATH does not lead here first")


def epilog_finds_wrapper(facts: Facts) -> Findings:
    if not facts.wants_wrapper or facts.settings.pyxis.container_scope != "job":
        return
    if enroot_conf.finds_wrapper(facts.root, slurmd.EPILOG_PATH):
        return
    message = "under container_scope=job an overlay needs the wrapper here, where Pyxis's epilog looks"
    obstacle = public_wrapper.obstacle(facts.root)
    fix = f"{obstacle}: make room there and run `install`, or use container_scope=global" if obstacle else ""
    yield finding("epilog-misses-wrapper", public_wrapper.PATH, message, fix)


def service_answers(facts: Facts) -> Findings:
    if not facts.wants_wrapper:
        return
    facts.live()
    try:
        running = client.ping()
    except client.Unserved as why:
        yield finding("service-not-answering", client.SOCKET, str(why))
        return
    if running != (ours := version("enroot-lifecycle")):
        yield finding("service-out-of-date", client.SOCKET, f"the service is {running}, and this is {ours}")
