"""A name server: resolver.py ADDRESS FILE. FILE holds its one answer, `no` or `silence`."""

import socket
import sys
from pathlib import Path

server = socket.socket(type=socket.SOCK_DGRAM)
server.bind((sys.argv[1], 53))
print("ready", flush=True)
while True:
    query, client = server.recvfrom(512)
    answer = Path(sys.argv[2]).read_text()
    question = query[12 : query.index(0, 12) + 5]
    if answer in ("silence", ""):
        continue
    record = b""
    if answer != "no" and question[-3] == 1:
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(answer)
    header = [0x81, 0x83 if answer == "no" else 0x80, 0, 1, 0, bool(record), 0, 0, 0, 0]
    server.sendto(query[:2] + bytes(header) + question + record, client)
