"""Steps, samples and evaluations are right in loops of less usual shapes, with no edit."""

import pytest
from pytest import approx

from tests.integrations.test_sweeps import finished_runs
from tests.integrations.test_unedited_scripts import RUN, Job, torchrun
from tests.support.processes import Processes
from tests.support.servers import Aggregator

pytestmark = pytest.mark.xdist_group("loop shapes")

_SCRIPT = """
import copy, os, time, torch, torch._dynamo
from torch import nn

class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8, bias=False), nn.Linear(8, 1, bias=False))

class Task(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, batch, targets=None):
        if isinstance(batch, list):
            batch = torch.stack(batch).mean((1, 2))
        return self.network(batch).sum()

def epochs(evaluate=lambda: None, before_step=lambda: None, inputs=(torch.ones(2, 4),)):
    for _ in range(3):
        network.train()
        for _ in range(4):
            before_step()
            task(*inputs).backward()
            optimizer.step()
        with torch.no_grad():
            evaluate()

def validate(model):
    model.eval()
    for _ in range(5):
        model(torch.ones(7, 4))
        time.sleep(0.02)

def make_graph():
    '''It stands in for the device, and replays nothing.'''
    base = torch.cuda.CUDAGraph.__mro__[1]
    base.capture_begin = base.capture_end = base.replay = lambda *_, **__: None
    base.__new__ = lambda kind, *_: object.__new__(kind)
    base.__init__ = lambda *_: None
    return torch.cuda.CUDAGraph()

def wrapped():
    epochs(lambda: validate(network))

def averaged():
    average = copy.deepcopy(network).eval()
    epochs(lambda: validate(average))

def distilled():
    teacher = copy.deepcopy(network).eval()
    epochs(before_step=torch.no_grad()(lambda: teacher(torch.ones(2, 4))))

def listed():
    epochs(inputs=([torch.ones(3, 5, 4)] * 2, [{}, {}]))

def graphed(is_optimizer_captured=False):
    epochs()
    graph = make_graph()
    graph.capture_begin()
    task(torch.ones(2, 4)).backward()
    if is_optimizer_captured:
        optimizer.step()
    graph.capture_end()
    for _ in range(20):
        graph.replay()
        if not is_optimizer_captured:
            optimizer.step()

def all_graphed():
    graphed(is_optimizer_captured=True)

for case in (wrapped, averaged, distilled, listed, graphed, all_graphed):
    if not os.fork():
        os.environ["MFU_AGENT_RUN"] = case.__name__
        task = Task(network := Network())
        optimizer = torch.optim.SGD(task.parameters(), lr=0.01)
        case()
        raise SystemExit
    assert not os.wait()[1]
"""
# The first layer's input needs no gradient, so it has two products to the second's three.
FLOPS_PER_SAMPLE = 2 * (2 * 4 * 8 + 3 * 8)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each case runs in a fork of one process, since importing torch takes seconds."""
    processes = Processes(tmp_path_factory.mktemp("loops"))
    (processes.folder / "loops.py").write_text(_SCRIPT)
    try:
        aggregator = Aggregator(processes).start()
        Job(processes, aggregator).start([*RUN, "loops.py"])
        return {run["run"]: run for run in finished_runs(aggregator, 6)}
    finally:
        processes.end_all()


def work_of(run):
    return run["steps"], run["tokens"], run["model_flops"]


@pytest.mark.parametrize("case", ["wrapped", "averaged"])
def test_validating_the_network_in_a_wrapper_or_its_average_is_no_training(runs, case):
    assert work_of(runs[case]) == (12, 24, 24 * FLOPS_PER_SAMPLE)
    assert runs[case]["phase_seconds"]["eval"] >= 2 * 5 * 0.02


def test_a_teacher_that_runs_in_each_step_is_no_evaluation(runs):
    assert work_of(runs["distilled"])[:2] == (12, 24)
    assert runs["distilled"]["phase_seconds"] == {}


def test_a_list_of_images_is_counted_by_its_length(runs):
    assert work_of(runs["listed"]) == (12, 24, 24 * FLOPS_PER_SAMPLE)


@pytest.mark.parametrize("case", ["graphed", "all_graphed"])
def test_each_replay_of_a_cuda_graph_is_a_step_and_its_capture_is_none(runs, case):
    assert work_of(runs[case]) == (32, 64, 64 * FLOPS_PER_SAMPLE)


_PIPELINE = """
import time, torch, torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group("gloo")
is_first = dist.get_rank() == 0
layers = [nn.Embedding(50, 16)] * is_first + [nn.Linear(16, 16, bias=False)]
part = nn.Sequential(*layers)
part[-1].register_forward_hook(lambda *_: time.sleep(0.08))
stage = PipelineStage(part, dist.get_rank(), 2, torch.device("cpu"))
schedule = Schedule1F1B(stage, 3, loss_fn=lambda output, _: output.mean())
optimizer = torch.optim.SGD(part.parameters(), lr=0.01)
batch = torch.ones(6, 5, dtype=torch.long)
for _ in range(20):
    schedule.step(batch) if is_first else schedule.step(target=batch)
    optimizer.step()
dist.destroy_process_group()
"""


def test_a_pipeline_schedule_needs_no_variable_and_has_its_bubble_priced(processes, aggregator):
    (processes.folder / "train.py").write_text(_PIPELINE)
    job = Job(processes, aggregator)
    run = job.watch([*torchrun(2), *RUN, "train.py"])
    assert work_of(run) == (20, 20 * 30, 20 * 30 * 2 * 6 * 16 * 16), job.output
    # Each of 2 stages is idle for 1 of the 3 + 1 turns.
    assert [(found["kind"], found["cost"]) for found in run["findings"]] == [
        ("pipeline_bubble", approx(0.25, abs=0.03))
    ]
