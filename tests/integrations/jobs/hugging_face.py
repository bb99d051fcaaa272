"""transformers' Trainer on several models, with an optimizer that the script makes before it."""

import parts
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import Trainer, TrainingArguments

from tests.counting import transformers_models as models


def llama():
    batches = [{"input_ids": ids, "labels": ids} for ids in models.ids(10, parts.ROWS, 16)]
    return models.llama(), batches


def train(**arguments):
    torch.manual_seed(0)
    (way,) = parts.OPTIONS - {"alone"}
    model, batches = llama() if way == "llama" else getattr(models, way)()
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
    sizes = {f"per_device_{use}_batch_size": 1 for use in ("train", "eval")}
    arguments |= {"gradient_accumulation_steps": 2, "remove_unused_columns": False}
    trainer = Trainer(
        model,
        TrainingArguments("saved", num_train_epochs=1, **quiet, **sizes, **arguments),
        data_collator=lambda rows: dict(batches[rows[0]]),
        train_dataset=list(range(len(batches))),
        eval_dataset=[0],
        optimizers=(torch.optim.AdamW(model.parameters()), None),
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def count():
    with FlopCounterMode(display=False) as counter:
        train(save_strategy="no")
    return counter.get_total_flops()


parts.branch()
parts.leave_result(train(eval_strategy="steps", eval_steps=2, save_steps=2), count)
