"""Small models, a training loop, and torch's own count of the same loop."""

import copy
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mfu_agent

HIDDEN, LAYERS, MLP, VOCABULARY = 32, 2, 80, 96


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(8, 6, 2, stride=2),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 10),
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.up, self.down = nn.Linear(HIDDEN, MLP), nn.Linear(MLP, HIDDEN)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


class Decoder(nn.Module):
    """It has no config."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.reentrant = reentrant

    def forward(self, ids, attention_mask=None):
        x = self.embed(ids)
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def causal_flops(lengths, layer_weights, head_tokens=None):
    """By hand: forward and backward FLOPs of causal documents."""
    pairs, tokens = sum(n * (n + 1) // 2 for n in lengths), sum(lengths)
    head = 6 * HIDDEN * VOCABULARY * (tokens if head_tokens is None else head_tokens)
    return LAYERS * (6 * tokens * layer_weights + 12 * HIDDEN * pairs) + head


def decoder_flops(lengths):
    return causal_flops(lengths, 4 * HIDDEN * HIDDEN + 2 * HIDDEN * MLP)


def llama_flops(lengths, head_tokens=None):
    return causal_flops(lengths, 4 * HIDDEN * HIDDEN + 3 * HIDDEN * MLP, head_tokens)


def ids(*shape):
    return torch.randint(4, VOCABULARY - 8, shape)


def plain_loss(model, batch):
    if isinstance(batch, dict):
        output = model(**batch)
        return output.loss if hasattr(output, "loss") else output.square().mean()
    return model(batch).square().mean()


def train(model, batches, loss_of=plain_loss, *, report=True, before_step=None, optimizer=None):
    """A step is a batch, or a list of microbatches. Returns the losses."""
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.01), []
    for number, step in enumerate(batches):
        if before_step:
            before_step(model, number)
        began = time.monotonic()
        for batch in step if isinstance(step, list) else [step]:
            loss = loss_of(model, batch)
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        if report:
            mfu_agent.report_step(None, time.monotonic() - began)
    return losses


def counted_by_torch(model, batches, loss_of=plain_loss, **options):
    """FlopCounterMode's count of a copy of the model, and the copy's losses."""
    with FlopCounterMode(display=False) as counter:
        losses = train(copy.deepcopy(model), batches, loss_of, report=False, **options)
    return counter.get_total_flops(), losses
