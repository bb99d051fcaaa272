"""`mfu-agent run` on scripts that know nothing of it, with the real libraries."""

import csv
import json
import math
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.counting.loops import llama_flops
from tests.megatron.harness.wheels import unpacked
from tests.support.processes import free_port
from tests.support.programs import ROOT, missing

JOBS = Path(__file__).with_name("jobs")
TRL = ROOT / ".cache/trl"
OLDEST = ROOT / ".cache/oldest"
RUN = ("-m", "mfu_agent", "run")
STEPS, SAMPLES, TOKENS = 5, 4, 4 * 16  # Each step has two microbatches of this size.
FLOPS_PER_TOKEN = 6 * (2 * (4 * 32 * 32 + 2 * 32 * 80) + 32 * 64) + 2 * 12 * 32 * 16
LIGHTNING = ("lightning==2.6.6", "lightning-utilities==0.15.3", "torchmetrics==1.9.0")
OLD_LIGHTNING = ("pytorch-lightning==2.6.6", *LIGHTNING)
DIFFUSERS = ("diffusers==0.43.0", "pillow", "importlib-metadata", "zipp")
REQUESTS = ("requests", "urllib3", "certifi", "charset-normalizer")
TITAN = ("torchtitan==0.2.2", "torchdata==0.11.0", "tyro==1.0.17", "docstring-parser", "typeguard")
NEW_TITAN = (
    *("torchtitan==0.4.0", "spmd-types==0.3.1", "attn-gym==0.0.17", "torch-remat==0.2.2"),
    *("torch-checkpointing==0.1.1", "einops==0.8.2", *TITAN[2:]),
)
OLMO = ("ai2-olmo-core==3.0.0", "dataclass-extensions==0.5.0", "importlib-resources==7.1.0")
TITAN_LAYER_WEIGHTS = 2 * (4 * 32 * 32 + 3 * 32 * 96)
TITAN_FLAGS = f"""
--experimental.custom_import titan_on_cpus --model.name small_llama --model.flavor small
--training.steps {STEPS} --training.seq_len 16 --training.local_batch_size 4 --debug.seed 0
--training.mixed_precision_param float32 --optimizer.implementation for-loop
--metrics.log_freq 1 --lr_scheduler.warmup_steps 1 --activation_checkpoint.mode none
--validation.enable --validation.freq 2 --checkpoint.enable --checkpoint.interval 2
"""


class Job:
    """Runs a command with and without mfu_agent."""

    def __init__(self, processes, aggregator, python=sys.executable):
        self.python, self.lightning = python, LIGHTNING if python == sys.executable else ()
        self._processes, self._aggregator = processes, aggregator
        self.folder, self.output = processes.folder, ""

    def start(self, command, *, libraries=(), paths=(), **variables):
        path = [*paths, JOBS, ROOT, *map(unpacked, libraries)]
        env = {
            **self._aggregator.env,
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PYTHONDONTWRITEBYTECODE": None,  # The unpacked libraries come with no bytecode.
            "MFU_AGENT_PEAK_TFLOPS": 1,
            "MFU_AGENT_ATTENTION": "full",  # As PyTorch's counter does.
            "HF_HUB_OFFLINE": 1,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            **variables,
        }
        return self._processes.start(self.python, *command, env=env).finish()

    def watch(self, command, **options):
        self.output = self.start(command, **options)
        return self._aggregator.wait_for_run(state="finished", coverage=1)

    def compare(self, command, ways=("",), *, launcher=(), how=RUN, excuse=None, **options):
        """For each of `ways`, the run as the aggregator shows it, and the script's own result."""
        options["JOB_WAYS"] = " ".join(ways) or None
        self.start([*launcher, *command], **options, JOB_OPTIONS="alone")
        shutil.rmtree(self.folder / "outputs", ignore_errors=True)  # torchtitan would resume.
        self.output = self.start([*launcher, *how, *command], **options)
        complaints = filter(_is_complaint, self.output.splitlines())
        assert [line for line in complaints if not (excuse and excuse in line)] == []
        found = {}
        for way in ways:
            alone, watched = (self.result(way, name) for name in ("alone", "watched"))
            assert alone["losses"]
            assert {**watched, "flops": alone["flops"]} == alone, way  # Losses and compiled graphs.
            name = {"name": way} if way else {}
            found[way] = self._aggregator.wait_for_run(**name, state="finished", coverage=1), alone
        return found

    def check(self, command, size, *, replicas=1, **options):
        """`size` is the tokens or samples of one microbatch."""
        for run, alone in self.compare(command, **options).values():
            check_run(run, alone, size, replicas)
            self.check_parts(run)
        return run

    def check_parts(self, run):
        parts, step_seconds = run["step_parts"], (run["steady"] or run)["step_seconds"]
        if parts or self.python == sys.executable:  # The oldest torch has all five steps observed.
            assert parts, run["step_parts_reason"]
            assert min(parts["forward"], parts["backward"], parts["optimizer"]) > 0, parts
            assert sum(parts.values()) == pytest.approx(step_seconds)

    def result(self, way, name):
        return json.loads((self.folder / way / f"{name}0.json").read_text())


