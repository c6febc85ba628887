"""Writes this kernel's BTF with members changed: edit_btf.py FILE STRUCT.MEMBER=CHANGE...

A change is a new name, or the width of a bit-field that begins where the member does.
"""

import struct
import sys
from pathlib import Path

STRUCT = 4
HAS_BIT_FIELDS = 1 << 31
# By kind, the bytes that follow a type: once, and for each of its items.
FIXED = {1: 4, 3: 12, 14: 4, 17: 4}
EACH = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}

btf = bytearray(Path("/sys/kernel/btf/vmlinux").read_bytes())
header, types, types_length, strings, strings_length = struct.unpack_from("5I", btf, 4)
del btf[header + strings + strings_length :]
changes = dict(change.split("=") for change in sys.argv[2:])
owners = {member.split(".")[0] for member in changes}


def text(offset: int) -> str:
    start = header + strings + offset
    return btf[start : btf.index(0, start)].decode()


at = header + types
while at < header + types + types_length:
    owner, info = struct.unpack_from("2I", btf, at)
    kind, items = info >> 24 & 0x1F, info & 0xFFFF
    end = at + 12 + FIXED.get(kind, 0) + EACH.get(kind, 0) * items
    if kind == STRUCT and text(owner) in owners:
        for member in range(at + 12, end, 12):
            name, _, offset = struct.unpack_from("3I", btf, member)
            change = changes.pop(f"{text(owner)}.{text(name)}", "")
            if change.isdigit():
                struct.pack_into("I", btf, at + 4, info | HAS_BIT_FIELDS)
                struct.pack_into("I", btf, member + 8, int(change) << 24 | offset)
            elif change:
                struct.pack_into("I", btf, member, len(btf) - header - strings)
                btf += change.encode() + b"\0"
    at = end
assert not changes, changes
struct.pack_into("I", btf, 20, len(btf) - header - strings)
Path(sys.argv[1]).write_bytes(btf)
