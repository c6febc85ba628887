"""Connects to 127.0.0.1:7000 and sends eight bytes, through io_uring alone."""

import ctypes
import mmap
import socket
import struct

SETUP, ENTER, GET_EVENTS, ENTRIES_AT = 425, 426, 1, 0x10000000
CONNECT, SEND = 16, 26

libc = ctypes.CDLL(None)
parameters = (ctypes.c_uint32 * 30)()
ring = libc.syscall(SETUP, 1, parameters)
assert ring >= 0, "this kernel has io_uring turned off"
tail_at, results_at = parameters[11], parameters[25]
queues, entries = mmap.mmap(ring, 4096), mmap.mmap(ring, 64, offset=ENTRIES_AT)
client = socket.socket()


def perform(index, operation, data, offset, length):
    buffer = ctypes.create_string_buffer(data)
    entry = (operation, client.fileno(), offset, ctypes.addressof(buffer), length)
    struct.pack_into("BxxxiQQI", entries, 0, *entry)
    struct.pack_into("I", queues, tail_at, index + 1)
    libc.syscall(ENTER, ring, 1, index + 1, GET_EVENTS, None, None)
    return struct.unpack_from("i", queues, results_at + index * 16 + 8)[0]


address = struct.pack("H", socket.AF_INET) + struct.pack(">H4B8x", 7000, 127, 0, 0, 1)
assert perform(0, CONNECT, address, len(address), 0) == 0
assert perform(1, SEND, b"eight by", 0, 8) == 8
