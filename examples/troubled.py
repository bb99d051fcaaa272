"""A small job on CPUs that is slow, gets stuck or dies, to try the guides in docs/ on.

It does not import mfu_agent. A CPU has no datasheet, so give it a peak:

    MFU_AGENT_PEAK_TFLOPS=0.1 mfu-agent run torchrun --nproc-per-node 2 troubled.py slow
"""

import argparse
import queue
import time

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("trouble", choices=["none", "slow", "stuck", "dead"])
parser.add_argument("--steps", type=int, default=150)
arguments = parser.parse_args()
dist.init_process_group("gloo")


def read_batch(rows):
    if arguments.trouble == "slow":
        time.sleep(0.05)  # As a slow disk would.
    return torch.randint(256, (len(rows), 128))


def log_sample(step):
    trouble = arguments.trouble if (dist.get_rank(), step) == (1, 30) else "none"
    if trouble == "stuck":
        queue.Queue().get()  # Nothing will ever come.
    if trouble == "dead":
        with open("/dev/full", "w") as file:
            file.write("sample")


layers = nn.Embedding(256, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(range(8 * arguments.steps), 8, collate_fn=read_batch)
for step, tokens in enumerate(loader):
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log_sample(step)
dist.destroy_process_group()
