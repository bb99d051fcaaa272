"""The small Megatron script, whose forward pass hangs as the variable HANG says."""

import os

from megatron.training import get_args

from tests.hangs import faults
from tests.megatron import pretrain_tiny

_forward_step = pretrain_tiny.forward_step


def forward_step(batches, model):
    if os.environ["HANG"] and get_args().curr_iteration == 6:
        faults.hang(os.environ["HANG"])
    return _forward_step(batches, model)


pretrain_tiny.forward_step = forward_step
pretrain_tiny.main()
