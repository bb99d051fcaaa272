"""A dead job gets a reason, a place and a blame. The errors' texts are PyTorch's and NCCL's."""

import errno
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from mfu_agent.agent.gpu.backend import GpuError, GpuHint
from mfu_agent.agent.gpu.sampler import Sampler
from mfu_agent.agent.symptoms import SymptomReader
from mfu_agent.channel.messages import Ending, FatalException, RankSetup, StepTotals, TrainerStatus
from mfu_agent.trainer.link.endings import describe_ending
from mfu_agent.wire import pb
from tests.support.reports import Bench, job
from tests.support.servers import findings
from tests.support.trainers import MEASURABLE, Trainer, unusual_lines

OOM = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.11 GiB of "
    "which 1.02 GiB is free."
)
ECC = (
    "CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be asynchronously "
    "reported at some other API call, so the stacktrace below might be incorrect."
)
NVLINK = "CUDA error: uncorrectable NVLink error detected during the execution"
TIMEOUT = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=16349, "
    "OpType=ALLGATHER, NumelIn=1, NumelOut=2, Timeout(ms)=600000) ran for 600341 milliseconds "
    "before timing out."
)
NCCL = (
    "NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled cuda error (run with NCCL_DEBUG=INFO for "
    "details), NCCL version 2.20.5\nncclUnhandledCudaError: Call to CUDA function failed.\n"
    "Last error:\nCuda failure {}"
)
AcceleratorError = type("AcceleratorError", (RuntimeError,), {"__module__": "torch"})
DistBackendError = type("DistBackendError", (RuntimeError,), {"__module__": "torch.distributed"})


def raise_in_users_code(error):
    raise error


def raise_in_native_code(error):
    """A generator that has ended raises what it is thrown with no Python frame of its own."""
    ended = (None for _ in ())
    list(ended)
    ended.throw(error)


def ending_of(error, how=raise_in_users_code):
    try:
        how(error)
    except BaseException as raised:
        return describe_ending(raised)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError(OOM), "gpu_oom"),
        (DistBackendError(NCCL.format("2 'out of memory'")), "gpu_oom"),
        (AcceleratorError(ECC), "gpu_fault"),
        (RuntimeError(ECC), "gpu_fault"),
        (RuntimeError(NVLINK), "gpu_fault"),
        (DistBackendError(NCCL.format("'uncorrectable ECC error encountered'")), "gpu_fault"),
        (AcceleratorError("CUDA error: an illegal memory access was encountered"), "cuda_error"),
        (RuntimeError("CUDA error: device-side assert triggered"), "cuda_error"),
        *(
            (OSError(n, os.strerror(n)), "storage")
            for n in (errno.ENOSPC, errno.EDQUOT, errno.ESTALE)
        ),
        (
            RuntimeError("PytorchStreamWriter failed writing file data/0: file write failed"),
            "storage",
        ),
        (DistBackendError(TIMEOUT), "collective"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer"), "collective"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. "), "worker_killed"),
        (FileNotFoundError(errno.ENOENT, "No such file or directory"), ""),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)"), ""),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_points_to_its_cause(error, cause):
    assert ending_of(error, raise_in_native_code).failure.cause == cause


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, AssertionError, OSError])
@pytest.mark.parametrize("text", [ECC, NVLINK, "Xid 79: GPU has fallen off the bus"])
def test_a_users_exception_blames_no_node_whatever_it_says(kind, text):
    assert ending_of(kind(text)).failure.cause == ""


def test_a_collective_that_fails_in_the_clean_up_does_not_hide_the_error():
    def clean_up(error):
        try:
            raise KeyError("label")
        finally:
            raise error

    assert ending_of(DistBackendError(TIMEOUT), clean_up).detail == "KeyError"


def test_one_variable_keeps_the_message_and_the_place_in_the_process(monkeypatch):
    monkeypatch.setenv("MFU_AGENT_STACKS", "0")
    assert ending_of(RuntimeError(OOM)).failure == FatalException("gpu_oom", "", [])


