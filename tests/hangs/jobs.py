"""Real gloo jobs that hang. `python -m tests.hangs.jobs` runs each one that a line of input gives.

The ranks are forks of one process, so that torch is imported once. With --megatron, they train the
small model in real Megatron, with two pipeline stages.
"""

import json
import os
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from tests.hangs import faults

STEP_SECONDS = 0.3


def begin_step(step):
    time.sleep(STEP_SECONDS)
    for kind, culprit, due, moment in json.loads(os.environ["HANGS"]):
        if (culprit, due) == (dist.get_rank(), step):
            faults.arm(kind, moment, f"{os.environ['MFU_AGENT_RUN']}-{step}")


def train():
    import mfu_agent

    dist.init_process_group("gloo")
    for step in range(1, 1000):
        begin_step(step)
        dist.all_reduce(torch.zeros(100))
        dist.all_gather(list(torch.zeros(dist.get_world_size(), 1)), torch.zeros(1))
        mfu_agent.report_step(1000, STEP_SECONDS)


def train_megatron():
    from tests.megatron.harness import launch
    from tests.megatron.training import ARGUMENTS

    script, batch = str(Path(__file__).with_name("pretrain.py")), os.environ["WORLD_SIZE"]
    flags = f"{ARGUMENTS} --train-iters 1000 --global-batch-size {batch} --num-layers 2".split()
    flags += ["--pipeline-model-parallel-size", "2"]
    launch.run(["-m", "mfu_agent", "run", script, *flags])


def main():
    function = train
    torch.optim.SGD([torch.zeros(1)])  # It imports as much of torch as a real job does.
    if "--megatron" in sys.argv:
        from tests.megatron.harness import launch

        launch.prepare()
        import megatron.training.training  # noqa: F401

        function = train_megatron
    for name, ranks, port, hangs in map(json.loads, sys.stdin):
        for rank in map(str, range(ranks)):
            if os.fork() == 0:
                os.environ.update(RANK=rank, LOCAL_RANK=rank, MFU_AGENT_RUN=name)
                os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
                os.environ["HANGS"] = json.dumps(hangs)
                try:
                    function()
                except BaseException:
                    traceback.print_exc()
                os._exit(1)


if __name__ == "__main__":
    main()
