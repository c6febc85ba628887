"""Mounts a folder that swallows what is written, and hangs while this process is stopped.

It speaks just enough of the kernel's FUSE protocol: remote_folder.py FOLDER.
"""

import ctypes
import errno
import os
import struct
import sys

LOOKUP, FORGET, GETATTR, UNLINK, WRITE, INIT, CREATE, BATCH_FORGET = 1, 2, 3, 10, 16, 26, 35, 42
ROOT = 1


def attributes(node):
    mode = 0o40777 if node == ROOT else 0o100666
    return struct.pack("6Q10I", node, 0, 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)


def answer(operation, number, node, body):
    if operation == INIT:
        return 0, struct.pack("4I2HI", 7, 22, 0, 0, 0, 0, 4096)
    if operation == GETATTR:
        return 0, bytes(16) + attributes(node)
    if operation == CREATE:
        return 0, struct.pack("4Q2I", number, 0, 0, 0, 0, 0) + attributes(number) + bytes(16)
    if operation == WRITE:
        return 0, body[16:20] + bytes(4)
    return {LOOKUP: errno.ENOENT, UNLINK: 0}.get(operation, errno.ENOSYS), b""


device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
assert ctypes.CDLL(None).mount(b"remote", sys.argv[1].encode(), b"fuse", 0, options) == 0
print("ready", flush=True)
while True:
    request = os.read(device, 1 << 20)
    _, operation, number, node = struct.unpack_from("IIQQ", request)
    if operation not in (FORGET, BATCH_FORGET):
        error, body = answer(operation, number, node, request[40:])
        os.write(device, struct.pack("IiQ", 16 + len(body), -error, number) + body)