def test_an_exception_that_cannot_be_printed_still_has_its_place():
    broken = type("Broken", (RuntimeError,), {"__str__": lambda self: 1 / 0})
    assert ending_of(broken()).failure.frames[0][1] == "raise_in_users_code"


def xid(number, age=0):
    return pb.HardwareEvent(kind="xid", value=number, age_seconds=age)


def fail(kind, detail, cause="", events=(), peer=("SIGNALLED", "SIGTERM", 0), peer_cause=""):
    """Rank 1 ends a second ago, and rank 0 as `peer` says."""
    bench, ranks = Bench(), job(2)
    bench.train(ranks, 5)
    ranks[0].end(*peer).ending.cause = peer_cause
    ranks[1].end(kind, detail, 1).ending.cause, ranks[1].hardware_events = cause, events
    bench.send(*ranks)
    bench.wait(5)
    [lost] = findings(bench.run(), "rank_lost")
    assert bench.metrics().value("mfu_finding", kind="rank_lost", reason=lost["reason"]) == 1
    assert lost["advice"]
    return lost


@pytest.mark.parametrize(
    ("ending", "reason", "blame"),
    [
        (("EXCEPTION", "OutOfMemoryError", "gpu_oom"), "gpu_oom", "code"),
        (("KILLED", "SIGKILL", "host_oom"), "host_oom", "code"),
        (("EXCEPTION", "AcceleratorError", "gpu_fault"), "gpu_fault", "node"),
        (("EXCEPTION", "AcceleratorError", "cuda_error"), "cuda_error", "code"),
        (("EXCEPTION", "AcceleratorError", "cuda_error", [xid(48)]), "gpu_fault", "node"),
        (("KILLED", "SIGABRT", "", [xid(79)]), "gpu_fault", "node"),
        (("KILLED", "SIGABRT", "", [xid(79, age=7200), xid(63), xid(45)]), "killed", "unknown"),
        (("KILLED", "SIGABRT", "", [xid(31)]), "cuda_error", "code"),
        (("EXCEPTION", "OSError", "storage"), "storage", "unknown"),
        (("EXCEPTION", "DistBackendError", "collective"), "collective", "unknown"),
        (("EXCEPTION", "ValueError", "", [xid(79)]), "exception", "code"),
        (("EXCEPTION", "ValueError", 'new"\n'), "exception", "code"),
    ],
)
def test_the_evidence_gives_the_reason_and_the_blame(ending, reason, blame):
    lost = fail(*ending)
    assert (lost["ranks"], lost["reason"], lost["blame"]) == ([1], reason, blame)
    assert lost["message"].startswith("rank 1, node0, GPU-1: left first, after step 5. It ")


@pytest.mark.parametrize(
    ("cause", "xids", "reason", "blame", "advice"),
    [
        ("cuda_error", [109], "gpu_fault", "node", "Reset the GPU"),
        ("cuda_error", [31, 109], "gpu_fault", "node", "Reset the GPU"),
        ("collective", [79], "gpu_fault", "node", "Reboot the node"),
        ("collective", [69], "cuda_error", "code", "CUDA_LAUNCH_BLOCKING"),
        ("gpu_fault", [94], "gpu_fault", "node", "needs no drain"),
        ("cuda_error", [39, 43], "gpu_fault", "unknown", "needs no drain"),
        ("cuda_error", [145], "cuda_error", "unknown", "subcode"),
        ("collective", [999], "collective", "unknown", "Xid catalogue"),
        ("gpu_fault", [145], "gpu_fault", "node", "Drain the node"),
        ("gpu_fault", [39], "gpu_fault", "node", "Drain the node"),
        ("gpu_fault", [31], "gpu_fault", "node", "Drain the node"),
    ],
)
def test_a_deaths_blame_and_advice_follow_its_xid(cause, xids, reason, blame, advice):
    lost = fail("EXCEPTION", "RuntimeError", cause, [xid(number) for number in xids])
    assert (lost["reason"], lost["blame"]) == (reason, blame)
    assert advice in lost["advice"]
    assert f"Its GPU reported: Xid {xids[0]}" in lost["message"]


