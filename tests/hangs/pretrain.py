"""The small Megatron script, which hangs as the variable HANGS says."""

import itertools

from tests.hangs.jobs import begin_step
from tests.megatron import pretrain_tiny

_forward_step = pretrain_tiny.forward_step
_steps = itertools.count(1)  # A step has one microbatch.


def forward_step(batches, model):
    begin_step(next(_steps))
    return _forward_step(batches, model)


pretrain_tiny.forward_step = forward_step
pretrain_tiny.main()
