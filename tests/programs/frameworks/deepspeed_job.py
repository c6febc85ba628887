"""One all-reduce through DeepSpeed."""

import os

import deepspeed
import torch

# Its extension takes a minute to build, so only a test that gives it a folder has one.
if "TORCH_EXTENSIONS_DIR" not in os.environ:
    deepspeed.ops.__compatible_ops__.clear()

deepspeed.init_distributed("gloo")
tensor = torch.ones(4)
torch.distributed.all_reduce(tensor)
assert tensor[0] == torch.distributed.get_world_size()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
