"""Runs a hook or a command in a child, which waits for leave before each step that changes anything."""

import io
import os
import socket
import sys

import enroot_lifecycle.cli.sweep
import enroot_lifecycle.provision.precreate
import enroot_lifecycle.store.backends.store  # noqa: F401 (imported once, and not again in every child)
from enroot_lifecycle.cli.main import main as command
from enroot_lifecycle.config.file import load
from enroot_lifecycle.hooks.main import main as hook
from enroot_lifecycle.linux import children, locks, syscalls

CHANGES = {"os.chmod", "os.chown", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"}


def run(address, arguments, environment):
    def wait_for_leave(step):
        # What confined work does to its own namespaces as root goes with it, whenever it is killed.
        if os.getpid() == 1 and os.getuid() == 0:
            return
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            connection.sendall(ascii(step).encode() + b"\n")
            connection.recv(1)

    def on_event(event, details):
        if event in CHANGES or event == "subprocess.Popen":
            wait_for_leave((event, *details[:2]))
        elif (
            event == "open"
            and details[2] & os.O_CREAT
            and isinstance(details[0], str)
            and not details[0].endswith("/lock")
        ):
            wait_for_leave(("create", details[0]))

    def call(function, *details, real=syscalls._call, **options):
        if function != "prctl":
            wait_for_leave((function, *details))
        return real(function, *details, **options)

    def take_lock(lock, file, names, *rest, real=locks.Lock.__init__):
        wait_for_leave(("take", names[0]))
        real(lock, file, names, *rest)

    os.setsid()
    # A copy of another traced run's connection would keep that run waiting.
    os.closerange(3, 4096)
    sys.stdout = sys.stderr = io.StringIO()
    os.environ.update(environment or {})
    syscalls._call, locks.Lock.__init__ = call, take_lock
    children.detach = lambda work, keep: None
    sys.dont_write_bytecode = True
    sys.addaudithook(on_event)
    try:
        if arguments[0] in ("prolog", "epilog"):
            hook(arguments[0], load(arguments[1]).settings.to_json())
        else:
            sys.argv[1:] = arguments
            command()
    finally:
        os._exit(0)
