"""A training loop written on Megatron Core alone, with MFU reported from it.

    torchrun --nproc-per-node gpu examples/megatron_core_loop.py

With an even number of GPUs, add `--tensor-parallel 2`.
"""

import argparse
import os
import time

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig

import mfu_agent

SEQ_LEN, VOCABULARY, BATCH = 64, 256, 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--backend", default="nccl")
    args = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group(args.backend)
    parallel_state.initialize_model_parallel(args.tensor_parallel)
    model_parallel_cuda_manual_seed(0)

    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        tensor_model_parallel_size=args.tensor_parallel,
        use_cpu_initialization=True,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, SEQ_LEN).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    positions = torch.arange(SEQ_LEN).expand(BATCH, -1).cuda()
    future = torch.ones(1, 1, SEQ_LEN, SEQ_LEN).triu(1).bool().cuda()

    mfu_agent.init(model, seq_len=SEQ_LEN)  # The layout and the precision are read from it.

    for step in range(args.steps):
        began = time.perf_counter()
        tokens = torch.randint(VOCABULARY, (BATCH, SEQ_LEN), generator=data).cuda()
        model.zero_grad_buffer()
        loss = model(tokens, positions, future, labels=tokens).mean()
        loss.backward()
        model.finish_grad_sync()
        for weight in model.parameters():
            weight.grad = weight.main_grad
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()  # It waits for the GPU, so the time below is the whole step's.
        mfu_agent.report_step(tokens.numel(), time.perf_counter() - began)
        if step % 10 == 0 and torch.distributed.get_rank() == 0:
            print(f"step {step}: loss {value:.3f} {mfu_agent.latest()}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
