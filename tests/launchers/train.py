"""Trains for ten steps of 1,000 tokens, and then ends as its argument says."""

import os
import sys
import time

import mfu_agent

ending = sys.argv[1] if sys.argv[1:] else "finish"
rank = int(os.environ.get("RANK", os.environ["SLURM_PROCID"]))
uses_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
if uses_torchrun:
    import torch.distributed

    torch.distributed.init_process_group("gloo")

mfu_agent.init(flops_per_token=2e10, peak_tflops=1000)  # Steps of 0.05 s then have an MFU of 0.4.
for _ in range(10):
    time.sleep(0.05)
    if uses_torchrun:
        torch.distributed.barrier()
    mfu_agent.report_step(1000, 0.05)

if ending == "crash" and rank == 1:
    raise MemoryError
if ending != "finish" and "SLURM_RESTART_COUNT" not in os.environ:
    with mfu_agent.phase("eval"):  # An unnamed wait this long would rightly be a stall.
        time.sleep(600)
if uses_torchrun:
    torch.distributed.destroy_process_group()