def check_run(run, alone, size, replicas=1):
    microbatches = 2 * STEPS * replicas
    assert (run["steps"], run["tokens"]) == (STEPS, microbatches * size), run
    assert run["model_flops"] == pytest.approx(microbatches * alone["flops"], rel=0.01), run
    assert run["phase_seconds"].keys() == {"eval", "checkpoint"}, run


def _is_complaint(line):
    return "mfu_agent: " in line and "mfu_agent: run " not in line


@pytest.fixture
def job(processes, aggregator):
    return Job(processes, aggregator)


@pytest.fixture(params=["newest", "oldest"])
def either(request, processes, aggregator):
    """A job on the newest libraries that are supported, and then one on the oldest."""
    if request.param == "newest":
        return Job(processes, aggregator)
    if not (OLDEST / "installed").exists():
        missing("the oldest libraries are not installed (`make test` installs them)")
    return Job(processes, aggregator, OLDEST / "bin/python")


def torchrun(ranks):
    rendezvous = ("--master-addr", "127.0.0.1", "--master-port", free_port())
    return ("-m", "torch.distributed.run", "--nproc-per-node", ranks, *rendezvous)


def test_plain_loops_on_a_cnn_and_on_a_custom_transformer(either):
    compiled = ("compiled", "compiled_first", "compiled_update", "in_place")
    # torch 2.6 would not compile under an observation, so there a compiled model has no FLOPs.
    excuse = "can't be watched without changing" if either.python != sys.executable else None
    found = either.compare(["-m", "plain"], ("cnn", "eager", *compiled), excuse=excuse)
    for way, (run, alone) in found.items():
        if excuse and way in compiled:
            assert (run["steps"], run["tokens"], run["mfu"]) == (STEPS, 2 * STEPS * TOKENS, None)
            assert excuse in run["reason"]
        else:
            check_run(run, alone, SAMPLES if way == "cnn" else TOKENS)
            either.check_parts(run)
        assert bool(alone["graphs"]) == (way in compiled)
    assert found["cnn"][0]["step_seconds"] < 4 / STEPS  # The script first sleeps for 4 s.


OLDEST_IS_SLOW = pytest.mark.parametrize(
    "either", ["newest", pytest.param("oldest", marks=pytest.mark.slow)], indirect=True
)


@OLDEST_IS_SLOW
def test_workers_that_the_script_spawns(either):
    either.check([JOBS / "plain.py", "cnn", "spawn"], SAMPLES, replicas=2)


def test_tensor_parallelism(either):
    either.check([JOBS / "plain.py", "tp"], TOKENS, launcher=torchrun(2))


def test_fsdp(job):
    """On CPUs, torch 2.6's FSDP2 fails by itself."""
    job.check([JOBS / "plain.py", "fsdp"], TOKENS, replicas=2, launcher=torchrun(2))


def test_fsdp_over_tensor_parallelism(job):
    run = job.watch([*RUN, job.python, *torchrun(4), JOBS / "plain.py", "fsdp", "tp"])
    check_run(run, {"flops": TOKENS * FLOPS_PER_TOKEN}, TOKENS, replicas=2)


