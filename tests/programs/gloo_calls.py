"""One of two ranks, which makes each kind of Gloo call once: gloo_calls.py INIT_METHOD."""

import os
import sys

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
second = dist.new_group()


def ones(count, dtype=torch.float32):
    return torch.ones(count, dtype=dtype)


def on_root(count):
    return [ones(count), ones(count)] if rank == 1 else None


dist.all_reduce(ones(1, torch.int64))
dist.broadcast(ones(2, torch.bfloat16), 1)
dist.reduce(ones(3, torch.float64), 1)
dist.all_gather([ones(4), ones(4)], ones(4))
dist.all_gather_into_tensor(ones(10), ones(5))
dist.gather(ones(6), on_root(6), 1)
dist.scatter(ones(7), on_root(7), 1)
dist.reduce_scatter_tensor(ones(8), ones(16))
dist.all_to_all_single(ones(2 + 2 * rank), ones(3), [1 + rank] * 2, [1, 2])
dist.all_reduce_coalesced([ones(1), ones(2)])
dist.all_reduce(torch.eye(4)[rank * 2 :].sum(0).to_sparse())
dist.monitored_barrier()
dist.barrier()

dist.all_reduce(ones(9, torch.uint8), group=second)
if rank == 0:
    dist.send(ones(1), 1)
    dist.send(ones(1), 1)
else:
    dist.recv(ones(1), 0)
    dist.recv(ones(1))
dist.destroy_process_group()
