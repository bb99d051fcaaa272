"""Operators nest as they ran, whatever a background collective does to torch's own stack."""

import torch

from mfu_agent.trainer.counting.recording.execution_trace import ExecutionTrace
from mfu_agent.trainer.counting.recording.operators import Trace
from mfu_agent.trainer.counting.recording.products import find_products

ROWS, WIDTH = 64, 32


def test_a_collective_that_begins_inside_a_product_hides_no_later_product():
    model, rows = torch.nn.Linear(WIDTH, WIDTH), torch.ones(ROWS, WIDTH, requires_grad=True)
    recording = ExecutionTrace.start()
    model(rows).sum().backward()
    data = recording.stop()
    first, second = Trace(data).numbers["aten::mm"]
    # As torch writes it when gloo's thread starts an all-reduce during the first product.
    header = b'"id": %d, "name": "aten::mm", "ctrl_deps": ' % second
    before, _, after = data.partition(header)
    collective = b'"id": %d, "name": "gloo:all_reduce", "ctrl_deps": %d,\n' % (first - 1, first)
    data = before + collective + header + b"%d," % first + after.partition(b",")[2]
    products = find_products(Trace(data), until_last_backward=False)
    assert [(p.role, p.flops, p.is_distributed) for p in products] == [
        (role, 2 * ROWS * WIDTH**2, False) for role in ("forward", "backward", "backward")
    ]
