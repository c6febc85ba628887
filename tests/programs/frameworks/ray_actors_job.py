"""One actor on each node, joined into a Gloo group by address, as vLLM joins its workers.

The rank that LATE names never joins.
"""

import os
import time

import ray

HEAD = os.environ["RAY_ADDRESS"].split(":")[0]


@ray.remote(num_cpus=1)
class Worker:
    def run(self, rank, is_late):
        import torch

        if is_late:
            time.sleep(3600)
        torch.distributed.init_process_group("gloo", f"tcp://{HEAD}:41000", rank=rank, world_size=2)
        torch.distributed.all_reduce(torch.ones(4))


ray.init(_node_ip_address=HEAD)
workers = [Worker.options(resources={f"node:{HEAD[:-1]}{n}": 0.1}).remote() for n in (1, 2)]
late = int(os.environ.get("LATE", "-1"))
ray.get([worker.run.remote(rank, rank == late) for rank, worker in enumerate(workers)])
for worker in workers:
    ray.kill(worker)
