"""`mfu-agent run` on scripts that know nothing of it, with the real libraries."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.megatron.harness.wheels import unpacked
from tests.support.processes import free_port
from tests.support.programs import ROOT

JOBS = Path(__file__).with_name("jobs")
RUN = ("-m", "mfu_agent", "run")
STEPS, SAMPLES, TOKENS = 5, 4, 4 * 16  # Each step has two microbatches of this size.
LIGHTNING = ("lightning==2.6.6", "lightning-utilities==0.15.3", "torchmetrics==1.9.0")
OLD_LIGHTNING = ("pytorch-lightning==2.6.6", *LIGHTNING)
DIFFUSERS = ("diffusers==0.43.0", "pillow", "importlib-metadata", "zipp")
REQUESTS = ("requests", "urllib3", "certifi", "charset-normalizer")
TITAN = ("torchtitan==0.2.2", "torchdata==0.11.0", "tyro==1.0.17", "docstring-parser", "typeguard")
TITAN_FLAGS = f"""
--experimental.custom_import titan_on_cpus --model.name small_llama --model.flavor small
--training.steps {STEPS} --training.seq_len 16 --training.local_batch_size 4 --debug.seed 0
--training.mixed_precision_param float32 --optimizer.implementation for-loop
--metrics.log_freq 1 --lr_scheduler.warmup_steps 1 --activation_checkpoint.mode none
--validation.enable --validation.freq 2 --checkpoint.enable --checkpoint.interval 2
"""
slow = pytest.mark.slow


class Job:
    """Runs a command with and without mfu_agent."""

    def __init__(self, processes, aggregator):
        self._processes, self._aggregator = processes, aggregator
        self.folder, self.output = processes.folder, ""

    def start(self, command, *, libraries=(), paths=(), **variables):
        path = [*paths, JOBS, ROOT, *map(unpacked, libraries)]
        env = {
            **self._aggregator.env,
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "MFU_AGENT_PEAK_TFLOPS": 1,
            "MFU_AGENT_ATTENTION": "full",  # As PyTorch's counter does.
            "HF_HUB_OFFLINE": 1,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            **variables,
        }
        return self._processes.start(sys.executable, *command, env=env).finish()

    def watch(self, command, **options):
        self.output = self.start(command, **options)
        return self._aggregator.wait_for_run(state="finished", coverage=1)

    def check(self, command, size, *, replicas=1, launcher=(), how=RUN, **options):
        """`size` is the tokens or samples of one microbatch."""
        self.start([*launcher, *command], **options, JOB_OPTIONS="alone")
        shutil.rmtree(self.folder / "outputs", ignore_errors=True)  # torchtitan would resume.
        run = self.watch([*launcher, *how, *command], **options)
        alone, watched = (self.result(name) for name in ("alone", "watched"))
        microbatches = 2 * STEPS * replicas
        assert len(alone["losses"]) >= STEPS
        assert {**watched, "flops": alone["flops"]} == alone  # Losses, and compiled graphs.
        assert (run["steps"], run["tokens"]) == (STEPS, microbatches * size)
        assert run["model_flops"] == pytest.approx(microbatches * alone["flops"], rel=0.01), run
        assert run["phase_seconds"].keys() == {"eval", "checkpoint"}
        assert [line for line in self.output.splitlines() if _is_complaint(line)] == []
        return run

    def result(self, name):
        return json.loads((self.folder / f"{name}0.json").read_text())


def _is_complaint(line):
    return "mfu_agent: " in line and "mfu_agent: run " not in line


@pytest.fixture
def job(processes, aggregator):
    return Job(processes, aggregator)


def torchrun(ranks):
    rendezvous = ("--master-addr", "127.0.0.1", "--master-port", free_port())
    return ("-m", "torch.distributed.run", "--nproc-per-node", ranks, *rendezvous)


@pytest.mark.slow
def test_a_plain_loop_on_a_cnn(job):
    run = job.check([JOBS / "plain.py", "cnn", "slow_start"], SAMPLES)
    assert run["step_seconds"] < 1 / STEPS  # The second before the first step is no step's.


@slow
@pytest.mark.parametrize("way", ["eager", "compiled", "compiled_first", "compiled_update"])
def test_a_plain_loop_on_a_custom_transformer(job, way):
    job.check(["-m", "plain", way], TOKENS)
    assert bool(job.result("watched")["graphs"]) == (way != "eager")


@slow
def test_workers_that_the_script_spawns(job):
    job.check([JOBS / "plain.py", "cnn", "spawn"], SAMPLES, replicas=2)


@slow
@pytest.mark.parametrize(
    ("ways", "ranks", "replicas"), [("fsdp", 2, 2), ("tp", 2, 1), ("fsdp tp", 4, 2)]
)
def test_dtensor_layouts(job, ways, ranks, replicas):
    command = [JOBS / "plain.py", *ways.split()]
    job.check(command, TOKENS, replicas=replicas, launcher=torchrun(ranks))


@slow
def test_a_mesh_that_splits_sequences_gives_no_mfu_and_says_why(job):
    run = job.watch([*torchrun(2), *RUN, JOBS / "plain.py", "fsdp", "cp"])
    assert (run["steps"], run["mfu"]) == (STEPS, None)
    assert "set MFU_AGENT_MODEL_PARALLEL_SIZE" in job.output


@slow
@pytest.mark.parametrize("how", [(), RUN], ids=["python", "run"])
def test_a_users_own_steps_are_counted_once_under_tensor_parallelism(job, how):
    run = job.watch([*torchrun(2), *how, JOBS / "own_steps.py", "tp"])
    assert (run["steps"], run["tokens"]) == (STEPS, STEPS * TOKENS)
    per_token = 6 * (2 * (4 * 32 * 32 + 2 * 32 * 80) + 32 * 64) + 2 * 12 * 32 * 16
    assert run["model_flops"] == pytest.approx(STEPS * TOKENS * per_token, rel=0.01)
    assert run["info"]["layout"] == "tp=2 dp=1"


@slow
def test_transformers_trainer(job):
    job.check([JOBS / "hugging_face.py"], TOKENS)


@slow
@pytest.mark.parametrize(
    ("way", "replicas"), [("auto", 1), ("manual", 1), ("ddp", 2), ("ddp_spawn", 2)]
)
def test_lightning(job, way, replicas):
    job.check([JOBS / "lightning_fit.py", way], SAMPLES, replicas=replicas, libraries=LIGHTNING)


@slow
def test_lightnings_callback_adds_the_figures_to_its_loggers(job):
    command = [JOBS / "lightning_fit.py", "callback", "old_name", "slowly"]
    job.check(command, SAMPLES, how=(), libraries=OLD_LIGHTNING)
    with (job.folder / "logs/lightning_logs/callback-old_name-slowly/metrics.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert int(last["step"]) == STEPS - 1
    assert 0 < float(last["tokens_per_second"]) < SAMPLES / 0.4  # A microbatch sleeps that long.


@slow
def test_a_diffusers_unet_under_accelerate_launch(job):
    launcher = ("-m", "accelerate.commands.launch", "--cpu", "--num_processes", 1)
    job.check([JOBS / "diffusion.py"], SAMPLES, launcher=launcher, libraries=DIFFUSERS + REQUESTS)


@slow
def test_a_diffusers_unet_on_two_ranks_of_accelerate(job):
    options = {"launcher": torchrun(2), "libraries": DIFFUSERS + REQUESTS}
    job.check([JOBS / "diffusion.py"], SAMPLES, replicas=2, **options)


def titan(flags, replicas=1):
    batch = f"--training.global_batch_size {8 * replicas}"
    command = ["-m", "torchtitan.train", *f"{TITAN_FLAGS} {batch} {flags}".split()]
    return command, {"libraries": TITAN + REQUESTS, "paths": [JOBS / "titan_site"]}


@slow
@pytest.mark.parametrize(
    ("flags", "ranks", "replicas"),
    [("", 1, 1), ("", 2, 2), ("--parallelism.tensor_parallel_degree 2", 2, 1)],
    ids=["alone", "fsdp", "tp"],
)
def test_torchtitans_trainer(job, flags, ranks, replicas):
    command, options = titan(flags, replicas)
    job.check(command, TOKENS, replicas=replicas, launcher=torchrun(ranks), **options)


@slow
def test_a_torchtitan_pipeline_has_exact_tokens_and_no_wrong_flops(job):
    command, options = titan("--parallelism.pipeline_parallel_degree 2")
    run = job.watch([*torchrun(2), *RUN, *command], **options)
    assert (run["steps"], run["tokens"], run["mfu"]) == (STEPS, 2 * STEPS * TOKENS, None)
    assert "MFU_AGENT_FLOPS_PER_TOKEN" in job.output
