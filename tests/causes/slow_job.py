"""`slow_job.py HOW` trains until it has a line of input. Its work is that of a mock GPU."""

import os
import select
import sys
import time

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.support.lagging_gpu import LaggingGpu

HOW, gpu = sys.argv[1], LaggingGpu()


def get_batch():
    time.sleep(0.1)  # The slow line.
    return torch.ones(4, 8)


def slow_link(state, bucket):
    time.sleep(0.1)
    return allreduce_hook(state, bucket)


def is_told():
    told = torch.tensor(float(bool(select.select([0], [], [], 0)[0])))
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(told)
    return told > 0


model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model[1].register_forward_hook(lambda *_: time.sleep(0.1))
    model = torch.nn.parallel.DistributedDataParallel(model)
    model.register_comm_hook(None, slow_link)
else:
    gpu.patch(pytest.MonkeyPatch(), torch.cuda)
    model[1].register_forward_hook(lambda *_: gpu.launch(0.2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.ones(4, 8)
while not is_told():
    if HOW in ("exposed", "averaged"):
        batch = get_batch()
    model(batch).sum().backward()
    optimizer.step()
    if HOW == "hidden":
        batch = get_batch()
    if HOW == "averaged":
        gpu.launch(0.2)
    gpu.item()
