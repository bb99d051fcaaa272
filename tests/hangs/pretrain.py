"""The small Megatron script, whose forward pass hangs as the variable HANG says."""

import itertools
import os

from tests.hangs import faults
from tests.hangs.jobs import LAST_STEP
from tests.megatron import pretrain_tiny

_forward_step = pretrain_tiny.forward_step
_steps = itertools.count(1)  # A step has one microbatch.


def forward_step(batches, model):
    if os.environ["HANG"] and next(_steps) > LAST_STEP:
        faults.hang(os.environ["HANG"])
    return _forward_step(batches, model)


pretrain_tiny.forward_step = forward_step
pretrain_tiny.main()