def test_a_mesh_that_splits_sequences_gives_no_mfu_and_says_why(job):
    run = job.watch([*torchrun(2), *RUN, JOBS / "plain.py", "fsdp", "cp"])
    assert (run["steps"], run["mfu"]) == (STEPS, None)
    assert "set MFU_AGENT_MODEL_PARALLEL_SIZE" in job.output


def test_a_users_own_steps_are_counted_once_under_tensor_parallelism(either):
    run = either.watch([*torchrun(2), *RUN, JOBS / "own_steps.py", "tp"])
    assert (run["steps"], run["tokens"]) == (STEPS, STEPS * TOKENS)
    assert run["model_flops"] == pytest.approx(STEPS * TOKENS * FLOPS_PER_TOKEN, rel=0.01)
    assert run["info"]["layout"] == "tp=2 dp=1"


def test_transformers_trainer(either):
    expected = {
        "llama": (5, 10 * TOKENS, "tokens", "formula"),
        "t5": (2, 2 * (40 + 24 + 33 + 50), "tokens", "formula"),
        "vit": (3, 14, "samples", "observed"),
        "whisper": (4, 16, "samples", "observed"),
        "llava": (4, 2 * (20 + 14 + 25 + 17 + 30 + 22 + 12 + 19), "tokens", "observed"),
    }
    if either.python != sys.executable:  # That Trainer leaves out a last, partial accumulation.
        expected["vit"] = (2, 11, "samples", "observed")
    for way, (run, alone) in either.compare([JOBS / "hugging_face.py"], expected).items():
        assert (run["steps"], run["tokens"], run["unit"], run["flops_source"]) == expected[way], way
        assert run["model_flops"] == pytest.approx(alone["flops"], rel=0.01), way
        assert run["phase_seconds"].keys() == {"eval", "checkpoint"}, way


@pytest.mark.slow
def test_trls_trainers(job):
    """PyTorch's counter would count padding and recomputation, so these are counted by hand."""
    if not TRL.joinpath("trl").is_dir():
        missing("TRL is not installed (`make test-slow` installs it)")
    ways, options = ("sft", "sft_labelled", "dpo", "grpo"), {"MFU_AGENT_ATTENTION": "mask"}
    found = job.compare([JOBS / "post_training.py"], ways, paths=[TRL], **options)
    for way, (run, alone) in found.items():
        rows = [row for mask in alone["masks"] for row in mask]
        lengths = list(map(sum, rows))
        assert (run["steps"], run["tokens"]) == (4, sum(map(len, rows))), way
        assert run["real_tokens"] == pytest.approx(sum(lengths)), way
        flops = llama_flops(lengths, head_tokens=8 * 4 if way == "sft_labelled" else None)
        flops *= 4 / 3 if way == "dpo" else 1  # The reference model runs forward only.
        assert run["model_flops"] == pytest.approx(flops, rel=0.01), way
        assert list(run["phase_seconds"]) == ["generation"] * (way == "grpo"), way


def test_lightning(either):
    either.check(
        [JOBS / "lightning_fit.py"], SAMPLES, ways=("auto", "manual"), libraries=either.lightning
    )


