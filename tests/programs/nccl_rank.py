"""One rank of an NCCL start-up: nccl_rank.py RANK WORLD_SIZE FOLDER.

The ranks share the unique id through a file in FOLDER, unless NCCL_COMM_ID is set.
With ROOTS set, that many of the first ranks are roots.
With STAY set, it does not exit afterwards. With BULK set to the address of rank 0, rank 1 sends it
what looks like tensors until the file `go` exists: without a GPU, NCCL itself has none to send.
"""

import ctypes
import os
import socket
import struct
import sys
import time
from pathlib import Path


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def bulk(address):
    if rank == 0:
        server = socket.create_server(address)
        (folder / "listening").touch()
        connection = server.accept()[0]
        while connection.recv(1 << 20):
            pass
        return
    wait_for(folder / "listening")
    with socket.create_connection(address) as connection:
        connection.send(struct.pack("<QI", 0x564AB9F2FC4B9D6C, 3))
        while not (folder.parent / "go").exists():
            connection.sendall(bytes(1 << 20))
            time.sleep(0.05)


rank, world_size, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
nccl = ctypes.CDLL(os.environ["NCCL_DOUBLE"])
unique_id = UniqueId()
started = time.perf_counter_ns()
roots = int(os.environ.get("ROOTS", "0"))
if rank == 0 or roots or "NCCL_COMM_ID" in os.environ:
    if nccl.ncclGetUniqueId(ctypes.byref(unique_id)):
        sys.exit("ncclGetUniqueId failed")
    (folder / f"id{rank}.new").write_bytes(unique_id)
    (folder / f"id{rank}.new").rename(folder / f"id{rank}")
else:
    wait_for(folder / "id0")
    unique_id = UniqueId.from_buffer_copy((folder / "id0").read_bytes())

communicator = ctypes.c_void_p()
if roots:
    for root in range(roots):
        wait_for(folder / f"id{root}")
    ids = b"".join((folder / f"id{root}").read_bytes() for root in range(roots))
    scalable = ctypes.CDLL(os.environ["NCCL_DOUBLE_REAL"]).ncclCommInitRankScalable
    status = scalable(ctypes.byref(communicator), world_size, rank, roots, ids, None)
else:
    status = nccl.ncclCommInitRank(ctypes.byref(communicator), world_size, unique_id, rank)
if status:
    print(f"ncclCommInitRank returned {status}", file=sys.stderr)
    os._exit(1)

(folder / f"done{rank}").write_text(str(time.perf_counter_ns() - started))
for other in range(world_size):
    wait_for(folder / f"done{other}")
if "BULK" in os.environ:
    bulk((os.environ["BULK"], 7000))
if "STAY" in os.environ:
    print("hanging", flush=True)
    time.sleep(3600)
os._exit(0)
