"""Trains the small model in real Megatron, with real agents and an aggregator."""

from dataclasses import dataclass
from pathlib import Path

from tests.megatron.harness import wheels
from tests.megatron.harness.machine import Job
from tests.support.nvml import Nvml
from tests.support.processes import Processes
from tests.support.servers import Aggregator
from tests.support.trainers import unusual_lines

SCRIPT = Path(__file__).with_name("pretrain_tiny.py")
RUN = ("-m", "mfu_agent", "run")
ITERATIONS, BATCH, SEQ_LEN = 3, 8, 32
TOKENS = ITERATIONS * BATCH * SEQ_LEN
ARGUMENTS = f"""
    --num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length {SEQ_LEN}
    --max-position-embeddings {SEQ_LEN} --micro-batch-size 2 --global-batch-size {BATCH}
    --train-iters {ITERATIONS} --lr 1e-3 --eval-iters 0 --eval-interval 1000 --log-interval 1
    --mock-data --tokenizer-type NullTokenizer --vocab-size 127 --num-workers 0
    --distributed-backend gloo --use-cpu-initialization --attention-backend unfused
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm
    --no-rope-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion
"""


@dataclass
class Outcome:
    job: Job
    run: dict  # from /api/v1/runs

    def our_lines(self):
        logs = [self.job.log(rank) for rank in range(self.job.ranks)]
        return [line for log in logs for line in unusual_lines(log) if "mfu_agent:" in line]

    def gemm_flops(self, precision):
        """What reached Transformer Engine's GEMMs in that precision, over all ranks and steps."""
        gemms = [row for rank in range(self.job.ranks) for row in self.job.result(rank)["gemms"]]
        return sum(flops for _, operands, flops in gemms if operands == precision)


class Cluster:
    """Its ranks see B200s. Each job runs once for all tests that name it."""

    def __init__(self, jobs, nvml_library):
        self._jobs, self._nvml_library = jobs, nvml_library

    def train(self, name, flags="", *, how=RUN, tiny="", **options):
        argv = [*how, SCRIPT, *f"{ARGUMENTS} {flags}".split()]
        return self.start(name, argv, env={"TINY": tiny, **options.pop("env", {})}, **options)

    def start(self, name, argv, *, ranks=1, env=(), libraries=wheels.CURRENT, reports=True):
        def run(folder):
            machine, processes = self._jobs.machine(libraries), Processes(folder)
            if not reports:
                return Outcome(machine.run(argv, folder, ranks=ranks, env=dict(env)), {})
            try:
                aggregator = Aggregator(processes).start()
                gpus = Nvml(self._nvml_library, folder / "nvml").add(ranks, "NVIDIA B200", 1965)
                variables = {**aggregator.env, **gpus.env, **dict(env)}
                job = machine.run(argv, folder, ranks=ranks, env=variables)
                # It is "finished" as soon as the ranks heard so far are: an agent may start late.
                return Outcome(job, aggregator.wait_for_run(state="finished", coverage=1))
            finally:
                processes.end_all()

        return self._jobs.once(name, run)
