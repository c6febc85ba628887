"""Sends a store request on sockets that are reused, copied, inherited and passed on.

Each key is /WAY/PORT, with the port of the socket that it really left by.
"""

import os
import socket
import struct

listener = socket.create_server(("127.0.0.1", 7000))


def connection():
    return socket.create_connection(("127.0.0.1", 7000)), listener.accept()[0]


def request(way, descriptor, port):
    key = f"/{way}/{port}".encode()
    os.write(descriptor, b"\x00\xce\xf7\x85\x3c\x01" + struct.pack("Q", len(key)) + key + bytes(8))


def exhaust(client, server):
    """Sends so much that the kernel side has lost interest in both sockets."""
    for _ in range(4):
        for sender, receiver in (client, server), (server, client):
            sender.sendall(b"x" * 300)
            receiver.recv(300, socket.MSG_WAITALL)


def reused(client, port):
    request("reused", client.fileno(), port)


def copied(client, port):
    busy, far_end = connection()
    exhaust(busy, far_end)
    request("copied", os.dup2(client.fileno(), busy.fileno()), port)


def inherited(client, port):
    if not os.fork():
        request("inherited", client.fileno(), port)
        os._exit(0)
    os.wait()


def passed(client, port):
    socket.send_fds(to_elder, [str(port).encode()], [client.fileno()])
    to_elder.recv(1)


to_elder, in_elder = socket.socketpair()
if not os.fork():
    to_elder.close()
    while (message := socket.recv_fds(in_elder, 8, 1))[0]:
        request("passed", message[1][0], int(message[0]))
        os.close(message[1][0])
        in_elder.send(b".")
    os._exit(0)

for way in [reused, copied, inherited, passed] * 25:
    # The kernel gives the next sockets the descriptors and the memory of these.
    exhaust(*connection())
    client, server = connection()
    way(client, client.getsockname()[1])
    server.recv(99)
    client.close()
    server.close()
