"""A file server as Kerberos makes it: an open file is read with its opener's ticket, which can expire.

Run as a program, with the descriptor of a FUSE mount, the one file to serve, and a directory in which a file
named by a uid ends that user's ticket.
"""

import errno
import os
import stat
import struct
import sys

LOOKUP, FORGET, GETATTR, OPEN, READ, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42
TOP, FILE = 1, 2
DIRECT_IO = 1
REQUEST = struct.Struct("IIQQIIII")


def attributes(node, size):
    mode = stat.S_IFDIR | 0o755 if node == TOP else stat.S_IFREG | 0o644
    return struct.pack("6Q10I", node, size, 0, 1, 1, 1, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)


def answer(operation, node, uid, body, content, expired):
    """An error number, or the reply."""
    if operation == INIT:
        return struct.pack("4I2HI", 7, 22, 0, 0, 0, 0, 4096)
    if operation == LOOKUP:
        return struct.pack("4Q2I", FILE, 0, 0, 0, 0, 0) + attributes(FILE, len(content))
    if operation == GETATTR:
        return struct.pack("Q2I", 0, 0, 0) + attributes(node, len(content))
    if operation == OPEN:
        return struct.pack("Q2I", uid, DIRECT_IO, 0)
    if operation == READ:
        opener, offset, size = struct.unpack_from("2QI", body)
        return errno.EKEYEXPIRED if os.path.exists(f"{expired}/{opener}") else content[offset : offset + size]
    return errno.ENOSYS


def serve(device, path, expired):
    with open(path, "rb") as file:
        content = file.read()
    while True:
        request = os.read(device, 1 << 20)
        _, operation, unique, node, uid, *_ = REQUEST.unpack_from(request)
        if operation not in (FORGET, BATCH_FORGET, INTERRUPT):
            reply = answer(operation, node, uid, request[REQUEST.size :], content, expired)
            error, reply = (reply, b"") if isinstance(reply, int) else (0, reply)
            os.write(device, struct.pack("IiQ", 16 + len(reply), -error, unique) + reply)


if __name__ == "__main__":
    serve(int(sys.argv[1]), *sys.argv[2:])
