"""Two workers of Ray Train's, one on each node, that all-reduce once on Gloo."""

import os

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def train():
    tensor = torch.ones(4)
    torch.distributed.all_reduce(tensor)
    assert tensor[0] == 2


ray.init(_node_ip_address=os.environ["RAY_ADDRESS"].split(":")[0])
TorchTrainer(
    train,
    scaling_config=ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
    run_config=RunConfig(storage_path=os.environ["TMPDIR"]),
).fit()
