"""The agent tells work from waiting, and looks at a trainer only while a step is overdue."""

import sys
from types import SimpleNamespace

import pytest

from mfu_agent.agent.host.usage import FamilyUsage, Usage
from mfu_agent.agent.stacks import pause
from mfu_agent.agent.stacks.frames import follow_into_backward
from mfu_agent.agent.stacks.progress import Look, find_work
from mfu_agent.agent.stacks.py_spy import RawFrame, ThreadStack
from mfu_agent.channel.messages import RankSetup, StepTotals, TrainerStatus
from mfu_agent.trainer.link.yama import allow_reader
from tests.support.programs import ROOT

HERE, THERE = [RawFrame("train.py", "main", 1)], [RawFrame("model.py", "forward", 1)]
COMPILING = [RawFrame("/x/torch/_inductor/compile_fx.py", "compile_fx", 1), *HERE]
IDLE, BUSY = Usage("S"), Usage("R", cpu_seconds=10)


def usage(thread=IDLE, process=None, child=IDLE):
    return FamilyUsage(thread, process or thread, {7: child})


@pytest.mark.parametrize(
    ("after", "work"),
    [
        ({"usage": usage()}, ""),
        ({"usage": usage(BUSY)}, "cpu"),
        ({"usage": usage(), "frames": THERE}, ""),  # A loop that polls.
        ({"usage": usage(), "frames": THERE, "collective": "barrier"}, "cpu"),
        ({"usage": usage(child=BUSY)}, "cpu"),
        ({"usage": usage(Usage("S", io_bytes=50_000))}, "io"),
        ({"usage": usage(child=Usage("S", 0.2, io_bytes=50_000))}, ""),  # A logger.
        ({"usage": usage(BUSY), "holds_gil": True}, ""),
        ({"usage": usage(BUSY), "holds_gil": True, "frames": [HERE[0]._replace(line=2)]}, ""),
        ({"usage": usage(BUSY._replace(resident_pages=9999)), "holds_gil": True}, "cpu"),
        ({"usage": usage(BUSY), "collective": "barrier"}, ""),
        ({"usage": usage(BUSY), "gpu_state": "waiting"}, ""),
        ({"usage": usage(), "gpu_state": "working"}, "gpu"),
        ({"usage": usage(child=BUSY), "frames": COMPILING}, "compile"),
    ],
)
def test_what_counts_as_work(after, work):
    before = Look(0, usage(), HERE, holds_gil=True)
    assert find_work([before, Look(10, **{"frames": HERE, **after})]) == work


def test_a_compile_on_autograds_thread_is_work():
    waiting = [RawFrame("/x/torch/autograd/graph.py", "_engine_run_backward", 1), *HERE]
    main, other = ThreadStack(1, True, False, waiting), ThreadStack(2, False, False, COMPILING[:1])
    stack = follow_into_backward(main, [main, other])
    looks = [Look(0, usage(), HERE), Look(10, usage(process=BUSY), stack.frames)]
    assert find_work(looks) == "compile"


@pytest.mark.parametrize(("places", "work"), [(2, ""), (5, ""), (6, "cpu")])
def test_a_loop_that_keeps_the_gil_in_a_few_functions_does_no_work(places, work):
    stacks = [[RawFrame("train.py", f"f{n % places}", 1), *HERE] for n in range(12)]
    busy = (usage(Usage("R", cpu_seconds=10 * n)) for n in range(12))
    assert find_work([Look(10 * n, next(busy), s, True) for n, s in enumerate(stacks)]) == work


@pytest.mark.parametrize(("step_seconds", "first_look"), [(1, 6), (20, 61)])
def test_looks_begin_once_a_step_is_overdue_and_thin_out(monkeypatch, step_seconds, first_look):
    looks, watch = [], pause.PauseWatch(0, False, str)
    monkeypatch.setattr(pause.Background, "start", lambda *_: looks.append(now))
    last = 10 * step_seconds
    for now in range(step_seconds, last + 3600):
        steps = min(now, last) // step_seconds
        totals = StepTotals(steps, seconds=steps * step_seconds, ended_at=steps * step_seconds)
        watch.follow(totals, RankSetup(), TrainerStatus(), now)
    assert looks[0] == last + first_look
    assert len(looks) < 135


@pytest.mark.parametrize(
    ("scope", "library", "variable", "is_named"),
    [
        (1, "libc.so", "", True),
        (0, "libc.so", "", False),
        (1, "libc.so", "0", False),
        (1, "libmpi.so.40", "", True),  # As `import torch` leaves them in NVIDIA's images.
        (1, "libuct.so.0", "", True),
        (1, "begun/libmpi.so.40", "", False),
        (1, "ucx/libuct_cma.so.0", "", False),
        (1, "ucc/libucc_tl_cuda.so.1", "", False),
        (1, "libfabric.so.1", "", True),  # It names no reader, and some builds of MPI link to it.
    ],
)
def test_under_yama_the_agent_is_named_as_the_reader(
    tmp_path, monkeypatch, scope, library, variable, is_named
):
    for name, text in (("sys/kernel/yama/ptrace_scope", scope), ("self/maps", f"/lib/{library}")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    calls = []
    loaded = SimpleNamespace(
        prctl=lambda option, pid, *_: calls.append((option, pid.value)),
        MPI_Initialized=lambda flag: setattr(flag._obj, "value", "begun" in library),
    )
    monkeypatch.setattr("ctypes.CDLL", lambda _: loaded)
    monkeypatch.setenv("MFU_AGENT_STACKS", variable)
    assert allow_reader(42, str(tmp_path)) == is_named
    assert calls == [(int.from_bytes(b"Yama", "big"), 42)] * is_named


WITH_MPI = """
import ctypes, os, sys
from mfu_agent.trainer.link.yama import allow_reader
os.symlink("/proc/self", "proc/self")
mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
print(allow_reader(os.getpid(), "proc"))
mpi.MPI_Init(None, None)
print(allow_reader(os.getpid(), "proc"))
mpi.MPI_Finalize()
"""


@pytest.mark.slow
def test_a_real_mpi_is_left_its_readers_only_once_it_has_initialised(processes):
    (scope := processes.folder / "proc/sys/kernel/yama/ptrace_scope").parent.mkdir(parents=True)
    scope.write_text("1\n")
    library = ROOT / ".cache/openmpi/lib/libmpi.so"
    alone = {"OMPI_MCA_btl": "self", "OMPI_MCA_pml": "ob1"}  # It then opens no network.
    output = processes.start(sys.executable, "-c", WITH_MPI, library, env=alone).finish()
    assert output.split() == ["True", "False"]
