"""Runs a command under a seccomp filter that denies bpf(), as a container's default one does.

With --uprobes-only before the command, it denies just the two calls that attach a uprobe.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL_WITH, ALLOW = 0x00050000, 0x7FFF0000
PR_SET_SECCOMP, FILTER = 22, 2
NUMBER, FIRST_ARGUMENT, LINK_CREATE = 0, 16, 28

bpf, perf_event_open = {"x86_64": (321, 298), "aarch64": (280, 241)}[platform.machine()]
tests = [(JUMP_IF_EQUAL, 0, 1, bpf)]
if sys.argv[1] == "--uprobes-only":
    del sys.argv[1]
    tests = [
        (JUMP_IF_EQUAL, 3, 0, perf_event_open),
        (JUMP_IF_EQUAL, 0, 3, bpf),
        (LOAD, 0, 0, FIRST_ARGUMENT),
        (JUMP_IF_EQUAL, 0, 1, LINK_CREATE),
    ]
steps = [
    (LOAD, 0, 0, NUMBER),
    *tests,
    (RETURN, 0, 0, FAIL_WITH | errno.EPERM),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, ctypes.c_ulong(FILTER), program) == 0
os.execv(sys.argv[1], sys.argv[1:])