def test_an_xid_that_is_to_be_ignored_explains_no_death():
    lost = fail("EXCEPTION", "AcceleratorError", "cuda_error", [xid(121), xid(137)])
    assert (lost["reason"], lost["blame"], "Xid" in lost["message"]) == (
        "cuda_error",
        "code",
        False,
    )


def test_a_victim_whose_time_out_came_first_is_not_named():
    victim = {"peer": ("EXCEPTION", "DistBackendError", 4), "peer_cause": "collective"}
    assert fail("EXCEPTION", "OutOfMemoryError", "gpu_oom", **victim)["ranks"] == [1]
    assert fail("EXCEPTION", "DistBackendError", "collective", **victim)["ranks"] == [0]


def test_ranks_that_all_run_out_of_memory_at_once_have_failed():
    peer = {"peer": ("KILLED", "SIGKILL", 1), "peer_cause": "host_oom"}
    assert fail("KILLED", "SIGKILL", "host_oom", **peer)["reason"] == "host_oom"


def no_gpu(hint):
    raise GpuError("No NVIDIA driver answers")


@pytest.mark.parametrize(
    ("membership", "events", "limit"),
    [
        ("0::/job/task", "job/memory.events", "job/memory.max"),
        ("4:memory:/outside\n0::/", "memory/memory.oom_control", "memory/memory.limit_in_bytes"),
    ],
    ids=["v2", "v1 in a container"],
)
def test_a_kill_is_an_oom_only_if_the_cgroups_count_rose(tmp_path, membership, events, limit):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    def end(now, failure=None):
        status = TrainerStatus(ending=failure and Ending("exception", "", now, failure))
        kind = pb.ENDING_KIND_EXCEPTION if failure else pb.ENDING_KIND_KILLED
        report = pb.ReportRequest(ending=pb.Ending(kind=kind, detail="SIGKILL"))
        observer.watch(RankSetup(), status, StepTotals(), True, now)
        observer.fill(report, RankSetup(), status, now)
        return report.ending

    write("7/cgroup", membership)
    write("7/statm", f"9 {2**33 // os.sysconf('SC_PAGE_SIZE')} 9")
    write(f"fs/cgroup/{events}", "oom_kill_disable 0\noom_kill 3")
    write(f"fs/cgroup/{limit}", 2**34)
    sampler = Sampler(no_gpu, GpuHint())
    sampler.stop()
    observer = SymptomReader(7, sampler, str(tmp_path), str(tmp_path))
    assert end(0).cause == ""
    write(f"fs/cgroup/{events}", "oom_kill_disable 0\noom_kill 4")
    write("7/statm", "0 0 0")
    ending = end(1)
    assert ending.cause == "host_oom"
    assert (ending.host_memory_bytes, ending.host_memory_limit_bytes) == (2**33, 2**34)
    assert (end(2, FatalException("worker_killed")).cause, end(2, FatalException()).cause) == (
        "host_oom",
        "",
    )
    assert end(100).cause == ""


def test_a_real_process_gives_its_error_its_place_and_the_gpus_memory(processes, aggregator, nvml):
    nvml.add(1, used_bytes=78 << 30, total_bytes=80 << 30)
    trainer = Trainer(processes, {**aggregator.env, **MEASURABLE, **nvml.env})
    trainer.do("steps(3)")
    aggregator.wait_for_run(steps=3)
    assert aggregator.metrics().value("mfu_gpu_memory_used_bytes") == 78 << 30
    trainer.tell(f"def forward():\n raise RuntimeError({OOM + chr(10) + 'secret'!r})\nforward()")
    lost = aggregator.wait_for_finding("rank_lost")
    assert (lost["reason"], lost["blame"]) == ("gpu_oom", "code")
    assert lost["message"].endswith(
        f"It raised RuntimeError at <string>:2 in forward: {OOM} Its GPU had 78.0 of 80.0 GiB in "
        "use just before. Read that rank's log first."
    )


