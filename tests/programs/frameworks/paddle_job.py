"""One all-reduce of PaddlePaddle's, on Gloo."""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
tensor = paddle.ones([4])
dist.all_reduce(tensor)
assert tensor[0] == dist.get_world_size()
dist.barrier()
