"""A Ray Train job of two workers, which train for ten steps of 1,000 tokens."""

import os
import sys
import time

import ray
import ray.train
import ray.train.torch
import torch.distributed

import mfu_agent


def train(config):
    mfu_agent.init(flops_per_token=2e10, peak_tflops=1000)  # Steps of 0.05 s have an MFU of 0.4.
    for _ in range(10):
        time.sleep(0.05)
        torch.distributed.barrier()
        mfu_agent.report_step(1000, 0.05)
    if config["ending"] == "crash" and torch.distributed.get_rank() == 1:
        raise MemoryError
    if config["ending"] != "finish":
        time.sleep(600)


if __name__ == "__main__":
    ray.init(
        address="local",
        num_cpus=3,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=100 * 2**20,
    )
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"ending": sys.argv[1]},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(name="llama", storage_path=os.path.abspath("results")),
    ).fit()
