"""Runs a hook or a command, and waits for leave before each step that changes anything.

Usage: tripwire.py SOCKET prolog|epilog CLUSTER_FILE, or tripwire.py SOCKET COMMAND...
"""

import os
import socket
import sys

from enroot_lifecycle.cli.main import main as command
from enroot_lifecycle.cluster.file import load
from enroot_lifecycle.hooks.main import main as hook
from enroot_lifecycle.node import syscalls

CHANGES = {"os.chmod", "os.chown", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"}
address = sys.argv.pop(1)


def wait_for_leave(step):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        connection.sendall(ascii(step).encode() + b"\n")
        connection.recv(1)


def on_event(event, arguments):
    if event in CHANGES or event == "subprocess.Popen":
        wait_for_leave((event, *arguments[:2]))
    elif event == "open" and arguments[2] & os.O_CREAT and isinstance(arguments[0], str):
        wait_for_leave(("create", arguments[0]))


def call(function, *arguments, real=syscalls._call, **options):
    if function != "prctl":
        wait_for_leave((function, *arguments))
    return real(function, *arguments, **options)


syscalls._call = call
sys.dont_write_bytecode = True
sys.addaudithook(on_event)
if sys.argv[1] in ("prolog", "epilog"):
    hook(sys.argv[1], load(sys.argv[2]).settings.to_json())
else:
    command()
