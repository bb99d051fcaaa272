"""Real gloo jobs that hang. `python -m tests.hangs.jobs KIND:RANKS:CULPRIT:PORT...` runs them all.

The ranks are forks of one process, so that torch is imported once. A job's name is its argument.
With --megatron first, they train the small model in real Megatron, with two pipeline stages.
"""

import os
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from tests.hangs import faults

LAST_STEP = 8


def train(kind, is_culprit):
    import mfu_agent

    dist.init_process_group("gloo")
    for step in range(1, LAST_STEP + 2):
        time.sleep(0.05)
        is_due = is_culprit and step > LAST_STEP
        if is_due and kind != "skipped":
            faults.hang(kind)
        if not is_due:
            dist.all_reduce(torch.zeros(1))
        mfu_agent.report_step(1000, 0.05)
    faults.hang(kind)


def train_megatron(kind, is_culprit):
    from tests.megatron.harness import launch
    from tests.megatron.training import ARGUMENTS

    os.environ["HANG"] = kind if is_culprit else ""
    script = str(Path(__file__).with_name("pretrain.py"))
    flags = f"{ARGUMENTS} --train-iters 100 --global-batch-size 2 --num-layers 2".split()
    flags += ["--pipeline-model-parallel-size", "2"]
    launch.run(["-m", "mfu_agent", "run", script, *flags])


def main(arguments):
    function = train
    if arguments[0] == "--megatron":
        from tests.megatron.harness import launch

        launch.prepare()
        import megatron.training.training  # noqa: F401

        function, arguments = train_megatron, arguments[1:]
    for name in arguments:
        kind, ranks, culprit, port = name.split(":")
        for rank in map(str, range(int(ranks))):
            if os.fork() == 0:
                os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, MFU_AGENT_RUN=name)
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, LOCAL_WORLD_SIZE=ranks)
                try:
                    function(kind, rank == culprit)
                except BaseException:
                    traceback.print_exc()
                os._exit(1)
    sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1:])
