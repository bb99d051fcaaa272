"""Counting under Inductor and DTensor, which run other operators than the model's code names."""

import pytest
import torch
from torch import nn

import mfu_agent
from tests.counting.loops import Decoder, decoder_flops, ids, train
from tests.support.programs import ROOT
from tests.support.trainers import finish_all, start_job, tell_all

pytestmark = pytest.mark.slow


def test_inductors_graphs_are_counted_as_their_lengths_vary(reported):
    torch._dynamo.reset()
    model, lengths = Decoder(reentrant=False), (12, 20, 15, 18, 13, 19, 14, 17, 16, 21)
    mfu_agent.init(model, attention="mask")
    train(torch.compile(model), [ids(2, length) for length in lengths])
    assert reported.flops == pytest.approx(decoder_flops(lengths * 2))
    assert reported.workload.recomputed_score_ratio == 0.333


@torch.library.custom_op("tests::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T)


product.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], len(weight)))
product.register_autograd(
    lambda context, gradient: tuple(map(gradient.new_zeros, context.shapes)),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "shapes", [x.shape for x in inputs]),
)


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_another_librarys_operator_is_refused(reported, backend):
    model = Decoder()
    layer = model.blocks[1].up
    layer.forward = lambda x: product(x, layer.weight)
    mfu_agent.init(model)
    train(torch.compile(model, backend=backend) if backend else model, [ids(2, 20)] * 4)
    assert reported.totals.counted_seconds == 0
    assert "can't be observed" in reported.workload.reason


def test_sparse_products_are_refused(reported):
    edges, model = torch.eye(50).to_sparse(), nn.Linear(8, 8)
    mfu_agent.init(model)
    train(model, [torch.randn(50, 8)] * 3, lambda model, x: (edges @ model(x)).sum())
    assert reported.totals.counted_seconds == 0
    assert "sparse" in reported.workload.reason


_COMPRESSED = """
import threading, torch
from tests.counting import loops

model, edges, batches = torch.nn.Linear(8, 8), torch.eye(50), [torch.randn(50, 8)] * 4
held = edges.to_sparse_csr() if "{way}" == "held" else None
mfu_agent.init(model)

def prepare():
    torch.sparse_csr_tensor([0, 1], [0], [1.0]) @ torch.ones(1, 4)

def loss(model, x):
    if "{way}" == "on another thread":
        thread = threading.Thread(target=prepare)
        thread.start()
        thread.join()
    matrix = edges.to_sparse(layout=torch.sparse_csr) if "{way}" == "unannounced" else edges
    return (matrix @ model(x)).sum()

loops.train(model, batches, loss)
torch.jit.CompilationUnit("def f(x): return torch.sparse_csr_tensor(x, x, x, dtype=x.dtype)\\n")
"""


@pytest.mark.parametrize("way", ["held", "on another thread", "unannounced"])
def test_tensors_that_would_crash_torchs_observer_are_refused(processes, aggregator, way):
    ranks = start_job(processes, 1, {**aggregator.env, "PYTHONPATH": ROOT})
    tell_all(ranks, _COMPRESSED.format(way=way))
    finish_all(ranks)
    run = aggregator.wait_for_run(state="finished", steps=4, model_flops=None)
    assert "compressed sparse" in run["reason"]


def test_products_under_vmap_count_for_every_sample(reported):
    model = nn.Linear(8, 4, bias=False)
    mfu_agent.init(model)
    for _ in range(3):
        torch.vmap(model)(torch.randn(7, 3, 8)).sum().backward()
        mfu_agent.report_step(7, 0.001)
    assert reported.flops == 3 * 21 * 4 * 8 * 4


_SPLIT = """
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from tests.counting import loops

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model, mesh = loops.Decoder(), init_device_mesh("cpu", (2,))
for block in model.blocks:
    if {is_tensor_parallel}:
        plan = dict(qkv=ColwiseParallel(), out=RowwiseParallel())
        parallelize_module(block, mesh, dict(plan, up=ColwiseParallel(), down=RowwiseParallel()))
    else:
        fully_shard(block, mesh=mesh)
if not {is_tensor_parallel}:
    fully_shard(model, mesh=mesh)
mfu_agent.init(model)
loops.train(model, [loops.ids(2, 20)] * 4)
"""


@pytest.mark.parametrize(("is_tensor_parallel", "replicas"), [(True, 1), (False, 2)])
def test_a_split_model_is_counted_once_for_each_replica(
    processes, aggregator, is_tensor_parallel, replicas
):
    env = {**aggregator.env, "MFU_AGENT_PEAK_TFLOPS": 1000, "PYTHONPATH": ROOT}
    ranks = start_job(processes, 2, {**env, "GLOO_SOCKET_IFNAME": "lo"})
    tell_all(ranks, _SPLIT.format(is_tensor_parallel=is_tensor_parallel))
    finish_all(ranks)
    run = aggregator.wait_for_run(state="finished", steps=4, tokens=160 * replicas)
    assert run["model_flops"] == pytest.approx(decoder_flops([20] * 8 * replicas))
    assert (run["flops_source"], run["unit"]) == ("observed", "tokens")
