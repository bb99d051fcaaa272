"""The trainer learns its usual collectives, and the agent places a stack among them."""

import sys
from types import SimpleNamespace

import pytest

from mfu_agent.agent.stacks.frames import compare_with_known
from mfu_agent.agent.stacks.py_spy import RawFrame
from mfu_agent.channel.memory import Channel
from mfu_agent.channel.messages import KnownCollectives, StepTotals
from mfu_agent.trainer.link.collectives import CollectivesReader, learn

C10D = "/x/torch/distributed/distributed_c10d.py"


def entries(*calls, backend="gloo", first_id=0):
    """Each call is its second, its line in train.py, and its process group."""
    return [
        {
            "record_id": first_id + index,
            "time_created_ns": second * 10**9,
            "profiling_name": f"{backend}:all_reduce",
            "process_group": (group, ""),
            "frames": [{"filename": C10D, "line": 1}, {"filename": "train.py", "line": line}],
        }
        for index, (second, line, group) in enumerate(calls)
    ]


def place(collectives, line, function="all_reduce"):
    stack = [RawFrame(C10D, function, 9), RawFrame("train.py", "main", line)]
    return compare_with_known(stack, collectives)


def test_a_stack_is_placed_among_the_collectives_of_the_last_step():
    calls = [(1, 5, "0"), *[(11, 10, "0")] * 9, (12, 20, "0"), (13, 30, "0"), (13, 30, "1")]
    collectives = learn(KnownCollectives(), [entries(*calls), []], 10, 20)
    order = list(place(collectives, 10).step_collectives)
    assert (len(order), len(set(order))) == (5, 4)
    awaited = [place(collectives, line).awaited_collective for line in (5, 10, 20, 30)]
    assert awaited == [0, order[0], order[2], 0]
    assert [place(collectives, line).is_in_new_collective for line in (5, 10, 6)] == [0, 0, 1]
    assert place(collectives, 20, "_coalescing_manager").awaited_collective == order[2]
    assert not place(collectives, 6, "recv").is_in_new_collective
    later = learn(collectives, [entries((21, 6, "0"))], 20, 30)
    assert not any(place(later, line).is_in_new_collective for line in (5, 6))


def test_nccl_gives_the_places_and_no_order():
    collectives = learn(KnownCollectives(), [[], entries((11, 10, "0"), backend="nccl")], 10, 20)
    assert (place(collectives, 11).is_in_new_collective, collectives.step) == (True, [])


@pytest.mark.parametrize("recorded", [[], entries((11, 10, "0"), first_id=2000)])
def test_a_recorder_that_is_off_or_holds_less_than_a_step_makes_nothing_new(recorded):
    assert not place(learn(KnownCollectives(), [recorded], 10, 20), 11).is_in_new_collective


@pytest.mark.slow
def test_a_reading_imports_nothing_of_torch(processes):
    code = (
        "import sys, torch.distributed as dist\n"
        "from mfu_agent.torch_access.distributed import read_flight_recorders\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.barrier(); read_flight_recorders(); assert 'torch._inductor' not in sys.modules\n"
        "import torch; torch.optim.SGD([torch.zeros(1)]); before = set(sys.modules)\n"
        "assert len(read_flight_recorders()[0]) == 1 and set(sys.modules) == before"
    )
    processes.python(code).finish()


def test_the_recorder_is_not_read_while_a_cuda_graph_is_captured(monkeypatch):
    channel, readings, reader = Channel(), [], CollectivesReader()
    for step in (1, 2, 3):
        channel.write_step(StepTotals(step))
    cuda = SimpleNamespace(is_initialized=lambda: True)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    read = "mfu_agent.trainer.link.collectives.read_flight_recorders"
    monkeypatch.setattr(read, lambda: readings.append(cuda.is_current_stream_capturing()) or [])
    for is_capturing in (True, False):
        cuda.is_current_stream_capturing = lambda answer=is_capturing: answer
        reader.follow(channel)
    assert readings == [False]