def test_an_xid_just_before_an_abort_blames_the_node(processes, aggregator, nvml):
    trainer = Trainer(processes, {**aggregator.env, **MEASURABLE, **nvml.add(1).env})
    trainer.tell("steps_until_told()")
    aggregator.wait_for_run(lambda run: run["steps"] > 40)
    nvml.set(0, xids="79 45")
    trainer.process.send_signal(signal.SIGKILL)
    lost = aggregator.wait_for_finding("rank_lost")
    assert (lost["reason"], lost["blame"]) == ("gpu_fault", "node")
    assert "Its GPU reported: Xid 79." in lost["message"]


class Images:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise OSError("picture 120 is cut short\nand more")


def load_in_worker(_):
    next(iter(torch.utils.data.DataLoader(Images(), num_workers=1)))


def load_in_pool(_):
    with ProcessPoolExecutor(1) as pool:
        pool.submit(Images().__getitem__, 0).result()


def load_and_explain(_):
    try:
        Images()[0]
    except OSError as error:
        raise RuntimeError("batch 7 failed") from error


def load_in_group(_):
    try:
        Images()[0]
    except OSError as error:
        group = ExceptionGroup("", [error])  # noqa: F821
    raise group


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (load_in_worker, "picture 120 is cut short"),
        (load_in_pool, "picture 120 is cut short"),
        (load_and_explain, "OSError: picture 120 is cut short, which caused: batch 7 failed"),
        (load_in_group, "OSError: picture 120 is cut short"),
    ],
)
def test_an_error_that_wraps_another_gives_the_innermost_line_and_message(how, message):
    failure = ending_of(None, how).failure
    line = Images.__getitem__.__code__.co_firstlineno + 1
    assert (failure.message, failure.frames[0]) == (message, [__file__, "__getitem__", line])


def test_a_trainer_that_was_pid_1_is_gone_within_a_minute_and_any_other_may_be_cut_off():
    for is_init, state in ((True, "failed"), (False, "running")):
        bench, [rank] = Bench(), job(1)
        rank.identity.is_init = is_init
        bench.train([rank], 5)
        bench.cut(rank)
        bench.wait(40)
        assert bench.run()["state"] == state


KEPT_EXIT = "try: raise SystemExit(9)\nexcept SystemExit as error: kept = error\n"


def run_as_pid_1(processes, aggregator, code):
    program = "import time, mfu_agent\n"
    program += f"for _ in range(60): time.sleep(0.05); mfu_agent.report_step(1, 0.05)\n{code}"
    (processes.folder / "train.py").write_text(program)
    unshare = "unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc"
    env = {**aggregator.env, **MEASURABLE}
    return processes.start(*unshare, sys.executable, "train.py", env=env)


@pytest.mark.parametrize("code", ["", pytest.param("raise SystemExit(0)", marks=pytest.mark.slow)])
def test_a_real_pid_1_that_ends_well_has_finished(processes, aggregator, code):
    output = run_as_pid_1(processes, aggregator, KEPT_EXIT + code).finish()
    aggregator.wait_for_run(state="finished", steps=60, findings=[])
    assert unusual_lines(output) == []


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        (f"{KEPT_EXIT}exit('loss is NaN')", "raised SystemExit(1)"),
        pytest.param("import ctypes; ctypes.string_at(0)", "PID 1", marks=pytest.mark.slow),
    ],
)
def test_a_real_pid_1_that_dies_is_a_lost_rank(processes, aggregator, code, words):
    run_as_pid_1(processes, aggregator, code)
    run = aggregator.wait_for_run(state="failed")
    assert [finding["kind"] for finding in run["findings"]] == ["rank_lost"]
    assert words in run["findings"][0]["message"]
