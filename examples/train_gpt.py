"""Trains a small byte-level GPT with DDP, and reports its MFU.

    python examples/train_gpt.py                          # one GPU, or else the CPU
    torchrun --nproc-per-node gpu examples/train_gpt.py   # one rank for each GPU

With no GPU, give torchrun a number of ranks. Each then measures its CPU's peak to compare with.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import mfu_agent

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, layers, width, heads, seq_len):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(seq_len, width)
        blocks = (Block(width, heads) for _ in range(layers))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, ids):
        return self.body(self.tokens(ids) + self.places.weight)


def measure_cpu_tflops(size=1024):
    """The best of a few matmuls, while the other ranks run theirs."""
    a, times = torch.randn(size, size), []
    for _ in range(20):
        began = time.perf_counter()
        a @ a
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times) / 1e12


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--layers", type=int, default=12 if on_gpu else 2)
    parser.add_argument("--width", type=int, default=768 if on_gpu else 256)
    parser.add_argument("--seq-len", type=int, default=1024 if on_gpu else 128)
    parser.add_argument("--batch", type=int, default=8, help="sequences for each rank")
    args = parser.parse_args()

    rank, heads = int(os.environ.get("RANK", 0)), max(args.width // 64, 1)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else "cpu"
    if on_gpu:
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if ranks > gpus:
            parser.error(f"{ranks} ranks need a GPU each, of {gpus}: use --nproc-per-node gpu")
        torch.cuda.set_device(device)
    model = Gpt(args.layers, args.width, heads, args.seq_len).to(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=on_gpu)
    bf16 = on_gpu and torch.cuda.get_device_capability()[0] >= 8

    shape = {"n_layer": args.layers, "n_embd": args.width, "n_head": heads}
    mfu_agent.init(
        {"model_type": "gpt2", "vocab_size": VOCABULARY, "n_positions": args.seq_len, **shape},
        seq_len=args.seq_len,
        precision="bf16" if bf16 else "fp32",
        peak_tflops=None if on_gpu else measure_cpu_tflops(),
    )

    # Text that every Python has: the source of its argparse.
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()), device=device)
    torch.manual_seed(rank)
    for step in range(1, args.steps + 1):
        began = time.perf_counter()
        starts = torch.randint(len(text) - args.seq_len - 1, (args.batch, 1), device=device)
        rows = text[starts + torch.arange(args.seq_len + 1, device=device)]
        inputs, targets = rows[:, :-1], rows[:, 1:]
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            loss = functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.item()  # This waits for the GPU, so the time below is the whole step's.
        mfu_agent.report_step(inputs.numel(), time.perf_counter() - began)

        if rank == 0 and step % 20 == 0:
            mfu = mfu_agent.latest().get("mfu")
            print(f"step {step}: loss {loss:.3f}" + (f", MFU {mfu:.1%}" if mfu else ""), flush=True)

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
