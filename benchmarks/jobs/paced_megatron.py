"""The tests' small Megatron job, whose layers sleep for as long as their FLOPs would take.

A CPU's own times do not follow FLOPs at this size. FAULT, as `input=SECONDS` or `gc=SECONDS`,
delays rank 0 for that long in each microbatch.
"""

import gc
import os
import time

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerLayer
from megatron.training import get_args

from tests.megatron import pretrain_tiny

LAYER_SECONDS = 0.03  # Forward and backward.
FAULT, _, _seconds = os.environ.get("FAULT", "").partition("=")
FAULT_SECONDS = float(_seconds or 0) * (os.environ["RANK"] == "0")


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, seconds):
        context.seconds = seconds
        time.sleep(seconds / 3)
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds * 2 / 3)
        return gradient, None


class SlowToFree:
    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(FAULT_SECONDS)


def pace():
    layer, model, read = (
        TransformerLayer.forward,
        GPTModel.forward,
        pretrain_tiny.Tokens.__getitem__,
    )

    def paced_layer(*args, **kwargs):
        hidden, context = layer(*args, **kwargs)
        return Sleep.apply(hidden, LAYER_SECONDS), context

    def paced_model(self, *args, **kwargs):
        if FAULT == "gc" and FAULT_SECONDS:
            SlowToFree()
            gc.collect(0)
        output, options = model(self, *args, **kwargs), get_args()
        width = options.hidden_size
        layers = options.vocab_size / (12 * width + options.seq_length)  # By their FLOPs.
        return Sleep.apply(output, layers * LAYER_SECONDS) if self.post_process else output

    def slow_read(self, index):
        time.sleep(FAULT_SECONDS / get_args().micro_batch_size * (FAULT == "input"))
        return read(self, index)

    TransformerLayer.forward, GPTModel.forward = paced_layer, paced_model
    pretrain_tiny.Tokens.__getitem__ = slow_read


if __name__ == "__main__":
    pace()
    pretrain_tiny.main()
