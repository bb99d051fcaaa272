"""`hindered_job.py PLAN` trains a small network with one cause of slowness. Nothing in it sleeps.

Afterwards, unreported, it takes turns with and without the cause, and prints the gain.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import mfu_agent

PLAN, RANK = json.loads(sys.argv[1]), int(os.environ.get("RANK", 0))
ROWS, WIDTH, TURNS, STEPS_IN_A_TURN = PLAN["rows"], 256, 10, 6
cause = PLAN["cause"]


def prepare_batch():
    for _ in range(PLAN["size"]):
        torch.rand(20_000).sort()  # The slow line.


def exchange(state, bucket):
    for _ in range(PLAN["size"] * (cause == "slow_exchange")):
        dist.all_reduce(bucket.buffer().clone())
    return allreduce_hook(state, bucket)


class Network(nn.Sequential):
    def forward(self, inputs):
        if cause == "late_rank" and RANK in PLAN["ranks"]:
            prepare_batch()
        return super().forward(inputs)


def step(number):
    if cause == "host_code" and RANK in PLAN["ranks"] and number % PLAN["every"] == 0:
        prepare_batch()
    is_spoilt = cause == "skipped_updates" and number % PLAN["every"] == 0
    with torch.autograd.set_detect_anomaly(cause == "debug_mode"):
        loss = model(torch.rand(ROWS, WIDTH)).square().mean() * (torch.nan if is_spoilt else 1)
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update(1024.0 if scaler.is_enabled() else None)
    optimizer.zero_grad()


def take_turn(kind):
    global cause
    cause, began_at = kind, time.perf_counter()
    for number in range(STEPS_IN_A_TURN):
        step(number)
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter() - began_at


torch.manual_seed(PLAN["seed"])
model = Network(*(layer for _ in range(6) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    model.register_comm_hook(None, exchange)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scaler = torch.amp.GradScaler("cpu", enabled=PLAN["has_scaler"])
for number in range(PLAN["steps"]):
    step(number)
mfu_agent.shutdown()
if PLAN["cause"]:
    turns = [(take_turn(PLAN["cause"]), take_turn("")) for _ in range(TURNS)]
    slow, fast = map(sum, zip(*turns, strict=True))
    print(f"gain {1 - fast / slow}")
