"""A small pretrain_gpt.py, which Megatron's wheels don't ship. It leaves what Megatron counted.

The variable TINY lists what to vary: callback, line=SCOPE, packed, packed=RANK (whose rows are
short), restart, schedule, slow=RANK, upload.
"""

import gc
import inspect
import json
import os
import re
import sys
import time
import weakref
from pathlib import Path
from unittest.mock import Mock

import torch
import transformer_engine.pytorch as te
from megatron.core.enums import ModelType
from megatron.training import async_utils, get_args, global_vars, pretrain, training
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args

from tests.megatron.harness.kernels import GEMM_FLOPS

VARY = dict(word.partition("=")[::2] for word in os.environ.get("TINY", "").split())
RESULT = {"argv": list(sys.argv), "losses": [], "skipped": 0, "flops": 0, "gemms": []}
DOCUMENT_ENDS = [0, 4, 12, 28]  # In each row of 32 tokens; the rest is padding.
EXAMPLE = Path(__file__).parents[2] / "examples" / "megatron_one_line.patch"
LINES = {
    "global": "batch_size * args.seq_length",
    "replica": "get_num_microbatches() * args.micro_batch_size * args.seq_length",
    "unpadded": "batch_size * args.seq_length - 5",
    "packed": re.search(r"report_step\((.*), time", EXAMPLE.read_text())[1],
}
models = []


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        return torch.randint(127, (get_args().seq_length,), generator=generator)


def datasets(sizes, vp_stage=None):
    return Tokens(), Tokens(), Tokens()


def loss_function(losses):
    loss = losses.float().mean()
    RESULT["losses"].append(loss.item().hex())
    return loss, {"lm loss": loss.detach().view(1)}


def forward_step(batches, model):
    tokens = next(batches)
    if "packed" in VARY and model.training:
        for _ in tokens:
            is_short = VARY["packed"] == os.environ["RANK"]
            ends = DOCUMENT_ENDS[:3] if is_short else DOCUMENT_ENDS
            training.update_seqlen_stats_from_cu_seqlens(torch.tensor(ends))
    models[:] = [weakref.ref(model)]
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    future = torch.ones(1, 1, tokens.shape[1], tokens.shape[1]).triu(1).bool()
    losses = model(tokens, positions, future, labels=tokens)
    if VARY.get("packed") and model.training:  # At this size a CPU's time does not follow lengths.
        time.sleep(0.005 * ends[-1] * len(tokens))
    return losses, loss_function


def add_the_line(tokens):
    """Edits Megatron's `train` as its user would."""
    lines = inspect.getsource(training.train).splitlines()
    at = next(i for i, line in enumerate(lines) if line.strip() == "params_norm = None")
    indent = lines[at].removesuffix("params_norm = None")
    lines.insert(at, f"{indent}import mfu_agent; mfu_agent.report_step({tokens}, 0.01)")
    exec(compile("\n".join(lines), training.__file__, "exec"), vars(training))


def keep_results():
    train, train_step = training.train, training.train_step

    def noting_train(*args, **kwargs):
        iteration, flops = train(*args, **kwargs)
        RESULT["flops"] += flops
        return iteration, flops

    def noting_step(*args, **kwargs):
        GEMM_FLOPS.clear()
        result = train_step(*args, **kwargs)
        RESULT["skipped"] += result[1]
        RESULT["gemms"] += [(*key, flops) for key, flops in GEMM_FLOPS.items()]
        return result

    training.train, training.train_step = noting_train, noting_step


def slow_down():
    """This rank's attention kernels take longer, as on a faulty GPU."""
    multiply = torch.bmm

    def slowly(*args, **kwargs):
        time.sleep(0.05)
        return multiply(*args, **kwargs)

    torch.bmm = slowly


class Upload:
    """Megatron's queue of asynchronous saves, with one that takes a while longer than training."""

    def maybe_finalize_async_calls(self, blocking, **_):
        time.sleep(0.1 * blocking)
        return []

    def get_num_unfinalized_calls(self):
        return 0

    def close(self, **_):
        pass


def make_quantizer(role):
    """For a custom recipe."""
    return te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device="cpu")


def train_once():
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(config)
    options = {}
    if "callback" in VARY:
        from mfu_agent.integrations.megatron import MFUCallback

        options["callbacks"] = [MFUCallback()]
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, **options)


def main():
    datasets.is_distributed = True
    if "line" in VARY:
        add_the_line(LINES[VARY["line"]])
    if "schedule" in VARY:  # Batches of 2, and of 4 from the 128th token on.
        at = sys.argv.index("--global-batch-size")
        sys.argv[at : at + 2] = ["--step-batch-size-schedule", "0:2 128:4"]
    keep_results()
    if "upload" in VARY:
        async_utils._async_calls_queue = Upload()
        async_utils.get_run_config = lambda: Mock(**{"checkpoint.async_save": True})
    if VARY.get("slow") == os.environ["RANK"]:
        slow_down()
    train_once()
    if "restart" in VARY:  # What Megatron's in-process restart does between attempts.
        training.destroy_global_state()
        gc.collect()
        RESULT["first_model_freed"] = models[0]() is None
        sys.argv += ["--num-layers", "2", "--seq-length", "16"]
        train_once()
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(RESULT))


if __name__ == "__main__":
    main()
