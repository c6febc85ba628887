"""Gloo all-reduces of 1 MiB, timed: all_reduce_loop.py SECONDS. tests/bench steers rank 0."""

import statistics
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
leads = dist.get_rank() == 0
tensor = torch.zeros(1 << 18)
for _ in range(20):
    dist.all_reduce(tensor)
if leads:
    print("ready", flush=True)
    sys.stdin.readline()

started, times = time.perf_counter_ns(), []
# The first element tells the other rank when to stop.
while not tensor[0]:
    before = time.perf_counter_ns()
    tensor[0] = leads and before - started > int(sys.argv[1]) * 1e9
    dist.all_reduce(tensor)
    times.append(time.perf_counter_ns() - before)
if leads:
    print("took", statistics.median(times), sum(times), flush=True)
    sys.stdin.readline()
dist.barrier()
dist.destroy_process_group()