@pytest.mark.parametrize("way", ["ddp", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
@OLDEST_IS_SLOW
def test_ranks_that_lightning_starts(either, way):
    either.check([JOBS / "lightning_fit.py", way], SAMPLES, replicas=2, libraries=either.lightning)


def test_lightnings_callback_adds_the_figures_to_its_loggers(job):
    command = [JOBS / "lightning_fit.py", "callback", "old_name", "slowly"]
    parts = job.check(command, SAMPLES, how=(), libraries=OLD_LIGHTNING)["step_parts"]
    assert parts["outside"] > 0.75 * sum(parts.values())  # Half of the sleep is in the closure.
    with (job.folder / "logs/lightning_logs/callback-old_name-slowly/metrics.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert int(last["step"]) == STEPS - 1
    assert 0 < float(last["tokens_per_second"]) < SAMPLES / 0.4  # A microbatch sleeps that long.


def test_a_diffusers_unet_under_accelerate_launch(job):
    launcher = ("-m", "accelerate.commands.launch", "--cpu", "--num_processes", 1)
    job.check([*launcher, JOBS / "diffusion.py"], SAMPLES, libraries=DIFFUSERS + REQUESTS)


@pytest.mark.slow
def test_a_diffusers_unet_on_two_ranks_of_accelerate(job):
    options = {"launcher": torchrun(2), "libraries": DIFFUSERS + REQUESTS}
    job.check([JOBS / "diffusion.py"], SAMPLES, replicas=2, **options)


def titan(flags, replicas=1):
    batch = f"--training.global_batch_size {8 * replicas}"
    command = ["-m", "torchtitan.train", *f"{TITAN_FLAGS} {batch} {flags}".split()]
    return command, {"libraries": TITAN + REQUESTS, "paths": [JOBS / "titan_site"]}


@pytest.mark.parametrize(
    ("flags", "replicas"),
    [
        pytest.param("", 2, id="fsdp"),
        pytest.param("--parallelism.tensor_parallel_degree 2", 1, id="tp", marks=pytest.mark.slow),
        pytest.param("--parallelism.context_parallel_degree 2", 1, id="cp", marks=pytest.mark.slow),
    ],
)
def test_torchtitans_trainer(job, flags, replicas):
    command, options = titan(flags, replicas)
    ((run, alone),) = job.compare(command, launcher=torchrun(2), **options).values()
    check_run(run, alone, TOKENS, replicas)
    assert run["flops_source"] == "torchtitan"


def test_a_torchtitan_pipeline_is_counted_by_torchtitans_figure(job):
    command, options = titan("--parallelism.pipeline_parallel_degree 2")
    run = job.watch([*torchrun(2), *RUN, *command], **options)
    per_token = 6 * (TITAN_LAYER_WEIGHTS + 32 * 64) + 2 * 12 * 32 * 16
    assert (run["steps"], run["tokens"], run["reason"]) == (STEPS, 2 * STEPS * TOKENS, None)
    assert run["model_flops"] == pytest.approx(run["tokens"] * per_token, rel=0.01)


def test_torchtitans_float8_and_recomputation_are_read_from_a_step(job):
    flags = "--model.converters quantize.linear.float8 --activation_checkpoint.mode full"
    command, options = titan(f"{flags} --quantize.linear.float8.filter_fqns output")
    run = job.watch([*torchrun(1), *RUN, *command], **options)
    per_token = 6 * (TITAN_LAYER_WEIGHTS + 32 * 64) + 2 * 12 * 32 * 16
    assert run["precision"]["fp8"] == pytest.approx(6 * TITAN_LAYER_WEIGHTS / per_token, abs=0.01)
    assert run["hfu"] / run["mfu"] == pytest.approx(1.3, abs=0.03)


def causal_pairs(lengths, window=math.inf):
    return sum(min(place + 1, window) for length in lengths for place in range(length))


def test_torchtitan_with_its_defaults_is_counted_by_its_documents(job):
    command = [*torchrun(1), *RUN, JOBS / "titan_defaults.py", STEPS]
    run = job.watch(command, libraries=NEW_TITAN, MFU_AGENT_ATTENTION=None)
    weights, pairs = 6 * (4 * 256 * 256 + 3 * 256 * 768) + 256 * 2048, causal_pairs((20, 7, 32))
    assert (run["tokens"], run["real_tokens"]) == (STEPS * 64, STEPS * 59)
    flops = STEPS * (6 * 59 * weights + 6 * 12 * 256 * pairs)
    assert run["model_flops"] == pytest.approx(flops, rel=0.001)
    assert (run["flops_source"], run["reason"]) == ("torchtitan", None)
    assert job.output.count("Total parameter count") == 1


def test_olmo_cores_trainer(job):
    options = {"libraries": OLMO, "MFU_AGENT_ATTENTION": None}
    ((run, _),) = job.compare([JOBS / "olmo.py"], **options).values()
    weights = 2 * (4 * 64 * 64 + 3 * 64 * 176) + 64 * 64
    pairs = causal_pairs([16]) + causal_pairs([16], window=6)
    assert (run["steps"], run["tokens"], run["flops_source"]) == (STEPS, STEPS * 64, "OLMo-core")
    flops = STEPS * (6 * 64 * weights + SAMPLES * 12 * 64 * pairs)
    assert run["model_flops"] == pytest.approx(flops, rel=0.005)  # It counts the norms' weights.
