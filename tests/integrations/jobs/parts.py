"""What the scripts of this folder share. None of them knows of mfu_agent, unless asked to."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

OPTIONS = {*sys.argv[1:], *os.environ.get("JOB_OPTIONS", "").split()}
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS, ROWS, LENGTH, VOCABULARY = 5, 4, 16, 64


def branch():
    """Goes on once for each of JOB_WAYS, in a fork, so that all share the script's imports.

    Each fork is a run of its own, with the way's name, in a folder of that name.
    """
    if "JOB_WAYS" not in os.environ:
        return
    for way in os.environ["JOB_WAYS"].split():
        if not os.fork():
            OPTIONS.add(way)
            os.environ["MFU_AGENT_RUN"] = way
            os.makedirs(way, exist_ok=True)
            return os.chdir(way)
        if os.wait()[1]:
            os._exit(1)
    os._exit(0)


def make_cnn():
    convolutions = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, stride=2)
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(0.1), nn.Linear(72, 10))


def images(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(ROWS, 3, 8, 8, generator=generator), torch.arange(ROWS)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.up, self.down = nn.Linear(32, 80), nn.Linear(80, 32)

    def forward(self, x):
        parts = (layer(x) for layer in (self.query, self.key, self.value))
        heads = (part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in parts)
        mixed = scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens))).flatten(0, 1)


def text(seed):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=generator)
    return tokens, tokens.roll(-1, 1).flatten()


def loss_of(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def count_flops(find_loss):
    """PyTorch's own count of one forward and backward pass, with every attention score."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        find_loss().backward()
    return counter.get_total_flops()


def leave_result(losses, count=None, rank=RANK, **more):
    """`count` is called only in the run that mfu_agent does not watch."""
    flops = count() if count and "alone" in OPTIONS else None
    result = {"losses": [float(loss).hex() for loss in losses], "flops": flops, **more}
    Path(f"{'alone' if 'alone' in OPTIONS else 'watched'}{rank}.json").write_text(
        json.dumps(result)
    )
