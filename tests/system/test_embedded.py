"""With no address set, a job needs nothing deployed."""

import re
import socket
import sys

import psutil
import pytest

from mfu_agent.agent.host.job import find_job
from tests.support.processes import free_port, wait_for
from tests.support.programs import ROOT, program
from tests.support.servers import Api, Prometheus, fetch
from tests.support.trainers import MEASURABLE, Trainer, finish_all, start_job, tell_all


def api_of(process):
    process.wait_for_output("is shown at")
    return Api(re.search(r"http://\S+", process.output)[0])


def listeners(agent):
    return {c.laddr.ip for c in agent.net_connections() if c.status == psutil.CONN_LISTEN}


def test_two_jobs_share_a_node_and_each_logs_a_url_and_a_summary(processes):
    env = {**MEASURABLE, "MFU_AGENT_HTTP": f"127.0.0.1:{free_port()}"}
    jobs = {tokens: start_job(processes, 2, env) for tokens in (1000, 500)}
    for tokens, ranks in jobs.items():
        tell_all(ranks, f"steps(10, {tokens})")
    for tokens, ranks in jobs.items():
        run = api_of(ranks[0].process).wait_for_run(tokens=20 * tokens)
        assert run["mfu"] == pytest.approx(tokens / 2500)
        assert listeners(ranks[0].agent()) <= {"127.0.0.1", "::ffff:127.0.0.1"}
    for tokens, ranks in jobs.items():
        (_, summary), silent = finish_all(ranks)
        assert f"finished: 10 steps, {20 * tokens:,} tokens" in summary
        assert f"MFU {tokens / 2500:.1%}" in summary
        assert silent == []


def test_a_job_that_ends_before_its_agents_are_up_is_counted_whole(processes):
    ranks = start_job(processes, 2, MEASURABLE)
    tell_all(ranks, "mfu_agent.report_step(7, 0.01)")
    assert "finished: 1 steps, 14 tokens" in finish_all(ranks)[0][-1]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(
    ("trial", "names"),
    [
        ("mfu_agent.init(run='abcd'[n]); steps(n + 1)", "abcd"),
        ("mfu_agent.init(run='a'); steps(n + 1); mfu_agent.shutdown()", "aaaa"),
    ],
    ids=["sweep", "one name"],
)
def test_each_run_of_a_process_gets_its_own_exact_summary(processes, world_size, trial, names):
    ranks = start_job(processes, world_size, MEASURABLE)
    tell_all(ranks, f"for n in range(4): {trial}")
    first, *others = finish_all(ranks)
    summaries = re.findall(r"run (\w) ([\w ]+): (\d) steps, ([\d,]+) tokens,", "\n".join(first))
    assert sorted(summaries) == [
        (name, "finished", str(steps), f"{steps * world_size},000")
        for steps, name in enumerate(names, 1)
    ]
    assert not any(others)


@pytest.mark.slow
def test_ranks_that_meet_by_an_init_method_find_their_own_aggregator(processes):
    jobs = {}
    for tokens, method in (
        (1000, f"tcp://127.0.0.1:{free_port()}"),
        (500, "file://{os.getcwd()}/s"),
    ):
        jobs[tokens] = [Trainer(processes, MEASURABLE) for _ in range(2)]
        for rank, trainer in enumerate(jobs[tokens]):
            trainer.tell(
                "import torch.distributed as dist\n"
                f"dist.init_process_group('gloo', f'{method}', rank={rank}, world_size=2)\n"
                f"steps(3, {tokens}); dist.barrier()"
            )
    for tokens, ranks in jobs.items():
        api_of(ranks[0].process).wait_for_run(tokens=6 * tokens)
        assert f"finished: 3 steps, {6 * tokens:,} tokens" in finish_all(ranks)[0][-1]


def test_ranks_find_their_aggregator_past_another_jobs_on_its_port(processes):
    port = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    other = start_job(processes, 3, {**MEASURABLE, **port}, ranks=[0])
    other[0].do("steps(1)")
    api = api_of(other[0].process)
    ranks = start_job(processes, 2, {**MEASURABLE, **port})
    tell_all(ranks, "steps(4)")
    api_of(ranks[0].process).wait_for_run(tokens=8000)
    assert api.wait_for_run()["tokens"] == 1000
    assert api.metrics().value("mfu_aggregator_refused_total", reason="other_job") >= 1


def test_with_every_port_in_use_training_goes_on_and_one_line_says_so(processes):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    taken = [socket.create_server(("127.0.0.1", p)) for p in find_job(env, 2, "", None, 0).ports]
    [trainer] = start_job(processes, 2, {**MEASURABLE, **env}, ranks=[0])
    trainer.do("steps(2)")
    trainer.process.wait_for_output("Address already in use")
    trainer.do("steps(2)")
    assert len(trainer.finish()) == 1
    for listener in taken:
        listener.close()


def test_the_bare_one_line_says_what_it_lacks(processes):
    trainer = Trainer(processes, {})
    trainer.do("steps(3)")
    _, reason, summary = trainer.finish()
    assert "pass the model, or flops_per_token" in reason
    assert "3 steps, 3,000 tokens, 20,000 tokens/s" in summary
    assert ", no MFU. " in summary


@pytest.mark.slow
def test_the_example_on_two_ranks_gives_mfu_in_a_real_prometheus(processes, aggregator):
    prometheus = Prometheus(processes, [aggregator.http])
    env = {**aggregator.env, "MFU_AGENT_RUN": "example", "CUDA_VISIBLE_DEVICES": ""}
    job = processes.torchrun(2, ROOT / "examples/train_gpt.py", "--steps", 100_000, env=env)
    mfu = wait_for(lambda: prometheus.value('mfu_ratio{run="example"}'), 180, lambda: job.output)
    assert 0 < mfu < 1.5  # A busy machine can spoil the example's measurement of its peak.
    job.wait_for_output(", MFU ", 180)

    check = processes.start(program("promtool"), "check", "metrics")
    check.stdin.write(fetch(f"{aggregator.url}/metrics").encode())
    assert check.finish() == ""

    job.terminate()
    run = aggregator.wait_for_run(state="terminated")
    assert run["steps"] * 2 - 1 <= run["tokens"] / (8 * 128) <= run["steps"] * 2
    linear, scores = 6 * (2 * 12 * 256**2 + 256 * 256), 12 * 2 * 256 * 129 / 2
    assert run["model_flops"] == pytest.approx(run["tokens"] * (linear + scores))


@pytest.mark.slow
def test_the_example_runs_alone_and_learns(processes):
    command = (sys.executable, ROOT / "examples/train_gpt.py", "--steps", 40, "--width", 64)
    job = processes.start(*command, env={"CUDA_VISIBLE_DEVICES": ""})
    first, last = map(float, re.findall(r"loss ([\d.]+)", job.finish()))
    assert last < first
    job.wait_for_output("finished: 40 steps, 40,960 tokens")
