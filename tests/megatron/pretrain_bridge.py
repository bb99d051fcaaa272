"""A small Megatron-Bridge pretraining script. It leaves what Bridge counted.

The variable TINY is callback, or finetune: short rows on three stages, a builder's config, no log.
"""

import importlib
import importlib.util
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.megatron.harness import absent

FINETUNE = os.environ.get("TINY") == "finetune"


def import_bridge():
    """Its `__init__` files import every model it knows, and with them dozens of packages."""
    absent.pretend_installed("PIL", "datasets", "modelopt", "omegaconf", "tensorboard")
    distillation = importlib.import_module("modelopt.torch.distill.plugins.megatron")
    distillation.get_tensor_shapes_adjust_fn_for_distillation.return_value = None
    for package in ("megatron.bridge", "megatron.bridge.models"):
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    models = sys.modules["megatron.bridge.models"]
    importlib.import_module("megatron.bridge.models.conversion")
    for name in ("GPT", "T5"):
        module = importlib.import_module(f"megatron.bridge.models.{name.lower()}_provider")
        setattr(models, f"{name}ModelProvider", getattr(module, f"{name}ModelProvider"))


def make_config():
    from megatron.bridge.models import GPTModelProvider
    from megatron.bridge.models.gpt.gpt_builder import GPTModelConfig
    from megatron.bridge.models.transformer_config import TransformerConfig
    from megatron.bridge.training import config as c
    from megatron.core.transformer.enums import AttnBackend

    @dataclass
    class Data(c.DatasetProvider):
        seq_length: int = 32
        skip_getting_attention_mask_from_dataset: bool = True

        def build_datasets(self, context):
            tokens = torch.arange(16 if FINETUNE else 32)
            row = {"tokens": tokens, "labels": tokens, "position_ids": tokens}
            return ([{**row, "loss_mask": torch.ones(len(tokens))}] * 200,) * 3

    layers = {
        "num_layers": 3 if FINETUNE else 4,
        "pipeline_model_parallel_size": 3 if FINETUNE else 1,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "bf16": True,
        "params_dtype": torch.bfloat16,
        "pipeline_dtype": torch.bfloat16,
        "attention_backend": AttnBackend.unfused,
        "use_cpu_initialization": True,
        "gradient_accumulation_fusion": False,
        "masked_softmax_fusion": False,
        "cross_entropy_loss_fusion": False,
    }
    sizes = {"seq_length": 32, "vocab_size": 128}
    if FINETUNE:
        model = GPTModelConfig(transformer=TransformerConfig(**layers), **sizes)
    else:
        model = GPTModelProvider(**layers, **sizes)
    loader = "batch" if FINETUNE else "single"
    evaluations = 0 if FINETUNE else 1
    return c.ConfigContainer(
        model=model,
        train=c.TrainingConfig(micro_batch_size=2, global_batch_size=8, train_iters=4),
        validation=c.ValidationConfig(eval_interval=2, eval_iters=evaluations),
        optimizer=c.OptimizerConfig(lr=1e-3, min_lr=0, bf16=True),
        scheduler=c.SchedulerConfig(start_weight_decay=0, end_weight_decay=0),
        dataset=Data(num_workers=0, persistent_workers=False, dataloader_type=loader),
        logger=c.LoggerConfig(log_interval=1, skip_train_metrics_log=FINETUNE),
        tokenizer=c.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=127),
        checkpoint=c.CheckpointConfig(),
        dist=c.DistributedInitConfig(distributed_backend="gloo"),
    )


def keep_flops(context):
    result = {"flops": context.state.train_state.floating_point_operations_so_far}
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(result))


def main():
    import_bridge()
    from megatron.bridge.training.callbacks import CallbackManager
    from megatron.bridge.training.gpt_step import forward_step
    from megatron.bridge.training.pretrain import pretrain

    callbacks = CallbackManager()
    callbacks.register("on_train_end", keep_flops)
    if os.environ.get("TINY") == "callback":
        from mfu_agent.integrations.megatron import MFUCallback

        callbacks.add(MFUCallback())
    pretrain(make_config(), forward_step, callbacks)


if __name__ == "__main__":
    main()
