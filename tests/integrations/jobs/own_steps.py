"""A tensor-parallel loop that reports its own steps."""

import parts
import plain
import torch

import mfu_agent

model = parts.Transformer()
replica = plain.distribute(model)
mfu_agent.init(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(parts.STEPS):
    batch = parts.text(100 * replica + step)
    parts.loss_of(model, batch).backward()
    optimizer.step()
    mfu_agent.report_step(batch[0].numel(), 0.001)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
