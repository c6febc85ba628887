"""One reduction through Hugging Face Accelerate, on CPUs."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
assert accelerator.reduce(torch.ones(4))[0] == accelerator.num_processes > 1
accelerator.wait_for_everyone()
accelerator.end_training()
