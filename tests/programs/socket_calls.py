"""Makes each socket call in each way that a tracer could get wrong: socket_calls.py FOLDER."""

import ctypes
import os
import socket
import struct
import sys
from contextlib import suppress
from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM
from typing import Any

libc = ctypes.CDLL(None)
kept = []
os.chdir(sys.argv[1])


def address_of(data: bytes) -> int:
    kept.append(ctypes.create_string_buffer(data))
    return ctypes.addressof(kept[-1])


def batch(name: bytes, *messages: list[bytes]) -> ctypes.c_void_p:
    """An array of mmsghdr, whose first is also a msghdr."""
    headers = b""
    for parts in messages:
        vector = b"".join(struct.pack("PN", address_of(part), len(part)) for part in parts)
        named = (address_of(name) if name else 0, len(name))
        headers += struct.pack("PIPN32x", *named, address_of(vector), len(parts))
    return ctypes.c_void_p(address_of(headers))


def datagrams(family: int, here: Any, there: Any) -> None:
    with socket.socket(family, SOCK_DGRAM) as near, socket.socket(family, SOCK_DGRAM) as far:
        near.bind(here)
        far.bind(there)
        near.sendto(b"plain", there)
        far.recvfrom(99)
        near.sendmsg([b"in", b"", b"three", b"parts"], [], 0, there)
        far.recvmsg_into([bytearray(3), bytearray(4), bytearray(99)])
        near.connect(there)
        near.send(b"connected")
        far.recvfrom(4, socket.MSG_PEEK)
        far.recv(4, socket.MSG_TRUNC)


def batches() -> None:
    with socket.socket(type=SOCK_DGRAM) as near, socket.socket(type=SOCK_DGRAM) as far:
        far.bind(("127.0.0.1", 7005))
        name = struct.pack("H", AF_INET) + struct.pack("!H4B8x", 7005, 127, 0, 0, 1)
        libc.sendmmsg(near.fileno(), batch(name, [b"one", b"two"], [b"three"]), 2, 0)
        libc.recvmmsg(far.fileno(), batch(bytes(16), [bytes(4), bytes(9)], [bytes(9)]), 2, 0, None)


def stream(family: int, address: Any) -> None:
    with socket.socket(family) as server, socket.socket(family) as client:
        client.connect_ex(address)
        server.bind(address)
        server.listen()
        with socket.socket(family) as second, suppress(OSError):
            second.bind(address)
        client.connect(address)
        with server.accept()[0] as accepted:
            near, far = client.fileno(), accepted.fileno()
            os.writev(near, [b"%d" % number for number in range(100)])
            os.readv(far, [bytearray(7) for _ in range(40)])
            source, sink = os.pipe()
            os.write(near, b"spliced")
            os.splice(far, sink, 7)
            os.splice(source, far, 7)
            os.read(near, 99)
            with open(__file__) as file:
                os.sendfile(near, file.fileno(), 0, 5)
            accepted.recv(5)
            client.shutdown(socket.SHUT_WR)


def misuse(descriptor: int) -> None:
    room = ctypes.create_string_buffer(b"", 99)
    size = ctypes.byref(ctypes.c_int(16))
    for call in libc.getsockname, libc.getpeername, libc.accept:
        call(descriptor, room, size)
    for call in libc.bind, libc.connect:
        call(descriptor, room, 16)
    for call in libc.listen, libc.shutdown:
        call(descriptor, 1)
    for call in libc.send, libc.recv:
        call(descriptor, room, 1, 0)
    for call in libc.sendmsg, libc.recvmsg:
        call(descriptor, batch(b"", [b"x"]), 0)
    for call in libc.sendmmsg, libc.recvmmsg:
        call(descriptor, batch(b"", [b"x"]), 1, 0, None)
    libc.getsockopt(descriptor, socket.SOL_SOCKET, socket.SO_ERROR, room, size)
    libc.setsockopt(descriptor, socket.SOL_SOCKET, socket.SO_KEEPALIVE, room, 4)
    for call in libc.read, libc.write:
        call(descriptor, room, 1)


datagrams(AF_INET, ("127.0.0.1", 7001), ("127.0.0.2", 7002))
datagrams(AF_INET6, ("::1", 7003), ("::1", 7004))
datagrams(AF_UNIX, "near", "\0far")
batches()
stream(AF_INET, ("127.0.0.1", 7006))
stream(AF_UNIX, "s" * 107)
for end in socket.socketpair():
    end.close()
misuse(os.open("/dev/null", os.O_RDWR))
misuse(-1)
closed = socket.socket().detach()
os.close(closed)
misuse(closed)
libc.close(closed)
for never_open in range(900, 910):
    libc.close(never_open)
